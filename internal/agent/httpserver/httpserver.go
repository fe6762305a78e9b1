// Package httpserver makes HTTP servers whose memory no client can grow without bound.
package httpserver

import (
	"net"
	"net/http"
	"net/netip"
	"slices"
	"sync"
	"time"
)

const (
	// Name is the Server header of every reply. It tells this program's ports from those of other proxies.
	Name = "sluice"

	maxHeaderBytes = 16 << 10 // leaves room for a scraper's bearer token
	readTimeout    = 30 * time.Second
	idleTimeout    = 90 * time.Second
)

// New returns a server whose connections count against the limiter, which several servers may share.
func New(handler http.Handler, limiter *ConnLimiter) *http.Server {
	return &http.Server{
		Handler: http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			w.Header().Set("Server", Name)
			handler.ServeHTTP(w, r)
		}),
		MaxHeaderBytes: maxHeaderBytes, ReadTimeout: readTimeout, IdleTimeout: idleTimeout, ConnState: limiter.trackConn,
	}
}

// ConnLimiter bounds the number of open connections. It never refuses a new one, which may be
// kubelet's probe: at the limit it closes the oldest connection of the client that has the most.
type ConnLimiter struct {
	limit int

	mu         sync.Mutex
	conns      []clientConn // the oldest first
	connCounts map[netip.Addr]int
}

type clientConn struct {
	conn   net.Conn
	client netip.Addr // zero on a Unix socket
}

// NewConnLimiter returns a limiter for up to limit connections.
func NewConnLimiter(limit int) *ConnLimiter {
	return &ConnLimiter{limit: limit, connCounts: map[netip.Addr]int{}}
}

func (l *ConnLimiter) trackConn(conn net.Conn, state http.ConnState) {
	switch state {
	case http.StateNew:
		if evicted := l.addConn(conn); evicted != nil {
			_ = evicted.Close() // its client may have closed it already
		}
	case http.StateClosed, http.StateHijacked:
		l.mu.Lock()
		defer l.mu.Unlock()
		if index := slices.IndexFunc(l.conns, func(c clientConn) bool { return c.conn == conn }); index >= 0 {
			l.removeConn(index)
		}
	}
}

func (l *ConnLimiter) addConn(conn net.Conn) (evicted net.Conn) {
	var client netip.Addr
	if remote, ok := conn.RemoteAddr().(*net.TCPAddr); ok {
		client = remote.AddrPort().Addr()
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	l.conns = append(l.conns, clientConn{conn, client})
	l.connCounts[client]++
	if len(l.conns) <= l.limit {
		return nil
	}
	maxCount := 0
	for _, count := range l.connCounts {
		maxCount = max(maxCount, count)
	}
	return l.removeConn(slices.IndexFunc(l.conns, func(c clientConn) bool { return l.connCounts[c.client] == maxCount }))
}

func (l *ConnLimiter) removeConn(index int) net.Conn {
	removed := l.conns[index]
	l.conns = slices.Delete(l.conns, index, index+1)
	l.connCounts[removed.client]--
	if l.connCounts[removed.client] == 0 {
		delete(l.connCounts, removed.client)
	}
	return removed.conn
}
