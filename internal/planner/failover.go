package planner

import (
	"net/netip"
	"slices"

	"sluice/internal/model"
	"sluice/internal/netutil"
)

// HasFailover reports whether any Service has failover enabled.
func (p *Planner) HasFailover() bool { return p.failoverCount > 0 }

func boolToInt(value bool) int {
	if value {
		return 1
	}
	return 0
}

// deadIndex has the position of each dead backend in Update.Dead.
type deadIndex struct {
	list    []model.DeadBackend
	indices map[netip.AddrPort]int
}

// selectEjected returns, sorted, the backends to leave out of a Service port: the earliest that are
// confirmed dead, up to half of all. If all look dead, the fault is likelier this node's, and none is.
func (d deadIndex) selectEjected(all []netip.AddrPort) (ejected []netip.AddrPort, hasDead bool) {
	var indices []int
	for _, backend := range all {
		if i, isDead := d.indices[backend]; isDead {
			indices = append(indices, i)
		}
	}
	if len(indices) == len(all) {
		return nil, len(all) > 0
	}
	slices.Sort(indices)
	for _, i := range indices {
		if d.list[i].PolicyExcluded && len(ejected) < len(all)/2 {
			ejected = append(ejected, d.list[i].AddrPort)
		}
	}
	return netutil.SortUnique(ejected), len(indices) > 0
}

// isObserved reports whether outlier detection can judge a port's backends. In a range, a port that refuses says nothing of the pod.
func isObserved(port model.ServicePort, isRange bool) bool {
	return port.Protocol == netutil.TCP && !isRange
}

// listBackends returns, sorted, the backends that any client would have without ejections.
func (s *selection) listBackends() (backends []netip.AddrPort) {
	for _, c := range slices.Concat(s.cluster, s.local) {
		backends = append(backends, c.backend)
	}
	return netutil.SortUnique(backends)
}

// findEjectedAddrs returns the pods that are ejected on any TCP port of the Service.
func (b *serviceBuilder) findEjectedAddrs(in *familyInput) map[netip.Addr]bool {
	if !b.state.failover || len(b.dead.list) == 0 {
		return nil
	}
	addrs := map[netip.Addr]bool{}
	for _, port := range in.ports {
		if !isObserved(port, false) {
			continue
		}
		ejected, hasDead := b.dead.selectEjected(b.selectCandidates(in, port, false).listBackends())
		b.state.hasDeadBackend = b.state.hasDeadBackend || hasDead
		for _, backend := range ejected {
			addrs[backend.Addr()] = true
		}
	}
	return addrs
}

// selectEjected returns, sorted, the backends to leave out of a port. One that is not observed follows the Service's TCP ports.
func (b *serviceBuilder) selectEjected(in *familyInput, s *selection, port model.ServicePort, isRange bool) (ejected []netip.AddrPort) {
	if len(in.ejectedAddrs) == 0 {
		return nil
	}
	all := s.listBackends()
	if isObserved(port, isRange) {
		ejected, _ = b.dead.selectEjected(all)
		return ejected
	}
	for _, backend := range all {
		if in.ejectedAddrs[backend.Addr()] {
			ejected = append(ejected, backend)
		}
	}
	return ejected
}

// removeEjected removes the ejected backends, unless none would be left.
func removeEjected(selected []candidate, ejected []netip.AddrPort) []candidate {
	if len(ejected) == 0 {
		return selected
	}
	if rest := slices.DeleteFunc(slices.Clone(selected), func(c candidate) bool { return netutil.ContainsSorted(ejected, c.backend) }); len(rest) > 0 {
		return rest
	}
	return selected
}

// setDead marks the Services that had a dead backend, and those in owners.
func (p *Planner) setDead(dead []model.DeadBackend, owners []model.Name) {
	p.context.dead = deadIndex{dead, make(map[netip.AddrPort]int, len(dead))}
	for i, backend := range dead {
		p.context.dead.indices[backend.AddrPort] = i
	}
	for name := range p.deadOwners {
		p.markDirty(name)
	}
	for _, name := range owners {
		p.markDirty(name)
	}
}
