package planner

import (
	"cmp"
	"fmt"
	"net/netip"
	"slices"

	"sluice/internal/model"
	"sluice/internal/netutil"
)

// Any author of a Service can set externalIPs (CVE-2020-8554). This file keeps those off the cluster's infrastructure.

// metadataRanges are the cloud metadata services that are not link-local. Link-local addresses are never served.
var metadataRanges = []netip.Prefix{
	netip.MustParsePrefix("fd00:ec2::/32"),          // AWS: instance metadata, pod identity, DNS and NTP
	netip.MustParsePrefix("fd20:ce::254/128"),       // Google Cloud
	netip.MustParsePrefix("168.63.129.16/32"),       // Azure: WireServer and DNS
	netip.MustParsePrefix("100.100.100.200/32"),     // Alibaba Cloud
	netip.MustParsePrefix("fd00:100::100:200/128"),  // Alibaba Cloud
	netip.MustParsePrefix("192.0.0.192/32"),         // Oracle Cloud
	netip.MustParsePrefix("fd00:c1::a9fe:a9fe/128"), // Oracle Cloud
	netip.MustParsePrefix("fd00:a9fe:a9fe::1/128"),  // Akamai
	netip.MustParsePrefix("fd00:42::42/128"),        // Scaleway
	netip.MustParsePrefix("100.96.0.96/32"),         // Volcengine
}

// systemPorts names the TCP ports of a node's daemons.
var systemPorts = map[uint16]string{
	22: "SSH", 2379: "etcd", 2380: "etcd", 2381: "etcd",
	10248: "kubelet", 10250: "kubelet", 10255: "kubelet",
	10249: "metrics", 10256: "health", 10257: "kube-controller-manager", 10259: "kube-scheduler",
}

// The API server's default range for NodePorts, from which it also assigns health check node ports.
const firstNodePort, lastNodePort = 30000, 32767

var apiServerService = model.Name{Namespace: "default", Name: "kubernetes"}

// infrastructure is what external IPs must not capture.
type infrastructure struct {
	serviceCIDRs, podCIDRs []netip.Prefix
	apiServers             []netip.AddrPort
	hostAddrs              map[netip.Addr]struct{}
	// The addresses that the Node objects list. nodesKnown is false until the source has sent them all.
	ownNodeAddrs, otherNodeAddrs model.RefCountedSet[netip.Addr]
	nodesKnown                   bool
	healthCheckPorts             model.RefCountedSet[uint16]
}

func (s *nodeContext) isOwnAddr(addr netip.Addr) bool {
	_, onHost := s.hostAddrs[addr]
	return onHost || s.isOwnNodeIP(addr)
}

func (s *nodeContext) isOwnNodeIP(addr netip.Addr) bool {
	return s.ownNodeAddrs.Contains(addr) || slices.Contains(s.nodeIPs, addr)
}

// isProtectionDependent reports whether changes to the infrastructure can change a Service's frontends.
func (p *Config) isProtectionDependent(service *model.Service) bool {
	return service != nil && (len(service.ExternalIPs) > 0 && !p.IgnoreExternalIPs ||
		(p.Capabilities.MakesAddressesLocal || p.hasPortRanges(service)) && len(service.LoadBalancerIPs) > 0)
}

// needsNodeAddrs reports whether the addresses of other nodes can change a Service's frontends.
func (p *Config) needsNodeAddrs(service *model.Service) bool {
	return p.isProtectionDependent(service) && (p.Capabilities.MakesAddressesLocal || p.hasPortRanges(service) || slices.ContainsFunc(service.Ports, p.mayBeSystemPort))
}

func (p *Config) mayBeSystemPort(port model.ServicePort) bool {
	return port.Protocol == netutil.TCP &&
		(systemPorts[port.Port] != "" || slices.Contains(p.ProxyPorts, port.Port) || port.Port >= firstNodePort && port.Port <= lastNodePort)
}

// getSystemPortName returns what a node uses a port for, or "" for an ordinary port.
func (s *nodeContext) getSystemPortName(port model.ServicePort) string {
	switch {
	case !s.mayBeSystemPort(port):
		return ""
	case slices.Contains(s.ProxyPorts, port.Port) || s.healthCheckPorts.Contains(port.Port):
		return "health or metrics"
	}
	return systemPorts[port.Port]
}

