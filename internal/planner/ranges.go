package planner

import (
	"net/netip"
	"slices"

	"sluice/internal/model"
	"sluice/internal/netutil"
)

// maxRangeFrontends bounds the range frontends of one Service in one family. The kernel's interval maps take quadratic time to fill.
const maxRangeFrontends = 1000

// networkPorts are the ports of routing protocols, tunnels and DHCP, without which a node leaves the cluster network.
var networkPorts = map[netutil.Protocol][]uint16{
	netutil.TCP: {179, 4240, 5473, 6443},                                // BGP, Cilium's health, Typha, the API server
	netutil.UDP: {68, 546, 4789, 6081, 8285, 8472, 51820, 51821, 51871}, // DHCP, VXLAN, Geneve, flannel, WireGuard
}

// addRange adds the frontends of a Service port's range.
func (b *serviceBuilder) addRange(in *familyInput, port model.ServicePort, ports netutil.PortRange) {
	if limit := b.Capabilities.MaxRangeLength; limit != 0 && ports.Last-ports.First >= limit {
		in.limiter.report("ports of the range "+ports.String(), int64(ports.Last-ports.First)+1, int(limit), "this node needs a socket for each, and serves only the first ones")
		ports.Last = ports.First + limit - 1
	}
	rules := b.buildRules(in, port, b.buildPool(in, port, true))
	add := func(addr netip.Addr, kind model.Kind, rule *model.ForwardingRule) {
		parts := []netutil.PortRange{ports}
		if kind != model.ClusterIP {
			parts = ports.Subtract(b.listProtectedPorts(addr, port.Protocol))
		}
		for _, part := range parts {
			in.rangeCount++
			if in.rangeCount <= maxRangeFrontends {
				b.addFrontend(netutil.NewRangeKey(addr, part, port.Protocol), kind, rule)
			}
		}
	}
	add(in.clusterIP, model.ClusterIP, rules.internal)
	for _, addr := range in.loadBalancerIPs {
		add(addr, model.LoadBalancerIP, rules.loadBalancer)
	}
	for _, addr := range in.externalIPs {
		add(addr, model.ExternalIP, rules.external)
	}
}

// listProtectedPorts returns, sorted, the ports of addr that no range may take. Load-balancer
// IPs count too, since some controllers publish the nodes' own addresses.
func (s *nodeContext) listProtectedPorts(addr netip.Addr, protocol netutil.Protocol) (protected []netutil.PortRange) {
	var ports []uint16
	if s.mayBeNodeAddr(addr) {
		ports = slices.Clone(networkPorts[protocol])
	}
	if s.mayBeNodeAddr(addr) && protocol == netutil.TCP {
		ports = slices.Concat(ports, s.ProxyPorts, s.healthCheckPorts.ListMembers())
		for port := range systemPorts {
			ports = append(ports, port)
		}
	}
	for _, server := range s.apiServers {
		if server.Addr() == addr && protocol == netutil.TCP {
			ports = append(ports, server.Port())
		}
	}
	slices.Sort(ports)
	for _, port := range ports {
		protected = append(protected, netutil.PortRange{First: port, Last: port})
	}
	return protected
}
