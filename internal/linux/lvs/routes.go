//go:build linux

package lvs

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"sluice/internal/netutil"
)

// Source returns the address from which the node should dial Services: that of its
// default route if it is among the node's own, or else the first of those. It may be invalid.
func Source(family netutil.IPFamily, own []netip.Addr) netip.Addr {
	// These are only looked up. They are reserved, so that no other route covers them.
	routes, _ := netlink.RouteGet(net.ParseIP([...]string{netutil.IPv4: "192.0.0.8", netutil.IPv6: "100::1"}[family]))
	isUsable := func(addr netip.Addr) bool { return addr.IsGlobalUnicast() && netutil.GetIPFamily(addr) == family }
	for _, route := range routes {
		if addr := toAddr(route.Src); isUsable(addr) && slices.Contains(own, addr) {
			return addr
		}
	}
	if i := slices.IndexFunc(own, isUsable); i >= 0 {
		return own[i]
	}
	return netip.Addr{}
}

// IsLocal reports whether the kernel delivers packets for an address to the node itself.
func IsLocal(addr netip.Addr) bool {
	routes, _ := netlink.RouteGet(addr.AsSlice())
	return len(routes) > 0 && routes[0].Type == unix.RTN_LOCAL
}

// RouteProtocol marks the local routes of one purpose. It is their metric too, which keeps those of two purposes apart.
type RouteProtocol netlink.RouteProtocol

// LocalRoute returns the route that makes an address local.
func LocalRoute(addr netip.Addr, link int, protocol netlink.RouteProtocol) *netlink.Route {
	return &netlink.Route{
		Dst: netlink.NewIPNet(addr.AsSlice()), LinkIndex: link, Protocol: protocol,
		Table: unix.RT_TABLE_LOCAL, Type: unix.RTN_LOCAL, Scope: netlink.SCOPE_HOST,
	}
}

// DeleteRoute removes a route, if it exists.
func DeleteRoute(route *netlink.Route) error {
	if err := netlink.RouteDel(route); err != nil && !errors.Is(err, unix.ESRCH) {
		return fmt.Errorf("deleting the local route to %s: %w", route.Dst, err)
	}
	return nil
}

// anyLink makes a deletion match a route on any interface.
const anyLink = 0

func (p RouteProtocol) buildRoute(linkIndex int, addr, source netip.Addr) *netlink.Route {
	route := LocalRoute(addr, linkIndex, netlink.RouteProtocol(p))
	route.Priority, route.Src = int(p), source.AsSlice()
	return route
}

// Set makes addr local. The node dials it from source, if that is valid.
func (p RouteProtocol) Set(link Link, addr, source netip.Addr) error {
	if err := netlink.RouteReplace(p.buildRoute(link.Index, addr, source)); err != nil {
		return fmt.Errorf("writing the local route to %s: %w", addr, err)
	}
	return nil
}

// Delete undoes Set.
func (p RouteProtocol) Delete(addr netip.Addr) error {
	return DeleteRoute(p.buildRoute(anyLink, addr, netip.Addr{}))
}

type localRoute struct {
	addr, source netip.Addr
	linkIndex    int
}

func (p RouteProtocol) listRoutes() ([]localRoute, error) {
	filter := &netlink.Route{Table: unix.RT_TABLE_LOCAL, Protocol: netlink.RouteProtocol(p)}
	return retryDump(func() (routes []localRoute, _ error) {
		err := netlink.RouteListFilteredIter(netlink.FAMILY_ALL, filter, netlink.RT_FILTER_TABLE|netlink.RT_FILTER_PROTOCOL, func(route netlink.Route) bool {
			if route.Dst != nil && route.Priority == int(p) {
				routes = append(routes, localRoute{toAddr(route.Dst.IP), toAddr(route.Src), route.LinkIndex})
			}
			return true
		})
		return routes, err
	})
}

// List returns the source of each route, by destination.
func (p RouteProtocol) List() (map[netip.Addr]netip.Addr, error) {
	routes, err := p.listRoutes()
	sources := make(map[netip.Addr]netip.Addr, len(routes))
	for _, route := range routes {
		sources[route.addr] = route.source
	}
	return sources, err
}

// MoveToLink moves the routes that are on another interface, such as lo, to link. It adds each before it deletes the
// old one: the address stays local, and unlike a replacement this notifies Calico that the other interface has lost it.
func (p RouteProtocol) MoveToLink(link Link) error {
	routes, err := p.listRoutes()
	if err != nil {
		return err
	}
	for _, route := range routes {
		if route.linkIndex == link.Index || !link.CanRoute(route.addr) {
			continue
		}
		if err := netlink.RouteAppend(p.buildRoute(link.Index, route.addr, route.source)); err != nil && !errors.Is(err, unix.EEXIST) {
			return fmt.Errorf("moving the local route to %s to %s: %w", route.addr, LinkName, err)
		}
		if err := DeleteRoute(p.buildRoute(route.linkIndex, route.addr, netip.Addr{})); err != nil {
			return err
		}
	}
	return nil
}

// DeleteAll removes all the routes.
func (p RouteProtocol) DeleteAll() error {
	routes, err := p.listRoutes()
	for _, route := range routes {
		err = errors.Join(err, p.Delete(route.addr))
	}
	return err
}
