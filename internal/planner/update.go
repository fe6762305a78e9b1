package planner

import (
	"iter"
	"maps"
	"net/netip"
	"slices"

	"sluice/internal/model"
)

// HandleUpdate stores an update. The plan follows at the next ComputeDelta.
func (p *Planner) HandleUpdate(u model.Update) {
	applyBatch(u.Services, maps.Keys(p.entries), func(s *model.Service) model.Name { return s.Name }, p.setService)
	applyBatch(u.Slices, maps.Keys(p.slices), func(s *model.EndpointSlice) model.Name { return s.Name }, p.setSlice)
	applyBatch(u.ServiceCIDRs, maps.Keys(p.cidrs), func(c *model.ServiceCIDR) model.Name { return c.Name }, p.setCIDR)
	applyBatch(u.NodeAddrs, maps.Keys(p.nodes), func(n *model.NodeAddrs) model.Name { return n.Name }, p.setNodeAddrs)
	p.received.services = p.received.services || u.Services.IsSnapshot
	p.received.slices = p.received.slices || u.Slices.IsSnapshot
	if u.Node != nil {
		p.received.node = true
		p.setNode(*u.Node)
	}
	if u.Host != nil {
		p.setHost(u.Host)
	}
	if u.Dead != nil {
		p.setDead(u.Dead, u.DeadOwners)
	}
	p.updateInfrastructure(&u)
	if u.Node != nil || u.Host != nil {
		addrs, ranges := p.selectNodePortAddrs()
		p.nodePortAddrs.SetMembers(addrs)
		p.nodePortRanges.SetMembers(ranges)
		p.index.NodePortAddrs, p.index.NodePortRanges = toSet(addrs), ranges
	}
	if u.Host != nil || !u.ServiceCIDRs.IsEmpty() {
		p.serviceRanges.SetMembers(p.selectServiceRanges())
	}
	// Without the Nodes, a restart would remove the frontends that depend on them until they are listed.
	p.synced = p.synced || p.received.services && p.received.slices && p.received.node && p.received.host && (p.context.nodesKnown || !p.NeedsNodeAddrs())
}

// applyBatch calls set for each name in the batch, with nil for an object that is gone.
func applyBatch[T any](b model.Batch[T], known iter.Seq[model.Name], nameOf func(*T) model.Name, set func(model.Name, *T)) {
	for _, name := range b.Deleted {
		set(name, nil)
	}
	if b.IsSnapshot {
		present := make(map[model.Name]struct{}, len(b.Set))
		for _, object := range b.Set {
			present[nameOf(object)] = struct{}{}
		}
		for name := range known {
			if _, ok := present[name]; !ok {
				set(name, nil)
			}
		}
	}
	for _, object := range b.Set {
		set(nameOf(object), object)
	}
}

// markDirty returns a Service's entry, which the next ComputeDelta will recompute.
func (p *Planner) markDirty(name model.Name) *serviceEntry {
	e := p.entries[name]
	if e == nil {
		e = &serviceEntry{name: name, serviceState: serviceState{optionalState: noOptionalState}}
		p.entries[name] = e
	}
	if !e.dirty {
		e.dirty = true
		p.dirtyEntries = append(p.dirtyEntries, e)
	}
	return e
}

func (p *Planner) setService(name model.Name, service *model.Service) {
	e, s := p.markDirty(name), &p.context
	p.nodeDependentCount += boolToInt(s.needsNodeAddrs(service)) - boolToInt(s.needsNodeAddrs(e.service))
	s.healthCheckPorts.ReplaceRefs(listHealthCheckPorts(e.service), listHealthCheckPorts(service))
	p.splits.replace(name, s.getSplit(e.service), s.getSplit(service))
	e.service = service
	if s.isProtectionDependent(service) {
		p.protectionDependents[name] = service
	} else {
		delete(p.protectionDependents, name)
	}
}

func listHealthCheckPorts(s *model.Service) []uint16 {
	if s == nil {
		return nil
	}
	return HealthCheck{Port: s.HealthCheckPort}.listPorts()
}

func (p *Planner) setNodeAddrs(name model.Name, node *model.NodeAddrs) {
	set := &p.context.otherNodeAddrs
	if name.Name == p.context.NodeName {
		set = &p.context.ownNodeAddrs
	}
	var addrs []netip.Addr
	if node != nil {
		addrs = node.Addrs
	}
	set.ReplaceRefs(p.nodes[name], addrs)
	p.nodes[name] = addrs
	if node == nil {
		delete(p.nodes, name)
	}
}

func (p *Planner) setSlice(name model.Name, slice *model.EndpointSlice) {
	old := p.slices[name]
	if old != nil {
		e := p.markDirty(model.Name{Namespace: name.Namespace, Name: old.Service})
		e.slices = slices.DeleteFunc(e.slices, func(s *model.EndpointSlice) bool { return s == old })
		delete(p.slices, name)
	}
	if slice == nil {
		return
	}
	p.slices[name] = slice
	e := p.markDirty(model.Name{Namespace: name.Namespace, Name: slice.Service})
	i, _ := slices.BinarySearchFunc(e.slices, name, func(s *model.EndpointSlice, name model.Name) int { return s.Name.Compare(name) })
	e.slices = slices.Insert(e.slices, i, slice)
	if !slice.TriggerTime.IsZero() && (old == nil || !old.TriggerTime.Equal(slice.TriggerTime)) {
		p.pendingResult.Triggers = append(p.pendingResult.Triggers, Trigger{slice.Family, slice.TriggerTime})
	}
}

func (p *Planner) setCIDR(name model.Name, cidr *model.ServiceCIDR) {
	p.cidrs[name] = cidr
	if cidr == nil {
		delete(p.cidrs, name)
	}
}

func (p *Planner) setNode(node model.Node) {
	s := &p.context
	nodeIPs, pods := s.getNodeIPs(node), s.getLocalTrafficDetector(node)
	if node.Zone == s.zone && pods == s.localTraffic && slices.Equal(nodeIPs, s.nodeIPs) {
		return
	}
	p.pendingResult.FullSync = p.pendingResult.FullSync || pods != s.localTraffic
	s.zone, s.nodeIPs, s.localTraffic = node.Zone, nodeIPs, pods
	for name := range p.entries {
		p.markDirty(name)
	}
}
