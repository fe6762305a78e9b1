package model

import (
	"net/netip"
	"slices"

	"sluice/internal/netutil"
)

// NodePortAddresses selects the node's addresses on which NodePorts answer.
// The zero value selects all of them, and so does CIDRs without Primary in a family that it does not name.
type NodePortAddresses struct {
	Primary bool // the node IPs, in addition to CIDRs
	CIDRs   []netip.Prefix
}

// Selects reports whether NodePorts answer on addr, given the node IPs.
func (n NodePortAddresses) Selects(addr netip.Addr, nodeIPs []netip.Addr) bool {
	return n.Primary && slices.Contains(nodeIPs, addr) || n.All(netutil.GetIPFamily(addr)) || netutil.ContainsAddr(n.CIDRs, addr)
}

// All reports whether NodePorts answer on every address of a family.
func (n NodePortAddresses) All(f netutil.IPFamily) bool {
	all := !n.Primary
	for _, cidr := range n.CIDRs {
		if netutil.GetIPFamily(cidr.Addr()) != f {
			continue
		}
		if cidr.Bits() == 0 {
			return true
		}
		all = false
	}
	return all
}

// Intersect returns the parts of a local range that are selected and are not loopback addresses.
func (n NodePortAddresses) Intersect(local netip.Prefix, nodeIPs []netip.Addr) (selected []netip.Prefix) {
	family := netutil.GetIPFamily(local.Addr())
	selectors := slices.Clone(n.CIDRs)
	if n.All(family) {
		selectors = []netip.Prefix{local}
	} else if n.Primary {
		for _, ip := range nodeIPs {
			selectors = append(selectors, netutil.HostPrefix(ip))
		}
	}
	for _, selector := range selectors {
		if selector.Overlaps(local) {
			if selector.Bits() < local.Bits() {
				selector = local
			}
			selected = append(selected, netutil.SubtractPrefixes(selector, []netip.Prefix{family.Loopback()})...)
		}
	}
	return selected
}
