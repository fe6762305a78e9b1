//go:build !linux

// Package rtnetlink answers questions about the node's interfaces, addresses and routes.
package rtnetlink

import (
	"errors"
	"net"
	"net/netip"

	"sluice/internal/netutil"
)

// HasIPv6 reports whether the system has IPv6.
func HasIPv6() bool {
	socket, err := net.ListenPacket("udp6", "[::1]:0")
	return err == nil && socket.Close() == nil
}

// SelectReachableAddr fails: only on Linux are packets translated.
func SelectReachableAddr(netutil.IPFamily, netip.Addr) (netip.Addr, error) {
	return netip.Addr{}, errors.ErrUnsupported
}
