package planner

import (
	"slices"

	"sluice/internal/model"
)

// splitIndex maps a Service to the other Services whose splits name it.
type splitIndex map[model.Name]map[model.Name]struct{}

func (index splitIndex) replace(owner model.Name, before, after []model.SplitMember) {
	for _, member := range before {
		name := getMemberName(owner, member)
		delete(index[name], owner)
		if len(index[name]) == 0 {
			delete(index, name)
		}
	}
	for _, member := range after {
		name := getMemberName(owner, member)
		if index[name] == nil {
			index[name] = map[model.Name]struct{}{}
		}
		index[name][owner] = struct{}{}
	}
}

func getMemberName(owner model.Name, member model.SplitMember) model.Name {
	return model.Name{Namespace: owner.Namespace, Name: member.Service}
}

// markSplitsDirty marks the Services whose splits name a dirty one. Splits are not recursive, so one pass is enough.
func (p *Planner) markSplitsDirty() {
	if len(p.splits) == 0 {
		return
	}
	for _, e := range p.dirtyEntries {
		for owner := range p.splits[e.name] {
			p.markDirty(owner)
		}
	}
}

// serviceInput is a Service with the slices that its backends come from.
type serviceInput struct {
	service           *model.Service
	ownSlices, slices []*model.EndpointSlice // these differ for a split
	missingMembers    []string
}

func (p *Planner) getServiceInput(e *serviceEntry) serviceInput {
	in, split := serviceInput{service: e.service, ownSlices: e.slices}, p.context.getSplit(e.service)
	if split == nil {
		in.slices = e.slices
	}
	for _, member := range split {
		if entry := p.entries[getMemberName(e.name, member)]; entry != nil && entry.service != nil {
			in.slices = append(in.slices, entry.slices...)
		} else {
			in.missingMembers = append(in.missingMembers, member.Service)
		}
	}
	return in
}

// findMember returns the index of the member that has slice, or 0 without a split.
func findMember(split []model.SplitMember, slice *model.EndpointSlice) int {
	return max(slices.IndexFunc(split, func(member model.SplitMember) bool { return member.Service == slice.Service }), 0)
}

// weightPrecision scales the shares of a split's endpoints. The sum over 16 members of model.MaxWeight fits a weight.
const weightPrecision = 1 << 18

// weighBackends gives each member of a split its share, and each endpoint its share of the member's. It
// adds the shares of an endpoint that is in several members. selected is sorted by backend.
func weighBackends(selected []candidate, split []model.SplitMember) model.BackendSet {
	if len(selected) == 0 {
		return nil
	}
	// Endpoints of weight 0 are selected only together with others of weight 0, and then count alike.
	memberTotals := make([]uint64, len(split))
	for _, c := range selected {
		if split != nil {
			memberTotals[c.member] += uint64(max(c.weight, 1))
		}
	}
	backends := make(model.BackendSet, 0, len(selected))
	for _, c := range selected {
		weight := uint32(max(c.weight, 1))
		if split != nil {
			weight = uint32(max(uint64(max(split[c.member].Weight, 1))*uint64(weight)*weightPrecision/memberTotals[c.member], 1))
		}
		if last := len(backends) - 1; last >= 0 && backends[last].AddrPort == c.backend {
			backends[last].Weight += weight
		} else {
			backends = append(backends, model.Backend{AddrPort: c.backend, Weight: weight})
		}
	}
	reduceWeights(backends)
	return backends
}

// reduceWeights divides the weights by their greatest common divisor.
func reduceWeights(backends model.BackendSet) {
	var divisor uint32
	for _, backend := range backends {
		for remainder := backend.Weight; remainder != 0; {
			divisor, remainder = remainder, divisor%remainder
		}
	}
	for i := range backends {
		backends[i].Weight /= divisor
	}
}
