package model

import (
	"net/netip"
	"slices"
)

// Backend is one destination of a ForwardingAction. Port 0 keeps the connection's destination port.
type Backend struct {
	netip.AddrPort
	// Weight is relative to the other backends of its set, and at least 1. Equal weights are all 1.
	Weight uint32
}

// ResolvePort returns the address to which backend takes a connection to destinationPort.
func ResolvePort(backend netip.AddrPort, destinationPort uint16) netip.AddrPort {
	if backend.Port() == 0 {
		return netip.AddrPortFrom(backend.Addr(), destinationPort)
	}
	return backend
}

// BackendSet is an immutable list that holds no address twice. The actions and rules of a Service port share it.
// From one version to the next, as few backends as possible change their index, so a
// data plane can store them by index and write only the difference.
type BackendSet []Backend

// NewBackendSet returns backends of equal weight.
func NewBackendSet(addrs ...netip.AddrPort) (set BackendSet) {
	for _, addr := range addrs {
		set = append(set, Backend{addr, 1})
	}
	return set
}

// ListAddrs returns the backends' addresses in a new slice.
func (s BackendSet) ListAddrs() []netip.AddrPort {
	addrs := slices.Grow([]netip.AddrPort(nil), len(s))
	for _, backend := range s {
		addrs = append(addrs, backend.AddrPort)
	}
	return addrs
}

// Contains reports whether a backend has the address addr.
func (s BackendSet) Contains(addr netip.AddrPort) bool {
	return slices.ContainsFunc(s, func(backend Backend) bool { return backend.AddrPort == addr })
}

// IsWeighted reports whether the weights differ.
func (s BackendSet) IsWeighted() bool {
	return slices.ContainsFunc(s, func(backend Backend) bool { return backend.Weight != s[0].Weight })
}

// SumWeights returns the total weight.
func (s BackendSet) SumWeights() (total uint64) {
	for _, backend := range s {
		total += uint64(backend.Weight)
	}
	return total
}

// Algorithm selects the backend of a new connection. Each honours weights.
type Algorithm uint8

// The algorithms.
const (
	Random Algorithm = iota
	ConsistentHash
	LeastConnections
)

// AlgorithmNames are the values of AlgorithmAnnotation, indexed by Algorithm.
var AlgorithmNames = []string{"random", "consistent-hash", "least-connections"}

func (a Algorithm) String() string { return AlgorithmNames[a] }

// HashKey is what ConsistentHash reads of a connection.
type HashKey uint8

// The hash keys.
const (
	HashSourceIP HashKey = iota
	HashFlow             // the source address and port
)

// HashKeyNames are the values of HashKeyAnnotation, indexed by HashKey.
var HashKeyNames = []string{"source-ip", "flow"}

func (k HashKey) String() string { return HashKeyNames[k] }
