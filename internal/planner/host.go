package planner

import (
	"cmp"
	"net/netip"
	"slices"

	"sluice/internal/model"
	"sluice/internal/netutil"
)

// maxServiceRanges bounds the prefixes into which routes split one ServiceCIDR.
// Data planes have a rule for each, which every new connection without a frontend is matched against.
const maxServiceRanges = 64

func (p *Planner) setHost(host *model.Host) {
	s := &p.context
	previous := s.hostAddrs
	p.host, p.received.host, s.hostAddrs = *host, true, toSet(host.Addrs)
	for _, addr := range host.Addrs {
		if _, existed := previous[addr]; !existed {
			p.changedHostAddrs = append(p.changedHostAddrs, addr)
		}
	}
	for addr := range previous {
		if _, exists := s.hostAddrs[addr]; !exists {
			p.changedHostAddrs = append(p.changedHostAddrs, addr)
		}
	}
	p.nodeAddrs.SetMembers(slices.DeleteFunc(slices.Clone(host.Addrs), netip.Addr.IsLinkLocalUnicast))
}

// isLocal reports whether the kernel delivers packets for addr to the node itself.
func (p *Planner) isLocal(addr netip.Addr) bool {
	return slices.Contains(p.host.Addrs, addr) || p.host.Routes != nil && netutil.ContainsAddr(p.host.Routes.Local, addr)
}

func (p *Planner) listServiceCIDRs() (prefixes []netip.Prefix) {
	for _, cidr := range p.cidrs {
		for _, prefix := range cidr.Prefixes {
			if p.context.servesFamily(prefix.Addr()) {
				prefixes = append(prefixes, prefix.Masked())
			}
		}
	}
	slices.SortFunc(prefixes, netip.Prefix.Compare)
	return slices.Compact(prefixes)
}

// selectServiceRanges returns the parts of the ServiceCIDRs to which only a default route leads.
// Where it is in doubt, it leaves an address out, since dropping a real host is worse than routing an unassigned address.
func (p *Planner) selectServiceRanges() (ranges []netip.Prefix) {
	actions := p.host.Routes
	if actions == nil {
		return p.context.serviceCIDRs
	}
	routed := netutil.MakeDisjoint(slices.Clone(actions.Unicast))
	for _, cidr := range p.context.serviceCIDRs {
		if slices.Contains(actions.Scope, cidr) {
			rest := netutil.SubtractPrefixes(cidr, routed)
			slices.SortStableFunc(rest, func(a, b netip.Prefix) int { return cmp.Compare(a.Bits(), b.Bits()) })
			ranges = append(ranges, truncate(rest, maxServiceRanges)...)
		}
	}
	return ranges
}

// selectNodePortAddrs returns the node's addresses and local ranges on which NodePorts answer.
func (p *Planner) selectNodePortAddrs() (addrs []netip.Addr, ranges []netip.Prefix) {
	s := &p.context
	addrs = slices.Clone(p.host.Addrs)
	if p.host.Routes != nil {
		for _, local := range p.host.Routes.Local {
			ranges = append(ranges, s.NodePorts.Intersect(local, s.nodeIPs)...)
		}
	}
	ranges = slices.DeleteFunc(netutil.MakeDisjoint(ranges), func(prefix netip.Prefix) bool {
		if prefix.IsSingleIP() {
			addrs = append(addrs, prefix.Addr())
		}
		return prefix.IsSingleIP() || !s.servesFamily(prefix.Addr())
	})
	addrs = slices.DeleteFunc(addrs, func(addr netip.Addr) bool {
		// Every interface has an IPv6 link-local address, which is ambiguous without the interface.
		return !s.servesFamily(addr) || addr.IsLoopback() || addr.Is6() && addr.IsLinkLocalUnicast() || !s.NodePorts.Selects(addr, s.nodeIPs)
	})
	return addrs, ranges
}
