package failover

import (
	"maps"
	"net/netip"
	"slices"
	"time"

	"sluice/internal/model"
	"sluice/internal/planner"
)

// ruleSet holds the plan's forwarding rules that have failover. The monitor searches it without the planner's lock.
type ruleSet map[model.RuleID]ruleRef

type ruleRef struct {
	frontend      *model.Frontend // any that has the rule's latest version
	frontendCount int
}

func (s ruleSet) apply(change model.FrontendChange) {
	if change.Old != nil && change.Old.Failover {
		ref := s[change.Old.RuleID]
		ref.frontendCount--
		if ref.frontendCount > 0 {
			s[change.Old.RuleID] = ref
		} else {
			delete(s, change.Old.RuleID)
		}
	}
	if change.New != nil && change.New.Failover {
		s[change.New.RuleID] = ruleRef{change.New, s[change.New.RuleID].frontendCount + 1}
	}
}

// findFrontends returns, by Service, one frontend of each rule that has any of backends.
func (s ruleSet) findFrontends(backends map[netip.AddrPort]bool) map[model.Name][]*model.Frontend {
	found := map[model.Name][]*model.Frontend{}
	for _, ref := range s {
		f := ref.frontend
		isSought := func(b model.Backend) bool { return backends[b.AddrPort] }
		if slices.ContainsFunc(f.Actions[model.FromNode].Backends, isSought) || slices.ContainsFunc(f.Actions[model.FromOutside].Backends, isSought) ||
			slices.ContainsFunc(f.Ejected, func(b netip.AddrPort) bool { return backends[b] }) {
			found[f.Owner.Service] = append(found[f.Owner.Service], f)
		}
	}
	return found
}

// backendUsage says where the plan uses some backends.
type backendUsage struct {
	peersByBackend map[netip.AddrPort]peerBackends
	ejectedBy      map[netip.AddrPort][]model.Name
	owners         []model.Name // sorted
}

// findUsage takes the planner's lock only for the Services that have any of backends.
func (m *Monitor) findUsage(backends []netip.AddrPort) (usage backendUsage) {
	if len(backends) == 0 {
		return usage
	}
	isSought := make(map[netip.AddrPort]bool, len(backends))
	for _, backend := range backends {
		isSought[backend] = true
	}
	frontends := m.rules.findFrontends(isSought)
	usage = backendUsage{map[netip.AddrPort]peerBackends{}, map[netip.AddrPort][]model.Name{}, slices.SortedFunc(maps.Keys(frontends), model.Name.Compare)}
	views := map[model.Name]planner.ServiceView{}
	_ = planner.ForEachService(m.Planner, usage.owners, func(p *planner.Planner, name model.Name) { // it fails only before the first plan
		if view, exists := p.GetServiceView(name); exists {
			views[name] = view
		}
	})
	for name, view := range views {
		for _, f := range frontends[name] {
			members := getMemberLocality(view, f)
			for backend := range members {
				if isSought[backend] {
					usage.peersByBackend[backend] = usage.peersByBackend[backend].withMembers(backend, members)
				}
			}
			for _, backend := range f.Ejected {
				usage.ejectedBy[backend] = append(usage.ejectedBy[backend], name)
			}
		}
	}
	return usage
}

// getMemberLocality maps each backend of f to whether it is local.
func getMemberLocality(v planner.ServiceView, f *model.Frontend) map[netip.AddrPort]bool {
	members := map[netip.AddrPort]bool{}
	for _, backend := range f.ListBackends() {
		members[backend] = false
	}
	for _, selection := range v.ListEndpointSelections(f, model.FromNode) {
		if _, member := members[selection.Backend]; member {
			members[selection.Backend] = selection.Local
		}
	}
	return members
}

func (p peerBackends) withMembers(self netip.AddrPort, members map[netip.AddrPort]bool) peerBackends {
	if p.peers == nil {
		p.peers = map[netip.AddrPort]bool{}
	}
	for backend, local := range members {
		if backend == self {
			p.local = local
		} else {
			p.peers[backend] = local
		}
	}
	return p
}

// refreshEjections resets the failing backends that have left the plan, and reports those that the plan has ejected.
func (m *Monitor) refreshEjections(now time.Time) {
	failing := m.detector.listFailing()
	usage := m.findUsage(failing)
	m.deadOwners = usage.owners
	var ejections []Ejection
	for _, backend := range failing {
		s := m.detector.backends[backend]
		s.peerInfo = usage.peersByBackend[backend]
		if len(s.peerInfo.peers) == 0 {
			s.markHealthy(now)
		} else if services := usage.ejectedBy[backend]; services != nil {
			slices.SortFunc(services, model.Name.Compare)
			ejections = append(ejections, Ejection{
				Backend: backend, Services: slices.Compact(services), Since: s.since, ExpiresAt: s.expiresAt, Evidence: s.formatEvidence(),
			})
		}
	}
	before := m.ListEjections()
	m.ejections.Store(&ejections)
	m.reportMissing(before, ejections, false)
	m.reportMissing(ejections, before, true)
}

// reportMissing reports each of ejections whose backend is not in others.
func (m *Monitor) reportMissing(ejections, others []Ejection, ejected bool) {
	for _, e := range ejections {
		if !slices.ContainsFunc(others, func(other Ejection) bool { return other.Backend == e.Backend }) {
			m.Observer.SetEjected(e.Backend, ejected)
			m.Report(e, ejected)
		}
	}
}
