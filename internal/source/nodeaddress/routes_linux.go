package nodeaddress

import (
	"maps"
	"net"
	"net/netip"
	"slices"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"sluice/internal/linux/rtnetlink"
	"sluice/internal/model"
)

// routeSet holds the routes that the plan depends on.
type routeSet struct {
	scope          []netip.Prefix
	local, unicast map[netip.Prefix]struct{}
	linkIndices    map[int]struct{} // of the interfaces that those routes use; 0 for a route with several
	ipvsLink       *rtnetlink.IPVSLinkCache
}

func listRoutes(scope []netip.Prefix, ipvsLink *rtnetlink.IPVSLinkCache) (*routeSet, error) {
	s := &routeSet{scope, map[netip.Prefix]struct{}{}, map[netip.Prefix]struct{}{}, map[int]struct{}{}, ipvsLink}
	// Filtering by the unspecified table selects all tables.
	err := netlink.RouteListFilteredIter(netlink.FAMILY_ALL, &netlink.Route{}, netlink.RT_FILTER_TABLE, func(route netlink.Route) bool {
		s.add(&route)
		return true
	})
	return s, err
}

// classify returns the route's destination and the set in which it belongs, which is nil for an irrelevant route.
func (s *routeSet) classify(route *netlink.Route) (netip.Prefix, map[netip.Prefix]struct{}) {
	if route.Dst == nil || route.Protocol == rtnetlink.ServiceRouteProtocol || route.Protocol == rtnetlink.MigrationRouteProtocol {
		return netip.Prefix{}, nil
	}
	destination := toPrefix(route.Dst).Masked()
	var set map[netip.Prefix]struct{}
	switch {
	case !destination.IsValid() || destination.Addr().IsLoopback():
	case route.Type == unix.RTN_UNICAST && destination.Bits() > 0 && slices.ContainsFunc(s.scope, destination.Overlaps):
		set = s.unicast
	// Local routes in other tables apply only to selected packets, as for TPROXY.
	// The kernel's own for single addresses repeat the interfaces' addresses.
	case route.Type == unix.RTN_LOCAL && route.Table == unix.RT_TABLE_LOCAL && (route.Protocol != unix.RTPROT_KERNEL || !destination.IsSingleIP()):
		set = s.local
	}
	if set == nil || s.ipvsLink.HasIndex(route.LinkIndex) {
		return destination, nil
	}
	return destination, set
}

// add reports whether the route has a destination that the set lacked.
func (s *routeSet) add(route *netlink.Route) (changed bool) {
	destination, set := s.classify(route)
	if set == nil {
		return false
	}
	_, existed := set[destination]
	set[destination], s.linkIndices[route.LinkIndex] = struct{}{}, struct{}{}
	return !existed
}

// hasDestination reports whether the set has the route's destination, from this route or another.
func (s *routeSet) hasDestination(route *netlink.Route) bool {
	if route.Dst == nil {
		return false
	}
	destination := toPrefix(route.Dst).Masked()
	_, isLocal := s.local[destination]
	_, isUnicast := s.unicast[destination]
	return isLocal || isUnicast
}

func (s *routeSet) mayUseLink(index int) bool {
	_, uses := s.linkIndices[index]
	_, hasMultipath := s.linkIndices[0]
	return uses || hasMultipath
}

func (s *routeSet) toRecord() *model.Routes {
	return &model.Routes{Local: slices.Collect(maps.Keys(s.local)), Unicast: slices.Collect(maps.Keys(s.unicast)), Scope: s.scope}
}

func toPrefix(network *net.IPNet) netip.Prefix {
	addr, _ := netip.AddrFromSlice(network.IP)
	length, bitCount := network.Mask.Size()
	if bitCount == 32 {
		addr = addr.Unmap()
	}
	return netip.PrefixFrom(addr, length)
}
