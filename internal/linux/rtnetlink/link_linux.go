package rtnetlink

import (
	"net/netip"

	"github.com/vishvananda/netlink"
)

// GetInterfaceTo returns the name of the interface of the route to addr, or "".
func GetInterfaceTo(addr netip.Addr) string {
	routes, err := netlink.RouteGet(addr.AsSlice())
	if err != nil || len(routes) == 0 {
		return ""
	}
	link, err := netlink.LinkByIndex(routes[0].LinkIndex)
	if err != nil {
		return ""
	}
	return link.Attrs().Name
}
