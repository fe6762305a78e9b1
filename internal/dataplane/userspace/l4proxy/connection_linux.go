package l4proxy

import (
	"cmp"
	"errors"
	"slices"
	"sync"

	"golang.org/x/sys/unix"
)

const (
	streamEvents = unix.EPOLLIN | unix.EPOLLOUT | unix.EPOLLRDHUP | unix.EPOLLPRI | unix.EPOLLET
	// rebalanceEventCount is more events than one request and its answer make.
	rebalanceEventCount = 16
)

// dialOptions has the kernel time dials, which avoids a timer for each: one
// retransmitted SYN makes dialTimeout, and three make lastDialTimeout.
// The handshake's last packet is held back, to carry the request.
func dialOptions(last bool) []socketOption {
	retries := int32(1)
	if last {
		retries = 3
	}
	return slices.Concat(streamOptions, []socketOption{{unix.IPPROTO_TCP, unix.TCP_SYNCNT, retries}, {unix.IPPROTO_TCP, unix.TCP_DEFER_ACCEPT, 1}})
}

// connection is a proxied TCP connection: a client socket and a backend socket.
type connection struct {
	mu              sync.Mutex // for the move to another loop
	engine          *epoll
	eventCount      int // so far; from rebalanceEventCount on it stays on its loop
	relay           *Relay
	loop            *loop
	attempt         *attempt // nil once a backend has answered
	admission       admission
	client, backend streamSocket
	up, down        stream
}

// rebalance moves the connection to the next loop in round-robin order. rearmSockets completes the move.
func (c *connection) rebalance() {
	from, to := c.loop, c.engine.nextLoop()
	c.loop = to
	if from == to {
		return
	}
	for _, s := range []*streamSocket{&c.client, &c.backend} {
		if s.id != 0 {
			from.unwatch(s.fd, s.id)
			s.id = 0
		}
	}
}

func (c *connection) dial() {
	for a := c.attempt; a.nextBackend(); {
		var err error
		c.backend.fd, err = openSocket(unix.SOCK_STREAM, a.backend, connect, dialOptions(a.isLast())...)
		if err == nil {
			c.backend.id, err = c.loop.watch(c.backend.fd, streamEvents, c)
			if err == nil {
				return
			}
		}
		if c.backend.fd >= 0 || isOutOfDescriptors(err) { // no fault of the backend's
			c.relay.counters.overloads.Add(1)
			c.close(ErrFull)
			return
		}
		a.reportDial(err)
	}
	c.close(ErrNoBackend)
}

// handleDialResult handles the first event of a backend's socket, and reports whether it connected.
func (c *connection) handleDialResult(events uint32) bool {
	if events&unix.EPOLLERR != 0 {
		code, _ := unix.GetsockoptInt(c.backend.fd, unix.SOL_SOCKET, unix.SO_ERROR)
		// These two mean that the backend accepted and then reset, possibly after sending data.
		if errno := cmp.Or(unix.Errno(code), unix.ECONNREFUSED); errno != unix.ECONNRESET && errno != unix.EPIPE {
			c.attempt.reportDial(errno)
			c.backend.close(c.loop, false)
			c.dial()
			return false
		}
	}
	c.attempt.reportDial(nil)
	c.attempt = nil
	c.client.writable = true
	if len(c.up.pending) == 0 { // a request that was not there before the dial has usually come by now
		c.up.copy(c.loop.buffer[:copySize])
	}
	if len(c.up.pending) == 0 { // the backend may be the first to send, so the handshake must end now
		_ = setOption(c.backend.fd, unix.IPPROTO_TCP, unix.TCP_QUICKACK, int32(1)) // or else after 200 ms
	}
	return true
}

func (c *connection) handleEvents(l *loop, id token, events uint32) {
	c.mu.Lock()
	defer c.mu.Unlock()
	switch {
	case c.client.fd < 0:
		return
	case id != c.backend.id:
		c.client.recordEvents(events)
	case c.attempt == nil || c.handleDialResult(events):
		c.backend.recordEvents(events)
	}
	if c.attempt == nil {
		c.forwardData(l)
	}
}

func (c *connection) forwardData(l *loop) {
	moreUp, moreDown := c.up.transferData(l.buffer), c.down.transferData(l.buffer)
	switch {
	case c.client.failed || c.backend.failed:
		c.close(ErrReset)
	case c.up.sawEOF && c.down.sawEOF:
		c.close(nil)
	default:
		c.up.forwardEOF()
		c.down.forwardEOF()
		c.eventCount++
		if c.eventCount == rebalanceEventCount && len(c.engine.loops) > 1 {
			c.rebalance()
		}
		c.rearmSockets(moreUp || moreDown)
	}
}

func (c *connection) rearmSockets(again bool) {
	var err error
	for _, s := range []*streamSocket{&c.client, &c.backend} {
		if s.id == 0 && s.fd >= 0 && err == nil {
			s.id, err = c.loop.watch(s.fd, streamEvents, c)
		}
	}
	if err == nil && again {
		// EPOLL_CTL_MOD repeats an edge-triggered event, and at least one of the two sockets is ready.
		err = errors.Join(c.loop.ctl(unix.EPOLL_CTL_MOD, c.client.fd, c.client.id, streamEvents),
			c.loop.ctl(unix.EPOLL_CTL_MOD, c.backend.fd, c.backend.id, streamEvents))
	}
	if err != nil {
		c.relay.counters.overloads.Add(1)
		c.close(ErrFull)
	}
}

// close resets both sides if there is a cause.
func (c *connection) close(cause error) {
	if c.client.fd < 0 {
		return
	}
	c.up.releasePipe()
	c.down.releasePipe()
	c.client.close(c.loop, cause != nil)
	c.backend.close(c.loop, cause != nil)
	c.relay.finishConnection(c.admission, c.up.written, c.down.written, cause)
}
