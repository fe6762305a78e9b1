package l4proxy

import (
	"container/list"
	"net/netip"
	"sync"
	"time"

	"sluice/internal/netutil"
)

const (
	maxDatagram = 64 << 10
	// Once conntrack has expired a flow, the same addresses can belong to another frontend.
	// So a datagram is resolved anew unless it follows another closely.
	resolveInterval = 5 * time.Millisecond
)

// addrPair holds the addresses of a datagram on a listening socket.
type addrPair struct{ client, local netip.AddrPort }

// packetSocket is a UDP socket. One that is connected to a backend ignores the addrPair.
type packetSocket interface {
	boundSocket
	send(data []byte, to addrPair) error
}

// receiver takes what a packetSocket reads, one call at a time. It must not keep data.
type receiver interface {
	receive(data []byte, from addrPair)
	handleError(err error)
}

// sessionTable holds the UDP sessions of all listeners.
type sessionTable struct {
	*Relay
	mu                sync.Mutex
	all               sessionQueues
	byClient          map[netip.Addr]*sessionQueues
	isExpiryScheduled bool
}

// session is one client's flow, with its own socket to a backend.
type session struct {
	*attempt
	listener *udpListener
	addrs    addrPair
	socket   packetSocket

	inAll, inClient queueEntry
	clientQueues    *sessionQueues
	established     bool
	lastActiveAt    time.Time

	resolvedAt time.Time // only the listener's reader uses it
}

type udpListener struct {
	table   *sessionTable
	addr    netip.AddrPort
	resolve Resolver
	socket  packetSocket // nil once closed
	flows   map[addrPair]*session
}

func (t *sessionTable) listen(addr netip.AddrPort, resolve Resolver) (boundSocket, error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	l := &udpListener{table: t, resolve: resolve}
	var err error
	l.socket, err = t.engine.listenUDP(addr, l)
	if err == nil {
		l.addr = l.socket.address()
	}
	return l, err
}

func (l *udpListener) address() netip.AddrPort { return l.addr }

func (l *udpListener) Close() error {
	l.table.mu.Lock()
	defer l.table.mu.Unlock()
	for _, s := range l.flows {
		l.table.closeSession(s)
	}
	socket := l.socket
	l.socket = nil
	return socket.Close()
}

// handleError ignores the error, which concerns one earlier reply at most.
func (*udpListener) handleError(error) {}

func (e addrPair) flow() Flow { return Flow{Protocol: netutil.UDP, Client: e.client, Local: e.local} }

