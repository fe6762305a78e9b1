// Package planner holds all Service semantics. It turns Services, EndpointSlices
// and the node's state into frontends that a data plane only has to apply.
// It does no I/O and imports no Kubernetes package.
package planner

import (
	"net/netip"
	"time"

	"sluice/internal/model"
	"sluice/internal/netutil"
)

// Planner keeps the plan in step with its input, at a cost in proportion to the
// Services that changed. It is for one goroutine.
type Planner struct {
	context  nodeContext
	host     model.Host
	received struct{ services, slices, node, host bool }
	synced   bool

	apiServer            netip.AddrPort
	changedHostAddrs     []netip.Addr
	protectionDependents map[model.Name]*model.Service
	nodeDependentCount   int
	deadOwners           map[model.Name]struct{} // the Services whose last recomputeEntry saw a dead backend

	entries       map[model.Name]*serviceEntry // by the Service's name
	slices        map[model.Name]*model.EndpointSlice
	cidrs         map[model.Name]*model.ServiceCIDR
	nodes         map[model.Name][]netip.Addr
	splits        splitIndex
	dirtyEntries  []*serviceEntry
	pendingResult Result

	index            model.Index // index.Frontends is the same map as claims.holders
	claims           claims
	clusterIPs       model.RefCountedSet[netip.Addr]
	serviceRanges    model.RefCountedSet[netip.Prefix]
	nodePortAddrs    model.RefCountedSet[netip.Addr]
	nodePortRanges   model.RefCountedSet[netip.Prefix]
	nodeAddrs        model.RefCountedSet[netip.Addr]
	healthPorts      model.RefCountedSet[uint16]
	noLocalEndpoints NoLocalEndpointsCount
	failoverCount    int // Services with failover
}

// serviceEntry is a Service with its slices. Either may be there without the other.
type serviceEntry struct {
	name    model.Name
	service *model.Service
	slices  []*model.EndpointSlice // by name
	dirty   bool
	serviceState
}

// Result is the effect of the updates since the previous ComputeDelta.
type Result struct {
	Change model.Change
	// FullSync means that Change is incomplete: data planes need a full sync with the result of BuildPlan.
	FullSync     bool
	HealthChecks []HealthCheck // those that changed
	Conflicts    []Conflict    // one for each Service that loses more frontends than before
	Warnings     []Warning     // those that are new
	Triggers     []Trigger
}

// Trigger says when the cause of a slice's change happened.
type Trigger struct {
	Family netutil.IPFamily
	Time   time.Time
}

// New returns an empty planner.
func New(config Config) *Planner {
	p := &Planner{
		context:       nodeContext{Config: &config},
		entries:       map[model.Name]*serviceEntry{},
		slices:        map[model.Name]*model.EndpointSlice{},
		cidrs:         map[model.Name]*model.ServiceCIDR{},
		nodes:         map[model.Name][]netip.Addr{},
		splits:        splitIndex{},
		claims:        newClaims(),
		pendingResult: Result{FullSync: true},

		protectionDependents: map[model.Name]*model.Service{},
		deadOwners:           map[model.Name]struct{}{},
	}
	p.index.Frontends = p.claims.holders
	p.setNode(model.Node{})
	return p
}

// HasSynced reports whether the planner has received a snapshot of each input.
// A plan from before then would remove Services that exist.
func (p *Planner) HasSynced() bool { return p.synced }

// NeedsNodeAddrs reports whether a Service depends on Update.NodeAddrs. Most clusters have no such Service.
func (p *Planner) NeedsNodeAddrs() bool { return p.nodeDependentCount > 0 }

// ServiceCIDRs returns the prefixes for which Host.Routes must list the routes. The result is sorted and immutable.
func (p *Planner) ServiceCIDRs() []netip.Prefix { return p.context.serviceCIDRs }

