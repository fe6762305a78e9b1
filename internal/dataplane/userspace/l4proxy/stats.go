package l4proxy

import (
	"sync/atomic"
	"time"

	"sluice/internal/dataplane"
)

// Stats are a relay's gauges, and its totals since it started.
type Stats struct {
	OpenConnections, OpenSessions int64

	Connections, Sessions int64 // admitted
	BytesToBackends       int64
	BytesToClients        int64

	Refused          int64 // flows without a frontend, a backend or the right to enter
	DialFailures     int64 // attempts, whether or not a later one succeeded
	Overloads        int64 // flows rejected, or pauses in accepting, for lack of descriptors
	EvictedSessions  int64 // ended to make room for new ones
	DroppedDatagrams int64 // that could not be sent on
}

type counters struct {
	open, connections, sessions, toBackends, toClients atomic.Int64
	refused, dialFailures, overloads, evicted, dropped atomic.Int64
}

// Stats returns the current counts.
func (r *Relay) Stats() Stats {
	c := &r.counters
	return Stats{
		OpenConnections: c.open.Load(), OpenSessions: int64(r.sessions.count()),
		Connections: c.connections.Load(), Sessions: c.sessions.Load(),
		BytesToBackends: c.toBackends.Load(), BytesToClients: c.toClients.Load(),
		Refused: c.refused.Load(), DialFailures: c.dialFailures.Load(), Overloads: c.overloads.Load(),
		EvictedSessions: c.evicted.Load(), DroppedDatagrams: c.dropped.Load(),
	}
}

// TableUsage describes the relay's bounded tables.
func (r *Relay) TableUsage() []dataplane.TableUsage {
	r.affinity.mu.Lock()
	r.affinity.deleteExpired(time.Now())
	affinityCount, affinityOverflows := len(r.affinity.entries), r.affinity.overflowCount
	r.affinity.mu.Unlock()
	return []dataplane.TableUsage{{
		Name: "descriptors", Used: int(r.sockets.Load()), Limit: r.options.MaxSockets, Overflows: uint64(r.counters.overloads.Load()),
		Effect: "new connections are reset, first those of the clients that hold the most",
	}, {
		Name: "UDP sessions", Used: r.sessions.count(), Limit: r.options.MaxSessions, Overflows: uint64(r.counters.evicted.Load()),
		Effect: "idle sessions are evicted, first those of the clients that hold the most",
	}, {
		Name: "affinity", Used: affinityCount, Limit: maxAffinityEntries, Overflows: affinityOverflows,
		Effect: "new clients are served without affinity",
	}}
}

// Sockets returns how many sockets the relay has, and how many it may have.
func (r *Relay) Sockets() (open, limit int) { return int(r.sockets.Load()), r.options.MaxSockets }
