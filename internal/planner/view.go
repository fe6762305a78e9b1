package planner

import (
	"net/netip"
	"slices"
	"sync"

	"sluice/internal/model"
	"sluice/internal/netutil"
)

// ServiceView is a Service as the planner had it at one moment. It never changes.
type ServiceView struct {
	*model.Service
	Skipped  model.SkipReason
	Claims   []Claim // by family and port; each port's ClusterIP comes first. A range that lost some ports is followed by its other parts
	Warnings []Warning
	// Split is the traffic split in force, or nil. With one, the endpoints are those of its members.
	Split  []model.SplitMember
	slices []*model.EndpointSlice
	// getIndices builds the indices on first use, which is after the planner's lock is released.
	getIndices func() [netutil.NumFamilies]portIndex
}

// Claim is a frontend that a Service asks for.
type Claim struct {
	*model.Frontend
	Winner *model.Frontend // this one, or a stronger claim that has its key or a part of its range
}

// GetServiceView returns a Service's view, if there is such a Service.
func (p *Planner) GetServiceView(name model.Name) (ServiceView, bool) {
	e := p.entries[name]
	if e == nil || e.service == nil {
		return ServiceView{}, false
	}
	v := ServiceView{Service: e.service, Skipped: e.service.Skip, Warnings: e.warnings,
		Split: p.context.getSplit(e.service), slices: slices.Clone(p.getServiceInput(e).slices)}
	if v.Skipped == model.Served && !slices.ContainsFunc(v.ClusterIPs, p.context.servesFamily) {
		v.Skipped = model.OtherFamily
	}
	from, split, config := v.slices, v.Split, p.context.Config
	v.getIndices = sync.OnceValue(func() (indices [netutil.NumFamilies]portIndex) {
		for family := range netutil.IPFamily(netutil.NumFamilies) {
			indices[family] = config.newPortIndex(from, family, split)
		}
		return indices
	})
	v.Claims = make([]Claim, 0, len(e.frontends))
	for _, f := range e.frontends {
		v.Claims = p.claims.appendClaims(v.Claims, f)
	}
	return v, true
}

// CountEndpoints counts a Service's distinct endpoints, and the ready ones, in the family that has the most.
func (v ServiceView) CountEndpoints() (ready, all int) {
	for family := range netutil.IPFamily(netutil.NumFamilies) {
		var addrs, readyAddrs []netip.AddrPort
		for _, slice := range v.slices {
			for i := 0; slice.Family == family && i < len(slice.Endpoints); i++ {
				addr := netip.AddrPortFrom(slice.Endpoints[i].Addr, 0)
				addrs = append(addrs, addr)
				if slice.Endpoints[i].Ready {
					readyAddrs = append(readyAddrs, addr)
				}
			}
		}
		ready, all = max(ready, len(netutil.SortUnique(readyAddrs))), max(all, len(netutil.SortUnique(addrs)))
	}
	return ready, all
}

// Exclusion is why a client cannot get an endpoint.
type Exclusion uint8

// The exclusions.
const (
	Included           Exclusion = iota
	NotReady                     // nor serving while it terminates
	Terminating                  // it serves, but ready ones come first
	NotLocal                     // a Local traffic policy applies
	ExcludedByTopology           // its topology hints are for other nodes or zones
	Ejected                      // it does not answer
	OverLimit                    // the Service exceeds a limit, and it is not in this node's subset
	Drained                      // its weight, or that of its split member, is 0
)

// EndpointSelection is what an endpoint is to one class of a frontend's clients.
type EndpointSelection struct {
	Backend netip.AddrPort
	*model.Endpoint
	Exclusion Exclusion
	Share     float64 // of the new connections, from 0 to 1
	Member    string  // the split member that it comes from, or ""; the first of several
}

// ListEndpointSelections returns the selection of each endpoint of the Service port of f. f.Actions says
// which are included; this method only finds the reason for the others.
func (v ServiceView) ListEndpointSelections(f *model.Frontend, client model.TrafficSource) []EndpointSelection {
	backends := f.Actions[client].Backends
	shares, totalWeight := make(map[netip.AddrPort]float64, len(backends)), float64(backends.SumWeights())
	for _, backend := range backends {
		shares[backend.AddrPort] = float64(backend.Weight) / totalWeight
	}
	all := listCandidates(nil, v.getIndices()[f.Family()].lookup(portKey{f.Owner.Port, f.Protocol}, f.IsRange()), 0)
	all = slices.CompactFunc(all, func(a, b candidate) bool { return a.backend == b.backend })
	selections := make([]EndpointSelection, len(all))
	for i, c := range all {
		selection := EndpointSelection{Backend: c.backend, Endpoint: c.Endpoint, Share: shares[c.backend]}
		if v.Split != nil {
			selection.Member = v.Split[c.member].Service
		}
		switch {
		case selection.Share > 0:
		case !c.Ready && !c.IsDraining():
			selection.Exclusion = NotReady
		case v.HasLocalPolicy(f.Kind, client) && !c.Local:
			selection.Exclusion = NotLocal
		case netutil.ContainsSorted(f.Ejected, c.backend):
			selection.Exclusion = Ejected
		case c.isDrained:
			selection.Exclusion = Drained
		case !c.Ready:
			selection.Exclusion = Terminating
		case c.Hints == nil || v.hasWarning(tooLargeReason):
			selection.Exclusion = OverLimit
		default:
			selection.Exclusion = ExcludedByTopology
		}
		selections[i] = selection
	}
	return selections
}

func (v ServiceView) hasWarning(reason string) bool {
	return slices.ContainsFunc(v.Warnings, func(n Warning) bool { return n.Reason == reason })
}

// ListSlicePorts returns the distinct ports that the Service's slices of one family offer.
func (v ServiceView) ListSlicePorts(family netutil.IPFamily) (ports []model.SlicePort) {
	seen := map[model.SlicePort]bool{}
	for _, slice := range v.slices {
		for _, port := range slice.Ports {
			if slice.Family == family && !seen[port] {
				ports, seen[port] = append(ports, port), true
			}
		}
	}
	return ports
}
