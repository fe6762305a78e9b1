package model

import (
	"fmt"
	"hash/crc32"
	"math"
	"math/rand/v2"
	"net/netip"
	"slices"
	"testing"
)

func newRandomBackends(random *rand.Rand, count int) (set BackendSet) {
	for _, n := range random.Perm(1 << 16)[:count] {
		set = append(set, Backend{netip.AddrPortFrom(netip.AddrFrom4([4]byte{10, 244, byte(n >> 8), byte(n)}), 8080), 1})
	}
	return set
}

func TestSlotsFollowWeights(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 0))
	for range 100 {
		set := newRandomBackends(random, 2+random.IntN(150))
		weights := [...]uint32{1 + random.Uint32N(20), 1 + random.Uint32N(20), 1 + random.Uint32N(20)}
		for i := range set {
			set[i].Weight = weights[random.IntN(len(weights))]
		}
		slots, counts := set.BuildSlots(), map[Backend]float64{}
		for _, backend := range slots {
			counts[backend]++
		}
		errorByWeight := map[uint32]float64{}
		for _, backend := range set {
			deviation := counts[backend] - float64(len(slots))*float64(backend.Weight)/float64(set.SumWeights())
			errorByWeight[backend.Weight] += deviation
			if math.Abs(deviation) >= 2 || counts[backend] < minSlotsPerBackend-1 {
				t.Fatalf("%v has %v of %d slots, which is off by %.1f", backend, counts[backend], len(slots), deviation)
			}
		}
		for weight, deviation := range errorByWeight {
			if math.Abs(deviation) > 1.001 {
				t.Fatalf("the backends of weight %d are off by %.1f slots together", weight, deviation)
			}
		}
	}
}

func TestSlotsDependOnNeitherOrderNorPort(t *testing.T) {
	random := rand.New(rand.NewPCG(2, 0))
	set := newRandomBackends(random, 50)
	other := slices.Clone(set)
	for i, j := range random.Perm(len(set)) {
		other[i].AddrPort = netip.AddrPortFrom(set[j].Addr(), 53)
	}
	if !slices.EqualFunc(set.BuildSlots(), other.BuildSlots(), func(a, b Backend) bool { return a.Addr() == b.Addr() }) {
		t.Error("the tables differ")
	}
}

// The counts 33, 129 and 513 change the table's size.
func TestRemovalMovesFewOtherClients(t *testing.T) {
	random := rand.New(rand.NewPCG(3, 0))
	for _, count := range []int{3, 4, 10, 20, 32, 33, 64, 100, 129, 300, 513} {
		const rounds = 10
		var movedShare float64
		for range rounds {
			set := newRandomBackends(random, count)
			before, after := set.BuildSlots(), set[1:].BuildSlots()
			for i, backend := range before {
				if backend != set[0] && backend != after[i*len(after)/len(before)] {
					movedShare += 1 / float64(rounds*len(before))
				}
			}
		}
		t.Logf("removing one of %d backends moves %.1f %% of all clients between the others", count, 100*movedShare)
		if movedShare > 0.08 {
			t.Errorf("removing one of %d backends moves %.1f %% of the clients, expected at most 8 %%", count, 100*movedShare)
		}
	}
}

func TestSlotsAreAStoredFormat(t *testing.T) {
	set := newRandomBackends(rand.New(rand.NewPCG(4, 0)), 40)
	set[0].Weight = 3
	const expected = 0x3f3f636
	if actual := crc32.ChecksumIEEE(fmt.Append(nil, set.BuildSlots())); actual != expected {
		t.Errorf("the table's checksum is %#x, expected %#x: nodes would disagree during an upgrade", actual, expected)
	}
}
