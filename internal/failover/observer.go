// Package failover implements outlier detection, a passive health check. It ejects backends that have
// stopped answering from this node's plan before Kubernetes marks them unready, and resets the
// connections that hang on them. docs/failover.md gives the rules and their reasons.
package failover

import (
	"net/netip"
	"time"

	"sluice/internal/netutil"
)

// ClientBackendPair is a client and a TCP server that it connects to. The server need not be a Service backend.
type ClientBackendPair struct {
	Backend netip.AddrPort
	Client  netip.Addr
}

// LastSeen has a timestamp for each pair.
type LastSeen map[ClientBackendPair]time.Time

// How long a TrafficObserver keeps each kind of record.
const (
	UnansweredRetention = 2 * time.Second
	AnsweredRetention   = 10 * time.Second
)

// RemovedBackend is a backend that a frontend no longer has.
type RemovedBackend struct {
	Key     netutil.Key
	Backend netip.AddrPort
}

// TrafficObserver watches real traffic for connection failures. It is not safe for concurrent use.
type TrafficObserver interface {
	// ListUnanswered returns since when the connection attempts of each pair have been pending or refused. It is cheap if there are none.
	ListUnanswered() (LastSeen, error)
	// ListAnswered returns when each pair last completed a handshake.
	ListAnswered() (LastSeen, error)

	// SetRemoved starts or stops resetting the connections whose data a removed backend does not acknowledge.
	SetRemoved(removed RemovedBackend, isRemoved bool)
	// SetEjected starts or stops timing those connections, so that the first packet after a removal can reset them.
	SetEjected(backend netip.AddrPort, isEjected bool)
	// Sync starts the observer, applies the calls of SetRemoved and SetEjected, and repairs drift.
	Sync() error

	// Stop removes all per-packet overhead. Sync starts the observer again.
	Stop() error
}