// findSession returns the session that a datagram belongs to, or nil.
func (l *udpListener) findSession(from addrPair) *session {
	t := l.table
	t.mu.Lock()
	s := l.flows[from]
	if s != nil {
		s.established = true
		s.markActive()
	}
	t.mu.Unlock()
	if s == nil || time.Since(s.resolvedAt) < resolveInterval {
		return s
	}
	s.resolvedAt = time.Now()
	if route, ok := l.resolve(from.flow()); ok && route.Key == s.frontend.Key && route.Destination.Port() == s.destination.Port() {
		return s
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	if s.isOpen() {
		t.closeSession(s)
	}
	return nil
}

func (l *udpListener) receive(data []byte, from addrPair) {
	t := l.table
	s := l.findSession(from)
	if s == nil {
		a := t.routeFlow(from.flow(), l.resolve)
		if a == nil {
			return
		}
		s = t.openSession(l, from, a)
		if s == nil {
			t.counters.dropped.Add(1)
			return
		}
	}
	if err := s.socket.send(data, addrPair{}); err != nil {
		t.counters.dropped.Add(1)
		s.handleError(err)
		return
	}
	t.counters.toBackends.Add(int64(len(data)))
}

func (s *session) receive(data []byte, _ addrPair) {
	t := s.listener.table
	t.mu.Lock()
	socket, live := s.listener.socket, s.isOpen()
	if live {
		s.markActive()
	}
	t.mu.Unlock()
	if live && socket.send(data, s.addrs) == nil {
		t.counters.toClients.Add(int64(len(data)))
	} else {
		t.counters.dropped.Add(1)
	}
}

// handleError ends a session that its backend refuses, so that the next datagram finds another.
func (s *session) handleError(err error) {
	if !isUnreachable(err) {
		return
	}
	t := s.listener.table
	t.mu.Lock()
	defer t.mu.Unlock()
	if s.isOpen() {
		s.reportDial(err)
		t.closeSession(s)
	}
}

func (s *session) isOpen() bool { return s.inAll.queue != nil }

func (s *session) markActive() {
	s.lastActiveAt = time.Now()
	s.inAll.moveToBack(s.listener.table.all.selectQueue(s.established), s)
	s.inClient.moveToBack(s.clientQueues.selectQueue(s.established), s)
}

func (t *sessionTable) openSession(l *udpListener, from addrPair, a *attempt) *session {
	t.mu.Lock()
	defer t.mu.Unlock()
	if l.socket == nil || !t.reserveSession(a.client) {
		return nil
	}
	s := &session{attempt: a, listener: l, addrs: from, resolvedAt: a.startedAt}
	for a.nextBackend() {
		if !a.isValid() { // the frontend changed since the flow was routed
			continue
		}
		var err error
		s.socket, err = t.engine.dialUDP(a.backend, s)
		if isOutOfDescriptors(err) {
			t.counters.overloads.Add(1)
			break
		}
		a.reportDial(err)
		if err == nil {
			t.add(s)
			return s
		}
	}
	t.loads.release(a.load)
	t.sockets.Add(-1)
	return nil
}

// reserveSession reserves a socket. A client that has its share loses one of its own sessions.
func (t *sessionTable) reserveSession(client netip.Addr) bool {
	// Even in a full table a client may keep minShare, for queries that it makes together.
	freeCount, minShare := t.options.MaxSessions-t.all.countSessions(), t.options.MaxSessions/64
	if own := t.byClient[client]; own != nil && own.countSessions() >= max(freeCount, minShare) {
		t.evictFrom(own)
	} else if freeCount <= 0 {
		t.evictFrom(&t.all)
	}
	if !t.reserveSockets(1) {
		t.counters.overloads.Add(1)
		return false
	}
	return true
}

func (t *sessionTable) evictFrom(queues *sessionQueues) {
	t.closeSession(queues.selectVictim())
	t.counters.evicted.Add(1)
}

func (t *sessionTable) add(s *session) {
	if s.listener.flows == nil {
		s.listener.flows = map[addrPair]*session{}
	}
	if s.entry.sessions == nil {
		s.entry.sessions = map[*session]struct{}{}
	}
	s.listener.flows[s.addrs], s.entry.sessions[s] = s, struct{}{}
	s.clientQueues = t.byClient[s.client]
	if s.clientQueues == nil {
		s.clientQueues = &sessionQueues{}
		t.byClient[s.client] = s.clientQueues
	}
	s.markActive()
	t.counters.sessions.Add(1)
	t.scheduleExpiry()
}

func (t *sessionTable) closeSession(s *session) {
	s.inAll.remove()
	s.inClient.remove()
	if s.clientQueues.countSessions() == 0 {
		delete(t.byClient, s.client)
	}
	delete(s.listener.flows, s.addrs)
	delete(s.entry.sessions, s)
	s.socket.Close()
	t.loads.release(s.load)
	t.sockets.Add(-1)
}

// closeInvalidSessions ends the sessions that a frontend's latest version rules out.
func (t *sessionTable) closeInvalidSessions(entry *frontend) {
	t.mu.Lock()
	defer t.mu.Unlock()
	for s := range entry.sessions {
		if !s.isValid() {
			t.closeSession(s)
		}
	}
}

func (t *sessionTable) scheduleExpiry() {
	if !t.isExpiryScheduled && t.all.countSessions() > 0 {
		t.isExpiryScheduled = true
		time.AfterFunc(t.options.SessionIdleTimeout/16, t.expireIdleSessions)
	}
}

func (t *sessionTable) expireIdleSessions() {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.expireQueue(&t.all.probationary, t.options.SessionIdleTimeout/4)
	t.expireQueue(&t.all.established, t.options.SessionIdleTimeout)
	t.isExpiryScheduled = false
	t.scheduleExpiry()
}

func (t *sessionTable) expireQueue(queue *list.List, idle time.Duration) {
	for queue.Len() > 0 {
		s := queue.Front().Value.(*session)
		if time.Since(s.lastActiveAt) < idle {
			return
		}
		t.closeSession(s)
	}
}

func (t *sessionTable) count() int {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.all.countSessions()
}
