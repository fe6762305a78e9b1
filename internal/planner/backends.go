package planner

import (
	"cmp"
	"net/netip"
	"slices"

	"sluice/internal/model"
	"sluice/internal/netutil"
)

// candidate is an endpoint at the port that its slice gives for one Service port.
type candidate struct {
	backend netip.AddrPort
	*model.Endpoint
	sliceAttributes
}

// sliceAttributes are what all endpoints of a slice have in common for one Service.
type sliceAttributes struct {
	weight    uint16
	member    uint8 // its index in the split, or 0 without one
	isDrained bool  // its weight or its member's is 0
}

// portIndex finds the slices that have endpoints for a Service port, in one family.
type portIndex map[portKey][]slicePortRef

type portKey struct {
	name     string
	protocol netutil.Protocol
}

type slicePortRef struct {
	slice *model.EndpointSlice
	port  uint16
	sliceAttributes
}

func (c *Config) getSliceAttributes(slice *model.EndpointSlice, split []model.SplitMember) sliceAttributes {
	weight, member := c.getWeight(slice), findMember(split, slice)
	return sliceAttributes{weight, uint8(member), weight == 0 || split != nil && split[member].Weight == 0}
}

func (c *Config) newPortIndex(from []*model.EndpointSlice, family netutil.IPFamily, split []model.SplitMember) portIndex {
	index := portIndex{}
	for _, slice := range from {
		if slice.Family != family || len(slice.Endpoints) == 0 {
			continue
		}
		attributes := c.getSliceAttributes(slice, split)
		for _, port := range slice.Ports {
			key := portKey{port.Name, port.Protocol}
			if refs := index[key]; len(refs) == 0 || refs[len(refs)-1].slice != slice {
				index[key] = append(refs, slicePortRef{slice, port.Port, attributes})
			}
		}
	}
	return index
}

// lookup returns the slices of a Service port. For its port range they have the port 0.
func (index portIndex) lookup(key portKey, isRange bool) []slicePortRef {
	refs := index[key]
	if isRange {
		refs = slices.Clone(refs)
		for i := range refs {
			refs[i].port = 0
		}
	}
	return refs
}

// listCandidates returns a Service port's endpoints, sorted by backend, each backend once for each split member.
// Unless maxCount is 0, it takes that many at most, from the front of each slice.
func listCandidates(buffer []candidate, refs []slicePortRef, maxCount int) []candidate {
	found := buffer[:0]
	for i, ref := range refs {
		endpoints := ref.slice.Endpoints
		if maxCount > 0 {
			remainingRefs := len(refs) - i
			endpoints = truncate(endpoints, (maxCount-len(found)+remainingRefs-1)/remainingRefs)
		}
		for j := range endpoints {
			found = append(found, candidate{netip.AddrPortFrom(endpoints[j].Addr, ref.port), &endpoints[j], ref.sliceAttributes})
		}
	}
	// Being stable, the sort leaves a tie to the first slice by name, on every node alike.
	slices.SortStableFunc(found, func(a, b candidate) int {
		if order := a.backend.Compare(b.backend); order != 0 {
			return order
		}
		return cmp.Or(cmp.Compare(a.member, b.member), rankEndpoint(a.Endpoint)-rankEndpoint(b.Endpoint))
	})
	return slices.CompactFunc(found, func(a, b candidate) bool { return a.backend == b.backend && a.member == b.member })
}

// rankEndpoint orders the copies of an endpoint, as when a new pod has a terminating one's address.
func rankEndpoint(e *model.Endpoint) (rank int) {
	for _, worse := range [...]bool{e.Terminating, !e.Ready, !e.Serving} {
		rank = 2*rank + boolToInt(worse)
	}
	return rank
}

// tier orders endpoints. New connections go only to the lowest tier that has any.
type tier uint8

const (
	tierReady tier = iota
	tierTerminating
	tierDrainedReady
	tierDrainedTerminating
	tierUnusable
)

func (c candidate) getTier() tier {
	switch {
	case c.Ready:
		return tierReady + tierDrainedReady*tier(boolToInt(c.isDrained))
	case c.IsDraining():
		return tierTerminating + tierDrainedReady*tier(boolToInt(c.isDrained))
	}
	return tierUnusable
}

// selectLowestTier appends to buffer[:0] the usable candidates of the lowest tier, among the local ones or all.
func selectLowestTier(buffer, all []candidate, localOnly bool) []candidate {
	selected, lowest := buffer[:0], tierDrainedTerminating
	for _, c := range all {
		current := c.getTier()
		if current > lowest || localOnly && !c.Local {
			continue
		}
		if current < lowest {
			selected, lowest = selected[:0], current
		}
		selected = append(selected, c)
	}
	return selected
}

// listServing includes ready endpoints, since publishNotReadyAddresses makes an endpoint ready but not serving.
func listServing(all []candidate) []netip.AddrPort {
	var backends []netip.AddrPort
	for i, c := range all {
		if c.Serving || c.Ready {
			backends = append(slices.Grow(backends, len(all)-i), c.backend)
		}
	}
	return slices.Compact(backends)
}

// applyTopologyHints filters the candidates of one tier in place. Each split member is filtered by itself, so it keeps its share.
func applyTopologyHints(selected []candidate, nodeName, zone string) []candidate {
	if !slices.ContainsFunc(selected, func(c candidate) bool { return c.Ready && c.Hints != nil }) {
		return selected
	}
	filters := map[uint8]func(*model.Endpoint) bool{}
	for _, c := range selected {
		if filters[c.member] == nil {
			filters[c.member] = newTopologyFilter(selected, c.member, nodeName, zone)
		}
	}
	return slices.DeleteFunc(selected, func(c candidate) bool { return !filters[c.member](c.Endpoint) })
}

// newTopologyFilter returns the topology test for a member's endpoints. A kind of hint counts
// only if every one of them has it and one is meant for this node.
func newTopologyFilter(selected []candidate, member uint8, nodeName, zone string) func(*model.Endpoint) bool {
	if canUseHints(selected, member, (*model.Endpoint).GetNodeHints, nodeName) {
		return func(e *model.Endpoint) bool { return slices.Contains(e.GetNodeHints(), nodeName) }
	}
	if canUseHints(selected, member, (*model.Endpoint).GetZoneHints, zone) {
		return func(e *model.Endpoint) bool { return slices.Contains(e.GetZoneHints(), zone) }
	}
	return func(*model.Endpoint) bool { return true }
}

func canUseHints(selected []candidate, member uint8, hints func(*model.Endpoint) []string, ownName string) bool {
	hasOwnName := false
	for _, c := range selected {
		if c.member != member {
			continue
		}
		names := hints(c.Endpoint)
		if len(names) == 0 {
			return false
		}
		hasOwnName = hasOwnName || slices.Contains(names, ownName)
	}
	return hasOwnName
}

// preserveIndices reorders sorted backends so that each has the index it had before, where it can.
func preserveIndices(before, sorted model.BackendSet) model.BackendSet {
	if len(before) == 0 || len(sorted) == 0 {
		return sorted
	}
	arranged, placed := make(model.BackendSet, len(sorted)), make([]bool, len(sorted))
	for i, backend := range before[:min(len(before), len(sorted))] {
		if j, stays := slices.BinarySearchFunc(sorted, backend, func(a, b model.Backend) int { return a.Compare(b.AddrPort) }); stays {
			arranged[i], placed[j] = sorted[j], true
		}
	}
	next := 0
	for i := range arranged {
		if arranged[i].IsValid() {
			continue
		}
		for placed[next] {
			next++
		}
		arranged[i], placed[next] = sorted[next], true
	}
	return arranged
}
