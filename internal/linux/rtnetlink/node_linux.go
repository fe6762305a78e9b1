// Package rtnetlink answers questions about the node's interfaces, addresses and routes.
package rtnetlink

import (
	"bytes"
	"os"

	"github.com/vishvananda/netlink"
)

// The protocol numbers of the local routes with which Sluice makes Service addresses local.
const (
	ServiceRouteProtocol   = 85 // IPVS mode
	MigrationRouteProtocol = 83 // while kube-proxy's IPVS connections drain
)

// HasIPv6 reports whether the kernel has IPv6, and it is not disabled.
func HasIPv6() bool {
	disabled, err := os.ReadFile("/proc/sys/net/ipv6/conf/all/disable_ipv6")
	return err == nil && string(bytes.TrimSpace(disabled)) == "0"
}

// IPVSLinkName holds Service addresses, not the node's, where IPVS is or was in use.
const IPVSLinkName = "kube-ipvs0"

// IPVSLinkCache remembers the index of IPVSLinkName.
type IPVSLinkCache struct{ index int }

// HasIndex reports whether index is that of the link.
func (c *IPVSLinkCache) HasIndex(index int) bool {
	if index != c.index {
		if link, err := netlink.LinkByName(IPVSLinkName); err == nil {
			c.index = link.Attrs().Index
		}
	}
	return index == c.index && index != 0
}
