package netutil

import (
	"fmt"
	"net/netip"
	"strings"

	netutils "k8s.io/utils/net"
)

// This file reads addresses as kube-proxy's settings and the API server's
// older fields do, which admit leading zeros and IPv4-mapped forms.

// ParseAddrSloppy reads an IP address.
func ParseAddrSloppy(text string) (netip.Addr, error) {
	addr, ok := netip.AddrFromSlice(netutils.ParseIPSloppy(text))
	if !ok {
		return addr, fmt.Errorf("%q is not an IP address", text)
	}
	return addr.Unmap(), nil
}

// ParsePrefixSloppy reads a CIDR, which may have space around it, and drops its host bits.
func ParsePrefixSloppy(text string) (netip.Prefix, error) {
	_, network, err := netutils.ParseCIDRSloppy(strings.TrimSpace(text))
	if err != nil {
		return netip.Prefix{}, fmt.Errorf("%q is not a CIDR", text)
	}
	return netip.ParsePrefix(network.String())
}
