package source

import (
	"math"
	"net/netip"
	"slices"

	corev1 "k8s.io/api/core/v1"

	"sluice/internal/netutil"
)

var protocols = map[corev1.Protocol]netutil.Protocol{
	corev1.ProtocolTCP:  netutil.TCP,
	corev1.ProtocolUDP:  netutil.UDP,
	corev1.ProtocolSCTP: netutil.SCTP,
}

// convertPortNumber returns 0 for what is not a port.
func convertPortNumber(n int32) uint16 {
	if n < 0 || n > math.MaxUint16 {
		return 0
	}
	return uint16(n)
}

// parseAddrs skips what is not an address, such as the cluster IP "None".
func parseAddrs(texts []string) []netip.Addr {
	var addrs []netip.Addr
	for _, text := range texts {
		if addr, err := netutil.ParseAddrSloppy(text); err == nil {
			addrs = append(addrs, addr)
		}
	}
	return addrs
}

// parsePrefixes skips what is not a CIDR.
func parsePrefixes(texts []string) []netip.Prefix {
	var prefixes []netip.Prefix
	for _, text := range texts {
		if prefix, err := netutil.ParsePrefixSloppy(text); err == nil {
			prefixes = append(prefixes, prefix)
		}
	}
	return prefixes
}

func firstOfEachFamily(addrs []netip.Addr) []netip.Addr {
	if len(addrs) == 0 {
		return nil
	}
	if other := slices.IndexFunc(addrs, func(a netip.Addr) bool { return a.Is4() != addrs[0].Is4() }); other >= 0 {
		return []netip.Addr{addrs[0], addrs[other]}
	}
	return []netip.Addr{addrs[0]}
}
