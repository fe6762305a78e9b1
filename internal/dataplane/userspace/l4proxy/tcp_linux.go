package l4proxy

import (
	"errors"
	"net/netip"
	"slices"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"sluice/internal/netutil"
)

// maxOpsPerEvent limits the reads of one socket before it yields to the others on its loop.
const maxOpsPerEvent = 16

// tcpListener is watched by one loop, and by more once those are busy. Each keeps
// the connections that it accepts: waking another costs more than a short one's work.
type tcpListener struct {
	engine  *epoll
	relay   *Relay
	addr    netip.AddrPort
	resolve Resolver

	mu       sync.RWMutex
	fd       int // -1 once closed, which fails every call
	watchers map[*loop]token
}

func (e *epoll) listenTCP(r *Relay, addr netip.AddrPort, resolve Resolver) (boundSocket, error) {
	listen := func(fd int, addr netip.AddrPort) error {
		if err := bind(fd, addr); err != nil {
			return err
		}
		return unix.Listen(fd, 1<<16) // cut to net.core.somaxconn
	}
	options := slices.Concat(streamOptions, v6OnlyOptions(addr), []socketOption{{unix.SOL_SOCKET, unix.SO_REUSEADDR, 1}})
	fd, err := openSocket(unix.SOCK_STREAM, addr, listen, options...)
	if err != nil {
		return nil, err
	}
	t := &tcpListener{engine: e, relay: r, addr: boundAddress(fd), resolve: resolve, fd: fd, watchers: map[*loop]token{}}
	if err := t.watchOnNextLoop(); err != nil {
		return nil, errors.Join(err, t.Close())
	}
	return t, nil
}

func (t *tcpListener) address() netip.AddrPort { return t.addr }

// watchOnNextLoop adds the listener to one more loop. A new connection wakes only one of them.
func (t *tcpListener) watchOnNextLoop() error {
	t.mu.Lock()
	defer t.mu.Unlock()
	l := t.engine.nextLoop()
	if _, watches := t.watchers[l]; watches || t.fd < 0 {
		return nil
	}
	id, err := l.watch(t.fd, unix.EPOLLIN|unix.EPOLLEXCLUSIVE, t)
	if err == nil {
		t.watchers[l] = id
	}
	return err
}

// pause leaves clients to wait in the backlog.
func (t *tcpListener) pause() {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.unwatchAll()
	time.AfterFunc(acceptRetryDelay, func() {
		if t.watchOnNextLoop() != nil {
			t.pause()
		}
	})
}

func (t *tcpListener) unwatchAll() {
	for l, id := range t.watchers {
		l.unwatch(t.fd, id)
	}
	clear(t.watchers)
}

func (t *tcpListener) Close() error {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.unwatchAll()
	fd := t.fd
	t.fd = -1
	return unix.Close(fd)
}

// handleEvents takes one connection unless the loop is very busy: finding that there is no second costs as much as taking it.
func (t *tcpListener) handleEvents(l *loop, _ token, _ uint32) {
	for range max(1, l.eventCount/busyEventCount/2) {
		t.mu.RLock()
		fd, client, err := accept(t.fd)
		needsMoreLoops := l.eventCount >= busyEventCount && len(t.watchers) < len(t.engine.loops)
		t.mu.RUnlock()
		if isOutOfDescriptors(err) || errors.Is(err, unix.ENOMEM) || errors.Is(err, unix.ENOBUFS) {
			t.relay.counters.overloads.Add(1)
			t.pause()
		}
		if err != nil {
			return
		}
		t.accept(l, fd, client)
		if needsMoreLoops {
			_ = t.watchOnNextLoop() // on failure the current loops keep serving
		}
	}
}

func (t *tcpListener) accept(l *loop, fd int, client netip.AddrPort) {
	a := t.relay.admitConnection(Flow{netutil.TCP, client, t.addr, uintptr(fd)}, t.resolve)
	if a == nil {
		closeStream(fd, true)
		return
	}
	c := &connection{relay: t.relay, engine: t.engine, loop: l, attempt: a, admission: a.admission, client: streamSocket{fd: fd}, backend: streamSocket{fd: -1}}
	c.up = stream{from: &c.client, to: &c.backend, pipes: &t.engine.pipes, bytes: &t.relay.counters.toBackends}
	c.down = stream{from: &c.backend, to: &c.client, pipes: &t.engine.pipes, bytes: &t.relay.counters.toClients}
	c.mu.Lock()
	defer c.mu.Unlock()
	c.up.copy(l.buffer[:copySize]) // the request, if it has come
	c.dial()
}
