//go:build linux

package ipvs

import (
	"math"
	"net/netip"
	"slices"
	"testing"

	"pgregory.net/rapid"

	"sluice/internal/model"
	"sluice/internal/planner/plannertest"
)

func newWeightedSet(weights ...uint32) (set model.BackendSet) {
	for i, weight := range weights {
		set = append(set, model.Backend{AddrPort: netip.AddrPortFrom(clusterIP, uint16(1+i)), Weight: weight})
	}
	return set
}

func TestWeightsBecomeSmall(t *testing.T) {
	for _, c := range []struct {
		scheduler         string
		weights, expected []uint32
	}{
		{"wrr", []uint32{950, 53}, []uint32{18, 1}},
		{"wrr", []uint32{300, 200, 200}, []uint32{3, 2, 2}},
		{"wrr", []uint32{999, 1}, []uint32{999, 1}},
		{"wrr", []uint32{math.MaxUint32, 1}, []uint32{maxWeight, 1}},
		{"mh", []uint32{95, 5}, []uint32{19, 1}},
		{"mh", []uint32{999, 1}, []uint32{maxMaglevWeight, 1}},
	} {
		if got := reduceWeights(newWeightedSet(c.weights...), c.scheduler); !slices.Equal(got, newWeightedSet(c.expected...)) {
			t.Errorf("%s with %v: got %#v; expected %v", c.scheduler, c.weights, got, c.expected)
		}
	}
}

func TestReducedWeightsKeepTheirShares(t *testing.T) {
	plannertest.Check(t, 200, func(t *rapid.T) {
		backends := newWeightedSet(rapid.SliceOfN(rapid.Uint32Range(1, model.MaxWeight), 1, 20).Draw(t, "weights")...)
		reduced := reduceWeights(backends, "wrr")
		for i := range backends {
			expected := float64(backends[i].Weight) / float64(backends.SumWeights())
			// The weight and the total may be rounded in opposite directions.
			if got := float64(reduced[i].Weight) / float64(reduced.SumWeights()); math.Abs(got-expected) > 2.05*maxWeightError*expected {
				t.Fatalf("backend %d has the share %f; expected %f", i, got, expected)
			}
		}
	})
}
