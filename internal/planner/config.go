package planner

import (
	"net/netip"
	"slices"

	"sluice/internal/model"
	"sluice/internal/netutil"
)

// Config is the operator's part of the plan's input. It is fixed for the life of the process.
type Config struct {
	NodeName string
	NodeIP   netip.Addr         // if valid, it overrides the Node's address of its family
	Families []netutil.IPFamily // those that the host supports

	// LocalTraffic tells pod clients from others. With PodsFromNode its CIDRs are the Node's.
	LocalTraffic model.LocalTrafficDetector
	PodsFromNode bool

	MasqueradeAll bool
	NodePorts     model.NodePortAddresses

	// ExternalIPs, unless nil, lists the ranges in which Services may have external IPs.
	// An entry within a protected range is also an exception from that protection.
	ExternalIPs []netip.Prefix
	// IgnoreExternalIPs is the feature gate AllowServiceExternalIPs=false. It overrides ExternalIPs.
	IgnoreExternalIPs bool
	// ClusterCIDRs are the pods' ranges, whether or not LocalTraffic uses them. External IPs must not be in them.
	ClusterCIDRs []netip.Prefix
	// ProxyPorts are the health and metrics ports. External IPs must not take them on a node's address.
	ProxyPorts []uint16

	// AllowedAnnotations, unless nil, lists the annotations that have an effect.
	AllowedAnnotations []string

	Capabilities model.Capabilities
	Failover     bool // for the Services that do not choose
}

func (c *Config) servesFamily(addr netip.Addr) bool {
	return slices.Contains(c.Families, netutil.GetIPFamily(addr))
}

func (c *Config) getNodeIPs(node model.Node) []netip.Addr {
	if !c.NodeIP.IsValid() || c.NodeIP.IsUnspecified() {
		return node.IPs
	}
	ips := []netip.Addr{c.NodeIP}
	for _, ip := range node.IPs {
		if netutil.GetIPFamily(ip) != netutil.GetIPFamily(c.NodeIP) {
			ips = append(ips, ip)
		}
	}
	return ips
}

func (c *Config) getLocalTrafficDetector(node model.Node) model.LocalTrafficDetector {
	if !c.PodsFromNode {
		return c.LocalTraffic
	}
	var pods model.LocalTrafficDetector
	for _, cidr := range slices.Backward(node.PodCIDRs) {
		pods.CIDRs[netutil.GetIPFamily(cidr.Addr())] = cidr.Masked()
	}
	return pods
}
