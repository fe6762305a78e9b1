package planner

import (
	"maps"
	"net/netip"
	"slices"

	"sluice/internal/model"
	"sluice/internal/netutil"
)

// These methods answer operators' questions. No update may have come since the last ComputeDelta.

// Fallback is what becomes of a connection that matches no frontend.
type Fallback uint8

// The fallbacks.
const (
	Untouched   Fallback = iota // it is routed like any other
	UnknownPort                 // rejected: its address is a cluster IP
	Unassigned                  // dropped: its address is in a Service range
)

// LookupFrontend returns the frontend that handles a connection, or else its fallback.
func (p *Planner) LookupFrontend(to netutil.Key) (*model.Frontend, Fallback) {
	if f := p.index.Lookup(to); f != nil {
		return f, Untouched
	}
	switch {
	case p.clusterIPs.Contains(to.Addr):
		return nil, UnknownPort
	case netutil.ContainsAddr(p.serviceRanges.ListMembers(), to.Addr) && !p.isLocal(to.Addr):
		return nil, Unassigned
	}
	return nil, Untouched
}

// ClassifySource returns the class of a client whose packets arrive on interfaceName, which is empty for the node's own.
func (p *Planner) ClassifySource(client netip.Addr, interfaceName string) model.TrafficSource {
	return p.context.localTraffic.ClassifySource(client, interfaceName, p.isLocal(client))
}

// LocalTrafficDetector returns the detector in force.
func (p *Planner) LocalTrafficDetector() model.LocalTrafficDetector { return p.context.localTraffic }

// NodePortAddrs returns the addresses on which NodePorts answer, sorted.
func (p *Planner) NodePortAddrs() []netip.Addr {
	return slices.SortedFunc(maps.Keys(p.index.NodePortAddrs), netip.Addr.Compare)
}

// NodePortRanges returns the local ranges on which NodePorts answer, sorted.
func (p *Planner) NodePortRanges() []netip.Prefix {
	return slices.Clone(p.index.NodePortRanges)
}

// ListServiceNames returns, in no order, the names of all Services, including those that exist only as the owner of a slice.
func (p *Planner) ListServiceNames() []model.Name {
	return slices.AppendSeq(make([]model.Name, 0, p.CountServices()), maps.Keys(p.entries))
}

// CountServices returns the length of ListServiceNames.
func (p *Planner) CountServices() int { return len(p.entries) }

// GetFrontend returns the plan's frontend at a key, or nil.
func (p *Planner) GetFrontend(key netutil.Key) *model.Frontend { return p.claims.getHolder(key) }
