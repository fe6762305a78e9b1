package failover

import (
	"maps"
	"net/netip"
	"sync"
	"sync/atomic"
	"time"
)

// DialObserver is the TrafficObserver for userspace mode without nftables. It resets no connections.
type DialObserver struct {
	started              atomic.Bool
	mu                   sync.Mutex
	unanswered, answered LastSeen
}

var _ TrafficObserver = (*DialObserver)(nil)

// Observe takes the result of an attempt to connect to a backend. It may be called at any time.
func (d *DialObserver) Observe(backend netip.AddrPort, duration time.Duration, err error) {
	if !d.started.Load() {
		return
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	pair := ClientBackendPair{Backend: backend}
	if _, waiting := d.unanswered[pair]; err == nil {
		d.answered[pair] = time.Now()
		delete(d.unanswered, pair)
	} else if !waiting {
		d.unanswered[pair] = time.Now().Add(-min(duration, unansweredThreshold))
	}
}

// ListUnanswered returns the failed attempts.
func (d *DialObserver) ListUnanswered() (LastSeen, error) {
	return d.listRecent(&d.unanswered, UnansweredRetention), nil
}

// ListAnswered returns the successful attempts.
func (d *DialObserver) ListAnswered() (LastSeen, error) {
	return d.listRecent(&d.answered, AnsweredRetention), nil
}

func (d *DialObserver) listRecent(seen *LastSeen, retention time.Duration) LastSeen {
	d.mu.Lock()
	defer d.mu.Unlock()
	deleteOlderThan(*seen, retention)
	return maps.Clone(*seen)
}

func deleteOlderThan(seen LastSeen, retention time.Duration) {
	limit := time.Now().Add(-retention)
	maps.DeleteFunc(seen, func(_ ClientBackendPair, when time.Time) bool { return when.Before(limit) })
}

// SetRemoved does nothing.
func (*DialObserver) SetRemoved(RemovedBackend, bool) {}

// SetEjected does nothing.
func (*DialObserver) SetEjected(netip.AddrPort, bool) {}

// Sync starts recording, and deletes expired successes.
func (d *DialObserver) Sync() error {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.answered == nil {
		d.unanswered, d.answered = LastSeen{}, LastSeen{}
	}
	deleteOlderThan(d.answered, AnsweredRetention)
	d.started.Store(true)
	return nil
}

// Stop stops recording.
func (d *DialObserver) Stop() error {
	d.started.Store(false)
	return nil
}
