// Package netutil has the address types and helpers that both the Service model and the kernel bindings use.
package netutil

import (
	"net/netip"
	"strconv"
)

// IPFamily is an IP family. It can index an array of NumFamilies.
type IPFamily uint8

// The families.
const (
	IPv4 IPFamily = iota
	IPv6
	NumFamilies = 2
)

// GetIPFamily returns the family of an address, which must not be IPv4-mapped.
func GetIPFamily(addr netip.Addr) IPFamily {
	if addr.Is4() {
		return IPv4
	}
	return IPv6
}

func (f IPFamily) String() string { return [...]string{"IPv4", "IPv6"}[f] }

// Unspecified returns 0.0.0.0 or ::.
func (f IPFamily) Unspecified() netip.Addr {
	if f == IPv4 {
		return netip.IPv4Unspecified()
	}
	return netip.IPv6Unspecified()
}

// Loopback returns 127.0.0.0/8 or ::1/128.
func (f IPFamily) Loopback() netip.Prefix {
	if f == IPv4 {
		return netip.PrefixFrom(netip.AddrFrom4([4]byte{127}), 8)
	}
	return HostPrefix(netip.IPv6Loopback())
}

// Protocol is a transport protocol, by its number in the IP header.
type Protocol uint8

// The protocols that a Service port can have.
const (
	TCP  Protocol = 6
	UDP  Protocol = 17
	SCTP Protocol = 132
)

func (p Protocol) String() string {
	switch p {
	case TCP:
		return "tcp"
	case UDP:
		return "udp"
	case SCTP:
		return "sctp"
	}
	return strconv.Itoa(int(p))
}
