package model

import "net/netip"

// DeadBackend is a backend that answers neither clients nor probes.
type DeadBackend struct {
	netip.AddrPort
	PolicyExcluded bool // it is known that a NetworkPolicy is not the cause
}