// isException reports whether Policy.ExternalIPs has addr in an entry that lies within the protected
// range. So a broad entry, such as 0.0.0.0/0 or the nodes' subnet, lifts no protection.
func (p *Config) isException(addr netip.Addr, protected netip.Prefix) bool {
	return slices.ContainsFunc(p.ExternalIPs, func(entry netip.Prefix) bool { return entry.Contains(addr) && entry.Bits() >= protected.Bits() })
}

func (p *Config) isProtectedBy(ranges []netip.Prefix, addr netip.Addr) bool {
	return slices.ContainsFunc(ranges, func(protected netip.Prefix) bool { return protected.Contains(addr) && !p.isException(addr, protected) })
}

const exceptionHint = "; --allowed-external-ips can name an exception"

// checkExternalIP returns why no port of addr may be served, or "".
func (s *nodeContext) checkExternalIP(addr netip.Addr) (refusal string) {
	switch {
	case s.IgnoreExternalIPs:
		return "the feature gate AllowServiceExternalIPs is false"
	case s.ExternalIPs != nil && !netutil.ContainsAddr(s.ExternalIPs, addr):
		return "it is outside --allowed-external-ips"
	case s.isProtectedBy(metadataRanges, addr):
		return "it is a cloud metadata address" + exceptionHint
	case s.isOwnNodeIP(addr): // some clusters' pod or Service range includes the nodes
		return ""
	case s.isProtectedBy(s.serviceCIDRs, addr):
		return "it is in a ServiceCIDR" + exceptionHint
	case s.isProtectedBy(s.ClusterCIDRs, addr) || s.isProtectedBy(s.podCIDRs, addr):
		return "it is in a pod CIDR" + exceptionHint
	}
	return ""
}

// checkExternalPort returns why one port of an external IP may not be served, or "".
func (s *nodeContext) checkExternalPort(addr netip.Addr, port model.ServicePort) (refusal string) {
	if port.Protocol != netutil.TCP {
		return ""
	}
	if slices.Contains(s.apiServers, netip.AddrPortFrom(addr, port.Port)) {
		refusal = "it is an endpoint of the API server" + exceptionHint
	} else if name := s.getSystemPortName(port); name != "" && s.mayBeNodeAddr(addr) {
		refusal = fmt.Sprintf("it is a node's %s port%s", name, exceptionHint)
	}
	if refusal == "" || s.isException(addr, netutil.HostPrefix(addr)) {
		return ""
	}
	return refusal
}

func (s *nodeContext) mayBeNodeAddr(addr netip.Addr) bool {
	return !s.nodesKnown || s.isOwnAddr(addr) || s.otherNodeAddrs.Contains(addr)
}

// checkLocalAddr returns why addr must not become local to this node, or "". The node that has the address still serves it.
func (s *nodeContext) checkLocalAddr(addr netip.Addr) (refusal string) {
	switch {
	case !s.Capabilities.MakesAddressesLocal || s.isOwnAddr(addr):
		return ""
	case s.mayBeNodeAddr(addr):
		return "it is another node's address, and this mode would cut this node off from that one"
	case slices.ContainsFunc(s.apiServers, func(server netip.AddrPort) bool { return server.Addr() == addr }):
		return "it is the API server's address, and this mode would cut this node off from it"
	}
	return ""
}

// selectAddrs sets the load-balancer and external IPs that are served, in the Service's order and each once.
func (s *nodeContext) selectAddrs(service *model.Service, in *familyInput, warnings *warningList) {
	seen := map[netip.Addr]struct{}{in.clusterIP: {}} // the API server admits duplicates
	isServed := func(addr netip.Addr, kind model.Kind) bool {
		if _, duplicate := seen[addr]; duplicate || netutil.GetIPFamily(addr) != netutil.GetIPFamily(in.clusterIP) || !addr.IsGlobalUnicast() {
			return false
		}
		seen[addr] = struct{}{}
		if kind == model.ExternalIP {
			if refusal := s.checkExternalIP(addr); refusal != "" {
				warnings.add("ExternalIPRefused", "external IP %s is not served: %s", addr, refusal)
				return false
			}
		}
		refusal := s.checkLocalAddr(addr)
		if refusal != "" && s.nodesKnown {
			warnings.add("AddressRefused", "%s %s is not served on node %s: %s", kind, addr, s.NodeName, refusal)
		}
		return refusal == ""
	}
	for _, addr := range service.LoadBalancerIPs {
		if isServed(addr, model.LoadBalancerIP) {
			in.loadBalancerIPs = append(in.loadBalancerIPs, addr)
		}
	}
	for _, addr := range service.ExternalIPs {
		if isServed(addr, model.ExternalIP) {
			in.externalIPs = append(in.externalIPs, addr)
		}
	}
}

