package demo

import (
	"context"
	"io"
	"net"
	"net/netip"
	"sync"
	"sync/atomic"
	"time"
)

func getListenerAddr(listener net.Listener) netip.AddrPort {
	return netip.MustParseAddrPort(listener.Addr().String())
}

// serveName replies to each byte with a name, until the listener closes.
func serveName(listener net.Listener, name string) {
	for conn, err := listener.Accept(); err == nil; conn, err = listener.Accept() {
		go func() {
			defer conn.Close()
			for _, err := conn.Read([]byte{0}); err == nil; _, err = conn.Read([]byte{0}) {
				_, _ = io.WriteString(conn, name) // the client notices
			}
		}()
	}
}

func requestName(conn net.Conn, timeout time.Duration) (server string, err error) {
	if err := conn.SetDeadline(time.Now().Add(timeout)); err != nil {
		return "", err
	}
	if _, err := io.WriteString(conn, "?"); err != nil {
		return "", err
	}
	reply := make([]byte, 64)
	n, err := conn.Read(reply)
	return string(reply[:n]), err
}

// requestPath is a client, and the frontend that it uses.
type requestPath struct {
	from string
	dial func(ctx context.Context, network, address string) (net.Conn, error)
	to   netip.AddrPort
}

func (p requestPath) connect(timeout time.Duration) (net.Conn, error) {
	ctx, cancel := context.WithTimeout(context.Background(), timeout)
	defer cancel()
	return p.dial(ctx, "tcp", p.to.String())
}

func (p requestPath) sendRequest(timeout time.Duration) (server string, err error) {
	conn, err := p.connect(timeout)
	if err != nil {
		return "", err
	}
	defer conn.Close()
	return requestName(conn, timeout)
}

// loadGenerator makes requests in the background, until it is stopped or one fails.
type loadGenerator struct {
	responseCount atomic.Int64
	failed        chan struct{}
	stop          func() error
}

func (p requestPath) startLoad() *loadGenerator {
	ctx, cancel := context.WithCancel(context.Background())
	l, result := &loadGenerator{failed: make(chan struct{})}, make(chan error, 1)
	l.stop = sync.OnceValue(func() error { cancel(); return <-result })
	go func() {
		defer close(result)
		for ; ctx.Err() == nil; time.Sleep(time.Millisecond) {
			if _, err := p.sendRequest(requestTimeout); err != nil {
				result <- err
				close(l.failed)
				return
			}
			l.responseCount.Add(1)
		}
	}()
	return l
}

// waitForResponses returns once that many more requests have been answered.
func (l *loadGenerator) waitForResponses(ctx context.Context, more int64) error {
	for goal := l.responseCount.Load() + more; l.responseCount.Load() < goal; {
		select {
		case <-ctx.Done():
			return ctx.Err()
		case <-l.failed:
			return l.stop()
		case <-time.After(requestInterval):
		}
	}
	return nil
}
