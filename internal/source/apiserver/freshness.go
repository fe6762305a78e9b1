package apiserver

import (
	"context"
	"net"
	"sync"
	"sync/atomic"
	"time"
)

// minWatchDuration is how long a watch must last to count. The server accepts one from an expired version, and then ends it.
const minWatchDuration = time.Second

// readClock records when the API server last sent anything. On an idle connection that is the
// reply to an HTTP/2 ping, every 30 s. Its times are offsets from start, on the monotonic clock.
type readClock struct {
	start    time.Time
	lastRead atomic.Int64
}

func (c *readClock) getLastRead() time.Time { return c.start.Add(time.Duration(c.lastRead.Load())) }

// defaultDialer has client-go's default timeouts.
var defaultDialer = net.Dialer{Timeout: 30 * time.Second, KeepAlive: 30 * time.Second}

// wrapDialer returns a dial function whose connections update the clock.
func (c *readClock) wrapDialer(dialer *net.Dialer) func(ctx context.Context, network, address string) (net.Conn, error) {
	return func(ctx context.Context, network, address string) (net.Conn, error) {
		conn, err := dialer.DialContext(ctx, network, address)
		if err != nil {
			return nil, err
		}
		return clockedConn{conn, c}, nil
	}
}

type clockedConn struct {
	net.Conn
	clock *readClock
}

func (c clockedConn) Read(buffer []byte) (int, error) {
	n, err := c.Conn.Read(buffer)
	if n > 0 {
		c.clock.lastRead.Store(int64(time.Since(c.clock.start)))
	}
	return n, err
}

// freshness tracks when one resource's objects were last known to be current.
type freshness struct {
	clock *readClock

	mu           sync.Mutex
	confirmedAt  time.Time // by a list or an earlier watch; the client's start before the first list
	watchStarted time.Time // zero while there is no watch
}

func (f *freshness) markListed() {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.confirmedAt = time.Now()
}

func (f *freshness) setWatching(watching bool) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.confirmedAt, f.watchStarted = f.getConfirmedAtLocked(), (time.Time{})
	if watching {
		f.watchStarted = time.Now()
	}
}

func (f *freshness) getAge() time.Duration {
	f.mu.Lock()
	defer f.mu.Unlock()
	return time.Since(f.getConfirmedAtLocked())
}

func (f *freshness) getConfirmedAtLocked() time.Time {
	if !f.watchStarted.IsZero() && time.Since(f.watchStarted) >= minWatchDuration {
		return f.clock.getLastRead()
	}
	return f.confirmedAt
}

// DataAge is that of the least current resource that the proxy cannot do without.
func (c *Client) DataAge() time.Duration {
	return max(c.services.getAge(), c.slices.getAge(), c.nodes.getAge())
}