// allowsExternalPort adds a warning for a refusal, unless that only lasts until the Nodes are listed.
func (s *nodeContext) allowsExternalPort(addr netip.Addr, port model.ServicePort, warnings *warningList) bool {
	refusal := s.checkExternalPort(addr, port)
	if refusal != "" && (s.nodesKnown || !s.mayBeSystemPort(port)) {
		warnings.add("ExternalIPRefused", "external IP %s is not served on TCP port %d: %s", addr, port.Port, refusal)
	}
	return refusal == ""
}

func reportSpecialAddrs(service *model.Service, warnings *warningList) {
	for _, addr := range slices.Concat(service.LoadBalancerIPs, service.ExternalIPs) {
		if !addr.IsGlobalUnicast() {
			warnings.add("AddressRefused", "%s is not served: no Service may take a loopback, link-local, multicast or unspecified address", addr)
		}
	}
}

// updateInfrastructure follows an update that the planner has stored, and marks the Services that it affects.
func (p *Planner) updateInfrastructure(u *model.Update) {
	s := &p.context
	affectsAll := false
	if u.NodeAddrs.IsSnapshot && !s.nodesKnown {
		s.nodesKnown, affectsAll = true, true
	}
	if !u.ServiceCIDRs.IsEmpty() {
		affectsAll = replaceSlice(&s.serviceCIDRs, p.listServiceCIDRs()) || affectsAll
	}
	if u.Node != nil {
		affectsAll = replaceSlice(&s.podCIDRs, u.Node.PodCIDRs) || affectsAll
	}
	if e := p.entries[apiServerService]; e != nil && e.dirty || u.APIServer.IsValid() && u.APIServer != p.apiServer {
		p.apiServer = cmp.Or(u.APIServer, p.apiServer)
		affectsAll = replaceSlice(&s.apiServers, p.listAPIServers()) || affectsAll
	}
	changedAddrs := slices.Concat(s.ownNodeAddrs.FlushDelta().ListMembers(), s.otherNodeAddrs.FlushDelta().ListMembers(), p.changedHostAddrs)
	changedPorts := s.healthCheckPorts.FlushDelta().ListMembers()
	p.changedHostAddrs = nil
	if !affectsAll && len(changedAddrs) == 0 && len(changedPorts) == 0 {
		return
	}
	addrSet, portSet := toSet(changedAddrs), toSet(changedPorts)
	hasChangedAddr := func(addr netip.Addr) bool { _, changed := addrSet[addr]; return changed }
	hasChangedPort := func(port model.ServicePort) bool { _, changed := portSet[port.Port]; return changed }
	for name, service := range p.protectionDependents {
		if affectsAll || slices.ContainsFunc(service.ExternalIPs, hasChangedAddr) ||
			slices.ContainsFunc(service.LoadBalancerIPs, hasChangedAddr) || slices.ContainsFunc(service.Ports, hasChangedPort) ||
			len(changedPorts) > 0 && s.hasPortRanges(service) {
			p.markDirty(name)
		}
	}
}

func (p *Planner) listAPIServers() (servers []netip.AddrPort) {
	if p.apiServer.IsValid() {
		servers = append(servers, p.apiServer)
	}
	if e := p.entries[apiServerService]; e != nil {
		for _, slice := range e.slices {
			for _, port := range slice.Ports {
				for _, endpoint := range slice.Endpoints {
					servers = append(servers, netip.AddrPortFrom(endpoint.Addr, port.Port))
				}
			}
		}
	}
	return netutil.SortUnique(servers)
}

// replaceSlice stores value in target, and reports whether it differs.
func replaceSlice[T comparable](target *[]T, value []T) (changed bool) {
	changed, *target = !slices.Equal(*target, value), value
	return changed
}

func toSet[T comparable](members []T) map[T]struct{} {
	set := make(map[T]struct{}, len(members))
	model.Delta[T]{Added: members}.ApplyTo(set)
	return set
}
