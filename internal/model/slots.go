package model

import (
	"cmp"
	"hash/fnv"
	"net/netip"
	"slices"
)

// A slot table has minSlotCount times a power of slotGrowthFactor slots.
const (
	minSlotCount     = 256
	slotGrowthFactor = 4
	// A table grows until the average backend and the lightest one have this many slots.
	averageSlotsPerBackend, minSlotsPerBackend = 8, 4
	// Past this size it grows only to give the average backend two slots.
	maxPrecisionSlotCount = 16384
)

// NeedsSlots reports whether an equal random choice among backends would be wrong for algorithm.
func (s BackendSet) NeedsSlots(algorithm Algorithm) bool {
	return len(s) > 1 && (algorithm == ConsistentHash || s.IsWeighted())
}

// CountSlots returns the length of BuildSlots. The set must not be empty.
func (s BackendSet) CountSlots() int {
	lightest := slices.MinFunc(s, func(a, b Backend) int { return cmp.Compare(a.Weight, b.Weight) })
	precise := max(averageSlotsPerBackend*uint64(len(s)), minSlotsPerBackend*s.SumWeights()/uint64(lightest.Weight))
	count := minSlotCount
	for uint64(count) < min(precise, maxPrecisionSlotCount) || count < 2*len(s) {
		count *= slotGrowthFactor
	}
	return count
}

// BuildSlots returns a Maglev lookup table, in which each backend has slots in proportion to its weight.
// Index it with the high bits of a hash, or with a random number.
//
// The table depends only on the backends' IP addresses and weights, so it is the same on every node, and for every
// port of a Service. A larger table refines the next smaller one: a change of size moves few clients too.
// Nodes with different releases must agree, so the result is a stored format.
func (s BackendSet) BuildSlots() []Backend {
	fillers, slotCount := newSlotFillers(s), s.CountSlots()
	owners := make([]*slotFiller, minSlotCount)
	for {
		assignQuotas(fillers, len(owners), s.SumWeights())
		fillSlots(fillers, owners)
		if len(owners) == slotCount {
			break
		}
		refined := make([]*slotFiller, len(owners)*slotGrowthFactor)
		for i := range refined {
			refined[i] = owners[i/slotGrowthFactor]
		}
		owners = refined
	}
	slots := make([]Backend, slotCount)
	for i, owner := range owners {
		slots[i] = owner.Backend
	}
	return slots
}

// slotFiller is a backend while it takes its slots.
type slotFiller struct {
	Backend
	hash       uint64
	quota      int    // the slots that it has yet to take
	next, step uint32 // its permutation of the slots; step is odd, so it visits all
}

// newSlotFillers returns the backends in an order that does not depend on that of set.
func newSlotFillers(set BackendSet) []*slotFiller {
	sorted := slices.SortedFunc(slices.Values(set), func(a, b Backend) int { return a.Compare(b.AddrPort) })
	fillers := make([]*slotFiller, len(sorted))
	for i, backend := range sorted {
		hash := hashAddr(backend.Addr())
		if i > 0 && backend.Addr() == sorted[i-1].Addr() { // one pod with two ports
			hash = MixHash(fillers[i-1].hash)
		}
		fillers[i] = &slotFiller{Backend: backend, hash: hash}
	}
	slices.SortStableFunc(fillers, func(a, b *slotFiller) int { return cmp.Compare(a.hash, b.hash) })
	return fillers
}

func hashAddr(addr netip.Addr) uint64 {
	hash := fnv.New64a()
	hash.Write(addr.AsSlice())
	return MixHash(hash.Sum64())
}

// MixHash is the finalizer of SplitMix64: each bit of the result depends on all bits of hash.
func MixHash(hash uint64) uint64 {
	hash = (hash ^ hash>>30) * 0xbf58476d1ce4e5b9
	hash = (hash ^ hash>>27) * 0x94d049bb133111eb
	return hash ^ hash>>31
}

// assignQuotas rounds the total of each distinct weight, so that a split member's rounding errors do not add up.
func assignQuotas(fillers []*slotFiller, slotCount int, totalWeight uint64) {
	byWeight := slices.SortedStableFunc(slices.Values(fillers), func(a, b *slotFiller) int { return cmp.Compare(a.Weight, b.Weight) })
	var weightSum uint64
	for assigned := 0; len(byWeight) > 0; {
		size := 1
		for size < len(byWeight) && byWeight[size].Weight == byWeight[0].Weight {
			size++
		}
		weightSum += uint64(size) * uint64(byWeight[0].Weight)
		groupQuota := int((weightSum*uint64(slotCount)+totalWeight/2)/totalWeight) - assigned
		for i, filler := range byWeight[:size] {
			filler.quota = (groupQuota + size - 1 - i) / size
		}
		assigned, byWeight = assigned+groupQuota, byWeight[size:]
	}
}

// fillSlots lets each backend keep its slots up to its quota. Then each tries one slot of its permutation
// in turn. Maglev lets it go on to a free one, but then a removal shifts the others' turns and moves more clients.
func fillSlots(fillers, owners []*slotFiller) {
	for i, owner := range owners {
		if owner != nil && owner.quota > 0 {
			owner.quota--
		} else {
			owners[i] = nil
		}
	}
	for _, filler := range fillers {
		filler.next, filler.step = uint32(filler.hash), uint32(filler.hash>>32)|1
	}
	mask := uint32(len(owners) - 1)
	for active := slices.Clone(fillers); len(active) > 0; {
		active = slices.DeleteFunc(active, func(filler *slotFiller) bool { return filler.quota == 0 })
		for _, filler := range active {
			if slot := &owners[filler.next&mask]; *slot == nil {
				*slot = filler
				filler.quota--
			}
			filler.next += filler.step
		}
	}
}
