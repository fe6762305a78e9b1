package l4proxy

import (
	"container/list"
	"net/netip"
	"sync"
)

// A client may take another socket or session only while it holds fewer than are free. So one
// client gets at most half of a limit, a second at most half of the rest, and a new client is still admitted.

// connectionShares holds the TCP connections, and counts each client's sockets.
type connectionShares struct {
	mu           sync.Mutex
	socketCounts map[netip.Addr]int64
	open         map[*openConnection]struct{}
}

const socketsPerConnection = 2

func (r *Relay) reserveConnection(c *openConnection) bool {
	shares, client := &r.connectionShares, c.client.Addr()
	shares.mu.Lock()
	defer shares.mu.Unlock()
	if shares.socketCounts[client] >= int64(r.options.MaxSockets)-r.sockets.Load() || !r.reserveSockets(socketsPerConnection) {
		return false
	}
	shares.socketCounts[client] += socketsPerConnection
	shares.open[c] = struct{}{}
	return true
}

func (r *Relay) releaseConnection(c *openConnection) {
	shares, client := &r.connectionShares, c.client.Addr()
	shares.mu.Lock()
	defer shares.mu.Unlock()
	delete(shares.open, c)
	shares.socketCounts[client] -= socketsPerConnection
	if shares.socketCounts[client] == 0 {
		delete(shares.socketCounts, client)
	}
	r.sockets.Add(-socketsPerConnection)
}

// sessionQueues orders sessions by idle time, the longest idle first. A session is probationary until
// its client's second datagram, so that a flood of new sources displaces mostly its own kind.
type sessionQueues struct{ probationary, established list.List }

func (q *sessionQueues) countSessions() int { return q.probationary.Len() + q.established.Len() }

func (q *sessionQueues) selectQueue(established bool) *list.List {
	if established {
		return &q.established
	}
	return &q.probationary
}

// selectVictim skips the probationary sessions while they are few, since they need time for their replies.
func (q *sessionQueues) selectVictim() *session {
	return q.selectQueue(q.established.Len() > 0 && q.probationary.Len() <= q.established.Len()/4).Front().Value.(*session)
}

// queueEntry is a session's position in one sessionQueues.
type queueEntry struct {
	queue   *list.List // nil once the session has ended
	element *list.Element
}

func (e *queueEntry) moveToBack(queue *list.List, s *session) {
	if e.queue == queue {
		queue.MoveToBack(e.element)
		return
	}
	e.remove()
	e.queue, e.element = queue, queue.PushBack(s)
}

func (e *queueEntry) remove() {
	if e.queue != nil {
		e.queue.Remove(e.element)
		e.queue = nil
	}
}