// ComputeDelta recomputes the dirty Services, and returns the change since its last call.
func (p *Planner) ComputeDelta() Result {
	p.markSplitsDirty()
	for _, e := range p.dirtyEntries {
		p.recomputeEntry(e)
	}
	result := p.pendingResult
	p.dirtyEntries, p.pendingResult = nil, Result{}
	result.Change = model.Change{
		ClusterIPs:     p.clusterIPs.FlushDelta(),
		ServiceRanges:  p.serviceRanges.FlushDelta(),
		NodePortAddrs:  p.nodePortAddrs.FlushDelta(),
		NodePortRanges: p.nodePortRanges.FlushDelta(),
		NodeAddrs:      p.nodeAddrs.FlushDelta(),
		HealthPorts:    p.healthPorts.FlushDelta(),
	}
	var newLosers []model.Name
	result.Change.Frontends, newLosers = p.claims.flushDelta()
	for _, change := range result.Change.Frontends {
		p.index.Ranges.Set(change.Key(), change.New != nil)
	}
	for _, name := range newLosers {
		result.Conflicts = append(result.Conflicts, p.claims.describeConflict(p.entries[name].frontends))
	}
	return result
}

func (p *Planner) recomputeEntry(e *serviceEntry) {
	old := e.serviceState
	e.serviceState, e.dirty = p.context.buildState(p.getServiceInput(e), old.frontends), false
	e.optionalState = e.compact()
	if e.hasDeadBackend {
		p.deadOwners[e.name] = struct{}{}
	} else if old.hasDeadBackend {
		delete(p.deadOwners, e.name)
	}
	p.claims.replace(old.frontends, e.frontends)
	p.clusterIPs.ReplaceRefs(old.clusterIPs, e.clusterIPs)
	p.noLocalEndpoints.add(old.noLocalEndpoints, -1)
	p.noLocalEndpoints.add(e.noLocalEndpoints, +1)
	p.failoverCount += boolToInt(e.failover) - boolToInt(old.failover)
	for _, warning := range e.warnings {
		if !warning.isIn(old.warnings) {
			p.pendingResult.Warnings = append(p.pendingResult.Warnings, warning)
		}
	}
	if health := e.health; health != old.health {
		health.Service = e.name
		p.healthPorts.ReplaceRefs(old.health.listPorts(), health.listPorts())
		p.pendingResult.HealthChecks = append(p.pendingResult.HealthChecks, health)
	}
	if e.service == nil && len(e.slices) == 0 {
		delete(p.entries, e.name)
	}
}

func (h HealthCheck) listPorts() []uint16 {
	if h.Port == 0 {
		return nil
	}
	return []uint16{h.Port}
}

// BuildPlan returns the full plan. No update may have come since the last ComputeDelta.
func (p *Planner) BuildPlan() *model.Plan {
	frontends := make([]model.FrontendChange, 0, len(p.claims.holders))
	for _, f := range p.claims.holders {
		frontends = append(frontends, model.FrontendChange{New: f})
	}
	return &model.Plan{Families: p.context.Families, LocalTraffic: p.context.localTraffic, Change: model.Change{
		Frontends:      frontends,
		ClusterIPs:     p.clusterIPs.GetFullDelta(),
		ServiceRanges:  p.serviceRanges.GetFullDelta(),
		NodePortAddrs:  p.nodePortAddrs.GetFullDelta(),
		NodePortRanges: p.nodePortRanges.GetFullDelta(),
		NodeAddrs:      p.nodeAddrs.GetFullDelta(),
		HealthPorts:    p.healthPorts.GetFullDelta(),
	}}
}

// GetService returns the latest version of a Service, or nil.
func (p *Planner) GetService(name model.Name) *model.Service {
	if e := p.entries[name]; e != nil {
		return e.service
	}
	return nil
}

// CountFrontends counts the plan's frontends.
func (p *Planner) CountFrontends() int { return len(p.claims.holders) }

// CountConflicts counts the keys that more than one Service port asks for.
func (p *Planner) CountConflicts() int { return len(p.claims.losers) + p.claims.lostRangeCount }

// CountNoLocalEndpoints returns the count as of the last ComputeDelta.
func (p *Planner) CountNoLocalEndpoints() NoLocalEndpointsCount { return p.noLocalEndpoints }
