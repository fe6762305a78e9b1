package planner

import (
	"math"
	"net/netip"
	"slices"

	"sluice/internal/model"
	"sluice/internal/netutil"
)

// nodeContext is all that a Service's state depends on, apart from the Service and its slices.
type nodeContext struct {
	*Config
	infrastructure
	zone            string
	nodeIPs         []netip.Addr
	localTraffic    model.LocalTrafficDetector
	dead            deadIndex
	selectionBuffer selection
}

// serviceState is what one Service asks of the node. Other Services may contest its frontends.
type serviceState struct {
	frontends  []*model.Frontend
	clusterIPs []netip.Addr
	*optionalState
}

// optionalState is the part of a serviceState that few Services have. All others share noOptionalState.
type optionalState struct {
	health           HealthCheck // without its Service
	noLocalEndpoints NoLocalEndpointsCount
	failover         bool
	hasDeadBackend   bool
	warnings         []Warning
}

var noOptionalState = &optionalState{}

func (o *optionalState) compact() *optionalState {
	if o.health == (HealthCheck{}) && o.noLocalEndpoints == (NoLocalEndpointsCount{}) && !o.failover && len(o.warnings) == 0 {
		return noOptionalState
	}
	return o
}

// HealthCheck is what a Service's health check node port tells a load balancer.
type HealthCheck struct {
	Service        model.Name
	Port           uint16                   // 0 if the Service has none
	LocalEndpoints [netutil.NumFamilies]int // the ready ones
}

// NoLocalEndpointsCount counts the Service ports whose Local policy finds endpoints only on other nodes.
type NoLocalEndpointsCount [netutil.NumFamilies]struct{ Internal, External int }

func (s *NoLocalEndpointsCount) add(other NoLocalEndpointsCount, sign int) {
	for f := range s {
		s[f].Internal += sign * other[f].Internal
		s[f].External += sign * other[f].External
	}
}

// familyInput is what a Service is served with in one family, after refusals and limits.
type familyInput struct {
	family                       netutil.IPFamily
	clusterIP                    netip.Addr
	ports                        []model.ServicePort
	loadBalancerIPs, externalIPs []netip.Addr
	restricted                   bool
	sources                      []netip.Prefix

	index        portIndex
	limiter      limiter
	maxBackends  int                 // of each port; 0 for all
	ejectedAddrs map[netip.Addr]bool // the pods that are ejected on any TCP port
	rangeCount   int                 // of the range frontends so far, also those past the limit
}

// serviceBuilder computes one version of a Service's state.
type serviceBuilder struct {
	*nodeContext
	serviceInput
	split      []model.SplitMember
	portRanges map[string]netutil.PortRange
	algorithm  model.Algorithm
	hashKey    model.HashKey
	previous   ruleIndex
	warnings   warningList
	state      serviceState
}

// buildState computes a Service's state. The previous frontends supply the order of backends and the unchanged rules.
func (s *nodeContext) buildState(input serviceInput, previous []*model.Frontend) serviceState {
	service := input.service
	if service == nil {
		return serviceState{optionalState: noOptionalState}
	}
	b := serviceBuilder{
		nodeContext: s, serviceInput: input, previous: ruleIndex{}, warnings: warningList{service: service.Name},
		split: s.getSplit(service), portRanges: s.getAnnotation(service, model.PortRangesAnnotation).PortRanges,
	}
	b.previous.addAll(previous)
	b.state.optionalState = &optionalState{failover: s.hasFailover(service)}
	b.algorithm, b.hashKey = b.selectAlgorithm()
	b.reportIgnoredFields()
	for _, clusterIP := range service.ClusterIPs {
		if s.servesFamily(clusterIP) && !clusterIP.IsUnspecified() {
			b.addFamily(clusterIP)
		}
	}
	b.state.warnings = b.warnings.items
	return b.state
}

