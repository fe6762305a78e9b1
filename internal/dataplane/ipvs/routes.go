//go:build linux

package ipvs

import (
	"fmt"
	"log/slog"
	"maps"
	"net/netip"
	"slices"

	"sluice/internal/linux/lvs"
	"sluice/internal/linux/rtnetlink"
	"sluice/internal/netutil"
)

// IPVS sees a forwarded packet only if its destination is local. A route makes
// it so. An address would too, but the kernel walks all of a link's addresses to
// add one, the node's daemons bind to each, and the node would dial it from itself.
const routeProtocol lvs.RouteProtocol = rtnetlink.ServiceRouteProtocol

// reservedAddrs are the addresses to which the rules translate connections. None leaves the node.
type reservedAddrs struct{ internal, reject, drop netip.Addr }

func getReservedAddrs(family netutil.IPFamily) reservedAddrs {
	first := netip.AddrFrom4([4]byte{169, 254, 85, 1})
	if family == netutil.IPv6 {
		first = netip.AddrFrom16([16]byte{0xfd, 0x51, 0x01, 0xce, 0x00, 0x85, 15: 1})
	}
	return reservedAddrs{first, first.Next(), first.Next().Next()}
}

func (r reservedAddrs) all() []netip.Addr { return []netip.Addr{r.internal, r.reject, r.drop} }

func (r reservedAddrs) prefix() netip.Prefix {
	return netip.PrefixFrom(r.internal.Prev(), r.internal.BitLen()-2)
}

func isReserved(addr netip.Addr) bool {
	return getReservedAddrs(netutil.GetIPFamily(addr)).prefix().Contains(addr)
}

// needsLocalRoute reports whether a Service address must be made local.
func (d *DataPlane) needsLocalRoute(addr netip.Addr) bool {
	if hasKey(d.desired.nodeAddrs, addr) || addr.IsLoopback() || isReserved(addr) {
		return false
	}
	if isDedicatedAddr(addr) {
		return hasKey(d.actual.serversAt, addr)
	}
	// A server that only drains keeps its address, but does not claim one that the node has given up.
	return hasKey(d.desired.clusterIPs, addr) || hasKey(d.desired.frontendsAt, addr) ||
		hasKey(d.actual.serversAt, addr) && (hasKey(d.actual.routes, addr) || hasKey(d.actual.inherited, addr))
}

func (d *DataPlane) needsRoute(key netutil.Key) bool {
	return key == netutil.Key{Addr: key.Addr} && d.link.CanRoute(key.Addr) && (d.needsLocalRoute(key.Addr) || isReserved(key.Addr) && slices.Contains(d.desired.families, key.Family()))
}

func (d *DataPlane) addRoute(key netutil.Key) error {
	expected := d.sources[key.Family()]
	if source, exists := d.actual.routes[key.Addr]; exists && source == expected || !d.needsRoute(key) {
		return nil
	}
	d.actual.routes[key.Addr] = expected
	return routeProtocol.Set(d.link, key.Addr, expected)
}

func (d *DataPlane) deleteRoute(key netutil.Key) error {
	if !hasKey(d.actual.routes, key.Addr) || d.needsRoute(key) {
		return nil
	}
	delete(d.actual.routes, key.Addr)
	delete(d.actual.inherited, key.Addr)
	return routeProtocol.Delete(key.Addr)
}

// selectSourceAddrs has the node dial Services from the address that its default route
// would give it. It writes the reserved routes, and marks the others dirty if they must change.
func (d *DataPlane) selectSourceAddrs(dirty keySet) error {
	own := slices.SortedFunc(maps.Keys(d.desired.nodeAddrs), netip.Addr.Compare)
	for _, family := range d.desired.families {
		d.sources[family] = lvs.Source(family, own)
		for _, addr := range getReservedAddrs(family).all() {
			if err := d.addRoute(netutil.Key{Addr: addr}); err != nil {
				return err
			}
		}
	}
	for addr, source := range d.actual.routes {
		if source != d.sources[netutil.GetIPFamily(addr)] {
			dirty.add(netutil.Key{Addr: addr})
		}
	}
	return nil
}

// prepareLink creates the interface, and moves to it the routes that an earlier release put on lo.
func (d *DataPlane) prepareLink() (err error) {
	d.link, err = lvs.EnsureLink()
	if err != nil {
		return err
	}
	if !d.link.HasIPv6 && slices.Contains(d.desired.families, netutil.IPv6) {
		slog.Warn("IPv6 Service addresses are not served while IPv6 is disabled on the interface", "sysctl", lvs.DisableIPv6Sysctl)
	}
	return routeProtocol.MoveToLink(d.link)
}

func (d *DataPlane) checkLink() error {
	link, err := lvs.FindLink()
	switch {
	case err != nil:
		return err
	case link == nil:
		return fmt.Errorf("the interface %s is missing", lvs.LinkName)
	case lvs.DescribeLink(link) != d.link:
		return fmt.Errorf("the interface %s was replaced, or its disable_ipv6 has changed", lvs.LinkName)
	}
	return nil
}

// checkRoutes reads a random sample, and the reserved routes. A full sync writes those first, so any flush since then removes them.
func (d *DataPlane) checkRoutes() error {
	addrs := takeSample(d.actual.routes)
	for _, family := range d.desired.families {
		addrs = append(addrs, getReservedAddrs(family).all()...)
	}
	for _, addr := range addrs {
		if hasKey(d.actual.routes, addr) && !lvs.IsLocal(addr) {
			return fmt.Errorf("the local route to %s is missing", addr)
		}
	}
	return nil
}
