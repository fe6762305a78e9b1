package rtnetlink

import (
	"cmp"
	"errors"
	"fmt"
	"net/netip"
	"slices"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"sluice/internal/netutil"
)

// SelectReachableAddr returns an address of the node to which packets from any link can be
// translated: the preferred one while the node has it, or else one of its first
// link that has any. A node with no such address gets loopback.
func SelectReachableAddr(family netutil.IPFamily, preferred netip.Addr) (netip.Addr, error) {
	if preferred.IsGlobalUnicast() {
		if routes, err := netlink.RouteGet(preferred.AsSlice()); err == nil && len(routes) > 0 && routes[0].Type == unix.RTN_LOCAL {
			return preferred, nil
		}
	}
	domain, loopback := netlink.FAMILY_V4, netip.AddrFrom4([4]byte{127, 0, 0, 1})
	if family == netutil.IPv6 {
		domain, loopback = netlink.FAMILY_V6, netip.IPv6Loopback()
	}
	found, err := netlink.AddrList(nil, domain)
	if err != nil && !errors.Is(err, netlink.ErrDumpInterrupted) { // any address of a partial list will do
		return netip.Addr{}, fmt.Errorf("reading the node's addresses: %w", err)
	}
	slices.SortStableFunc(found, func(a, b netlink.Addr) int {
		return cmp.Or(cmp.Compare(rankVolatility(a), rankVolatility(b)), cmp.Compare(a.LinkIndex, b.LinkIndex))
	})
	var ipvsLink IPVSLinkCache
	for _, candidate := range found {
		addr, _ := netip.AddrFromSlice(candidate.IP)
		usable := addr.Unmap().IsGlobalUnicast() && candidate.Flags&(unix.IFA_F_TENTATIVE|unix.IFA_F_DADFAILED) == 0
		if usable && !ipvsLink.HasIndex(candidate.LinkIndex) {
			return addr.Unmap(), nil
		}
	}
	return loopback, nil
}

// rankVolatility ranks the kinds of address that move between nodes or expire: secondary or temporary ones,
// which share a flag, and those on the loopback link. One with no subnet is often a virtual IP.
func rankVolatility(a netlink.Addr) int {
	const loopbackIndex = 1
	if a.LinkIndex == loopbackIndex || a.Flags&(unix.IFA_F_SECONDARY|unix.IFA_F_DEPRECATED) != 0 {
		return 2
	}
	if ones, bits := a.Mask.Size(); ones == bits {
		return 1
	}
	return 0
}