func (b *serviceBuilder) reportIgnoredFields() {
	reportSpecialAddrs(b.service, &b.warnings)
	b.reportUnsupportedPorts()
	b.reportIgnoredAnnotations(b.service.Annotations, "")
	for _, slice := range b.ownSlices {
		if slice.Annotations != nil {
			b.reportIgnoredAnnotations(slice.Annotations, " of EndpointSlice "+slice.Name.Name)
		}
	}
	for _, member := range b.missingMembers {
		b.warnings.add("SplitMemberNotFound", "%s names the Service %s, which does not exist or is headless; the other members get its share", model.SplitAnnotation, member)
	}
}

func (b *serviceBuilder) addFamily(clusterIP netip.Addr) {
	if !clusterIP.IsLoopback() { // its other ports are the machine's own
		b.state.clusterIPs = append(b.state.clusterIPs, clusterIP)
	}
	in := familyInput{family: netutil.GetIPFamily(clusterIP), clusterIP: clusterIP, ports: b.service.Ports}
	b.selectAddrs(b.service, &in, &b.warnings)
	b.applyLimits(&in)
	in.ejectedAddrs = b.findEjectedAddrs(&in)
	for _, port := range in.ports {
		ports, hasRange := b.portRanges[port.Name]
		if hasRange && !clusterIP.IsLoopback() {
			b.addRange(&in, port, ports)
		}
		b.addPort(&in, port, hasRange && ports.Contains(port.Port))
	}
	if in.rangeCount > maxRangeFrontends {
		in.limiter.report("port ranges (ranges times addresses)", int64(in.rangeCount), maxRangeFrontends, "only the first ones are served")
	}
	if b.service.HealthCheckPort != 0 {
		b.state.health.Port = b.service.HealthCheckPort
		b.state.health.LocalEndpoints[in.family] = b.countReadyLocal(&in)
	}
}

// applyLimits also sets the source ranges and the index of endpoints.
func (b *serviceBuilder) applyLimits(in *familyInput) {
	service := b.service
	in.limiter = newLimiter(b.Capabilities, service, in.family, b.portRanges, &b.warnings)
	in.limiter.limitFrontends(in)
	if sources, restricted := b.listSources(service, in); restricted {
		in.restricted, in.sources = true, netutil.MakeDisjoint(in.limiter.limitSources(in, sources))
	}
	in.index = b.newPortIndex(b.slices, in.family, b.split)
	in.maxBackends = in.limiter.limitBackends(service, in)
	if in.maxBackends > 0 {
		seed := b.NodeName
		if b.algorithm == model.ConsistentHash { // all nodes must have the same subset
			seed = ""
		}
		in.index = b.newPortIndex(rankEndpoints(b.slices, service.InternalLocal || service.ExternalLocal, seed), in.family, b.split)
	}
}

// portRules are the rules of a Service port, or of its range. The last two are nil if no frontend needs them.
type portRules struct{ internal, external, loadBalancer *model.ForwardingRule }

func (b *serviceBuilder) buildRules(in *familyInput, port model.ServicePort, p backendPool) (rules portRules) {
	service := b.service
	rule := model.ForwardingRule{
		RuleID: p.id, Actions: b.buildActions(service, model.ClusterIP, p), AffinityTimeout: service.AffinityTimeout, Algorithm: p.algorithm,
		Serving: p.serving, Failover: b.state.failover && isObserved(port, p.id.HasRanges), Ejected: p.ejected,
	}
	if p.algorithm == model.ConsistentHash {
		rule.HashKey = b.hashKey
	}
	rules.internal = b.previous.intern(&rule)
	rule.Class, rule.Actions = model.ExternalRule, b.buildActions(service, model.NodePort, p)
	if !p.id.HasRanges {
		noLocalEndpoints := &b.state.noLocalEndpoints[in.family]
		noLocalEndpoints.Internal += boolToInt(rules.internal.Actions[model.FromOutside].Verdict == model.Drop)
		noLocalEndpoints.External += boolToInt(rule.Actions[model.FromOutside].Verdict == model.Drop)
	}
	if port.NodePort == 0 && len(in.loadBalancerIPs) == 0 && len(in.externalIPs) == 0 {
		return rules
	}
	rules.external = b.previous.intern(&rule)
	rules.loadBalancer = rules.external
	if in.restricted {
		rule.Class, rule.HasSourceRanges, rule.SourceRanges = model.RestrictedRule, true, in.sources
		rules.loadBalancer = b.previous.intern(&rule)
	}
	return rules
}

