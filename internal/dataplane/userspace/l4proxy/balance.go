package l4proxy

import (
	"hash/fnv"
	"math/bits"
	"math/rand/v2"
	"net/netip"
	"sync"

	"sluice/internal/model"
)

// slotTable holds the indices of a BackendSet's slots.
type slotTable struct {
	rule    *model.ForwardingRule
	indices []uint32
}

// getSlots builds the table for the first flow of each version of the frontend.
func (a *attempt) getSlots() []uint32 {
	cache := &a.entry.slotTables[a.source]
	if table := cache.Load(); table != nil && table.rule == a.frontend.ForwardingRule {
		return table.indices
	}
	indexByAddr := make(map[netip.AddrPort]uint32, len(a.backends()))
	for i, backend := range a.backends() {
		indexByAddr[backend.AddrPort] = uint32(i)
	}
	table := &slotTable{rule: a.frontend.ForwardingRule}
	for _, backend := range a.backends().BuildSlots() {
		table.indices = append(table.indices, indexByAddr[backend.AddrPort])
	}
	cache.Store(table)
	return table.indices
}

// selectIndex applies the frontend's algorithm. Backends of equal weight take turns.
func (a *attempt) selectIndex() (index int) {
	algorithm := a.frontend.Algorithm
	if a.backends().NeedsSlots(algorithm) {
		number, slots := rand.Uint64(), a.getSlots()
		if algorithm == model.ConsistentHash {
			number = a.hashFlow()
		}
		slot, _ := bits.Mul64(number, uint64(len(slots)))
		index = int(slots[slot])
	} else {
		index = int((a.entry.roundRobinIndices[a.source].Add(1) - 1) % uint32(len(a.backends())))
	}
	if algorithm == model.LeastConnections {
		return a.relay.loads.findLeastLoaded(a, index)
	}
	return index
}

// hashFlow must give the same value on every node and in every release.
func (a *attempt) hashFlow() uint64 {
	hash := fnv.New64a()
	hash.Write(a.client.AsSlice())
	if a.frontend.HashKey == model.HashFlow {
		hash.Write([]byte{byte(a.clientPort >> 8), byte(a.clientPort)})
	}
	return model.MixHash(hash.Sum64())
}

// loadTable counts the open flows of the Service ports that use least connections.
type loadTable struct {
	mu     sync.Mutex
	counts map[loadKey]uint64
}

type loadKey struct {
	owner   model.PortName
	backend netip.AddrPort // invalid while the flow is not counted
}

// findLeastLoaded returns the index of the backend with the fewest flows for its weight. In a tie first wins.
func (t *loadTable) findLeastLoaded(a *attempt, first int) int {
	t.mu.Lock()
	defer t.mu.Unlock()
	backends, owner := a.backends(), a.frontend.Owner
	best, bestCount := first, t.counts[loadKey{owner, backends[first].AddrPort}]
	for offset := 1; offset < len(backends) && bestCount > 0; offset++ {
		i := (first + offset) % len(backends)
		if count := t.counts[loadKey{owner, backends[i].AddrPort}]; count*uint64(backends[best].Weight) < bestCount*uint64(backends[i].Weight) {
			best, bestCount = i, count
		}
	}
	return best
}

// move counts a flow for backend, or for none if that is invalid. flow is nil under another algorithm.
func (t *loadTable) move(flow *loadKey, backend netip.AddrPort) {
	if flow == nil {
		return
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.counts[*flow] > 1 {
		t.counts[*flow]--
	} else {
		delete(t.counts, *flow)
	}
	flow.backend = backend
	if backend.IsValid() {
		t.counts[*flow]++
	}
}

func (t *loadTable) release(flow *loadKey) { t.move(flow, netip.AddrPort{}) }
