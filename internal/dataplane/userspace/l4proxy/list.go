package l4proxy

import (
	"container/list"
	"maps"
	"net/netip"
	"slices"
	"sync/atomic"

	"sluice/internal/dataplane"
	"sluice/internal/model"
	"sluice/internal/netutil"
)

// openConnection is what ListConnections shows of a TCP connection.
type openConnection struct {
	owner               model.PortName
	client, destination netip.AddrPort
	backend             netip.AddrPort // other goroutines may read it once isEstablished is true
	isEstablished       atomic.Bool
}

// setBackend may be called once.
func (c *openConnection) setBackend(backend netip.AddrPort) {
	c.backend = backend
	c.isEstablished.Store(true)
}

// ListConnections returns the TCP connections and the UDP sessions. A connection has no backend until one has accepted it.
func (r *Relay) ListConnections() (connections []dataplane.Connection) {
	r.connectionShares.mu.Lock()
	open := slices.AppendSeq(make([]*openConnection, 0, len(r.connectionShares.open)), maps.Keys(r.connectionShares.open))
	r.connectionShares.mu.Unlock()
	for _, c := range open {
		listed := dataplane.Connection{Owner: c.owner, Protocol: netutil.TCP, Client: c.client, Frontend: c.destination, State: "SYN_SENT"}
		if c.isEstablished.Load() {
			listed.Backend, listed.State = c.backend, "ESTABLISHED"
		}
		connections = append(connections, listed)
	}
	return append(connections, r.sessions.list()...)
}

func (t *sessionTable) list() []dataplane.Connection {
	t.mu.Lock()
	defer t.mu.Unlock()
	sessions := make([]dataplane.Connection, 0, t.all.countSessions())
	for _, queue := range []*list.List{&t.all.probationary, &t.all.established} {
		for element := queue.Front(); element != nil; element = element.Next() {
			s := element.Value.(*session)
			sessions = append(sessions, dataplane.Connection{
				Owner: s.frontend.Owner, Protocol: netutil.UDP, Client: s.addrs.client, Frontend: s.destination, Backend: s.backend, State: "ACTIVE",
			})
		}
	}
	return sessions
}
