//go:build !linux

package conntrack

import (
	"errors"
	"net/netip"
)

// OriginalDstResolver is a stub: only Linux redirects flows.
type OriginalDstResolver struct{}

// ResolveTCP fails.
func (*OriginalDstResolver) ResolveTCP(uintptr, netip.AddrPort) (netip.AddrPort, error) {
	return netip.AddrPort{}, errors.ErrUnsupported
}

// ResolveUDP fails.
func (*OriginalDstResolver) ResolveUDP(_, _ netip.AddrPort) (netip.AddrPort, error) {
	return netip.AddrPort{}, errors.ErrUnsupported
}

// Close does nothing.
func (*OriginalDstResolver) Close() error { return nil }