// addPort adds the frontends of a Service port. If it is within its own range, that leaves only the NodePort.
func (b *serviceBuilder) addPort(in *familyInput, port model.ServicePort, isInRange bool) {
	rules := b.buildRules(in, port, b.buildPool(in, port, false))
	add := func(addr netip.Addr, kind model.Kind, rule *model.ForwardingRule) {
		b.addFrontend(netutil.Key{Addr: addr, Port: port.Port, Protocol: port.Protocol}, kind, rule)
	}
	if !isInRange {
		add(in.clusterIP, model.ClusterIP, rules.internal)
	}
	if port.NodePort != 0 {
		b.addFrontend(netutil.Key{Addr: in.family.Unspecified(), Port: port.NodePort, Protocol: port.Protocol}, model.NodePort, rules.external)
	}
	if isInRange {
		return
	}
	for _, addr := range in.loadBalancerIPs {
		add(addr, model.LoadBalancerIP, rules.loadBalancer)
	}
	for _, addr := range in.externalIPs {
		if b.allowsExternalPort(addr, port, &b.warnings) {
			add(addr, model.ExternalIP, rules.external)
		}
	}
}

func (b *serviceBuilder) addFrontend(key netutil.Key, kind model.Kind, rule *model.ForwardingRule) {
	created := uint32(min(max(b.service.Created.Unix(), 0), math.MaxUint32))
	b.state.frontends = append(b.state.frontends, &model.Frontend{Key: key, Kind: kind, Created: created, ForwardingRule: rule})
}

func (s *nodeContext) buildActions(service *model.Service, kind model.Kind, p backendPool) (actions [model.NumTrafficSources]model.ForwardingAction) {
	for client := range model.TrafficSource(model.NumTrafficSources) {
		backends := p.cluster
		if service.HasLocalPolicy(kind, client) {
			backends = p.local
		}
		actions[client] = p.buildAction(backends, s.needsMasquerade(service, kind, client, p.id.IPFamily))
	}
	return actions
}

// needsMasquerade is true where replies might not come back through this node.
func (s *nodeContext) needsMasquerade(service *model.Service, kind model.Kind, client model.TrafficSource, family netutil.IPFamily) bool {
	if kind == model.ClusterIP {
		return s.MasqueradeAll || client != model.FromPod && s.localTraffic.Covers(family)
	}
	return !service.ExternalLocal || client == model.FromNode
}

// listSources returns the clients that may use a Service's load-balancer IPs of one family, its own ranges first.
func (s *nodeContext) listSources(service *model.Service, in *familyInput) (sources []netip.Prefix, restricted bool) {
	if !service.HasSourceRanges || len(in.loadBalancerIPs) == 0 {
		return nil, false
	}
	for _, prefix := range service.SourceRanges {
		if netutil.GetIPFamily(prefix.Addr()) != netutil.GetIPFamily(in.clusterIP) {
			continue
		}
		if prefix.Bits() == 0 {
			return nil, false
		}
		sources = append(sources, prefix.Masked())
	}
	// Where a load-balancer IP is bound to the node, the node's own connections come from it.
	if slices.ContainsFunc(s.nodeIPs, func(ip netip.Addr) bool { return netutil.ContainsAddr(sources, ip) }) {
		for _, addr := range in.loadBalancerIPs {
			sources = append(sources, netutil.HostPrefix(addr))
		}
	}
	return sources, true
}
