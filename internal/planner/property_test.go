package planner_test

import (
	"maps"
	"net/netip"
	"slices"
	"testing"

	"pgregory.net/rapid"

	"sluice/internal/model"
	"sluice/internal/netutil"
	"sluice/internal/planner"
	"sluice/internal/planner/plannertest"
)

// mirror is a data plane in memory, which refuses a change that does not fit what it holds.
type mirror struct {
	frontends                 map[netutil.Key]*model.Frontend
	clusterIPs, nodePortAddrs map[netip.Addr]struct{}
	ranges                    map[netip.Prefix]struct{}
	healthPorts               map[uint16]struct{}
}

func newMirror() mirror {
	return mirror{
		map[netutil.Key]*model.Frontend{}, map[netip.Addr]struct{}{}, map[netip.Addr]struct{}{},
		map[netip.Prefix]struct{}{}, map[uint16]struct{}{},
	}
}

func (m mirror) apply(t *rapid.T, c *model.Change) {
	for _, change := range c.Frontends {
		key := change.Key()
		if !m.frontends[key].Equal(change.Old) || change.Old.Equal(change.New) {
			t.Fatalf("%s: %+v to %+v does not follow from %+v", key, change.Old, change.New, m.frontends[key])
		}
		m.frontends[key] = change.New
		if change.New == nil {
			delete(m.frontends, key)
		} else {
			checkInvariants(t, change.New)
		}
	}
	rules := map[model.RuleID]*model.ForwardingRule{}
	for key, f := range m.frontends {
		if other := rules[f.RuleID]; other != nil && other != f.ForwardingRule || f.IPFamily != key.Family() {
			t.Fatalf("%s: rule %v has two versions, or the wrong family", key, f.RuleID)
		}
		rules[f.RuleID] = f.ForwardingRule
		for other := range m.frontends {
			if other != key && key.IsRange() && other.IsRange() && other.WithoutPorts() == key.WithoutPorts() && other.GetPorts().Overlaps(key.GetPorts()) {
				t.Fatalf("%s overlaps %s", key, other)
			}
		}
	}
	applyDelta(t, c.ClusterIPs, m.clusterIPs)
	applyDelta(t, c.NodePortAddrs, m.nodePortAddrs)
	applyDelta(t, c.ServiceRanges, m.ranges)
	applyDelta(t, c.HealthPorts, m.healthPorts)
}

func applyDelta[T comparable](t *rapid.T, delta model.Delta[T], set map[T]struct{}) {
	expected := len(set) + len(delta.Added) - len(delta.Removed)
	delta.ApplyTo(set)
	if len(set) != expected {
		t.Fatalf("%+v adds what is there, or removes what is not", delta)
	}
}

// checkInvariants checks what Frontend's documentation lets data planes rely on.
func checkInvariants(t *rapid.T, f *model.Frontend) {
	pod, node := f.Actions[model.FromPod], f.Actions[model.FromNode]
	pod.Masquerade = node.Masquerade
	if !pod.Equal(node) {
		t.Fatalf("%s: pods and the node have different routes", f.Key)
	}
	for _, action := range f.Actions {
		if (action.Verdict == model.Forward) != (len(action.Backends) > 0) || (action.Verdict == model.Reject) != (node.Verdict == model.Reject) {
			t.Fatalf("%s: verdicts of %+v", f.Key, f.Actions)
		}
		if len(netutil.SortUnique(action.Backends.ListAddrs())) != len(action.Backends) {
			t.Fatalf("%s: a backend stands twice in %v", f.Key, action.Backends)
		}
		if slices.ContainsFunc(action.Backends, func(b model.Backend) bool { return b.Weight == 0 || (b.Port() == 0) != f.IsRange() }) {
			t.Fatalf("%s: a weight or port of %v", f.Key, action.Backends)
		}
		if f.Protocol == netutil.UDP && slices.ContainsFunc(action.Backends.ListAddrs(), func(b netip.AddrPort) bool { return !slices.Contains(f.Serving, b) }) {
			t.Fatalf("%s: flows to some of %v would be ended at once", f.Key, action.Backends)
		}
	}
	for i := 1; i < len(f.SourceRanges); i++ {
		if f.SourceRanges[i-1].Compare(f.SourceRanges[i]) >= 0 || f.SourceRanges[i-1].Overlaps(f.SourceRanges[i]) {
			t.Fatalf("%s: sources %v", f.Key, f.SourceRanges)
		}
	}
}

func sortBackends(backends model.BackendSet) model.BackendSet {
	return slices.SortedFunc(slices.Values(backends), func(a, b model.Backend) int { return a.Compare(b.AddrPort) })
}

func equalIgnoringOrder(a, b *model.Frontend) bool {
	copies := []*model.Frontend{a.Clone(), b.Clone()}
	for i := range copies {
		for client := range copies[i].Actions {
			action := &copies[i].Actions[client]
			action.Backends = sortBackends(action.Backends)
		}
	}
	return copies[0].Equal(copies[1])
}

func TestDeltasAddUpToFullPlan(t *testing.T) {
	plannertest.Check(t, 300, func(t *rapid.T) {
		config := plannertest.Policy()
		config.ProxyPorts = []uint16{443}
		config.Capabilities = model.Capabilities{
			HasConsistentHash: true, StoresSlots: rapid.Bool().Draw(t, "storesSlots"),
			MakesAddressesLocal: rapid.Bool().Draw(t, "makesAddressesLocal"),
			MaxFrontends:        rapid.SampledFrom([]int{0, 0, 6}).Draw(t, "maxFrontends"),
			MaxEntries:          rapid.SampledFrom([]int{0, 0, 8}).Draw(t, "maxEntries"),
		}
		stepwise, fromScratch := planner.New(config), planner.New(config)
		got, expected := newMirror(), newMirror()
		for _, update := range rapid.SliceOfN(rapid.Custom(plannertest.Update), 5, 20).Draw(t, "history") {
			stepwise.HandleUpdate(update)
			fromScratch.HandleUpdate(update)
			got.apply(t, new(stepwise.ComputeDelta().Change))
		}
		fromScratch.ComputeDelta()
		expected.apply(t, &fromScratch.BuildPlan().Change)

		if !maps.EqualFunc(got.frontends, expected.frontends, equalIgnoringOrder) ||
			!maps.Equal(got.clusterIPs, expected.clusterIPs) || !maps.Equal(got.nodePortAddrs, expected.nodePortAddrs) ||
			!maps.Equal(got.ranges, expected.ranges) || !maps.Equal(got.healthPorts, expected.healthPorts) ||
			stepwise.CountNoLocalEndpoints() != fromScratch.CountNoLocalEndpoints() || stepwise.CountConflicts() != fromScratch.CountConflicts() {
			t.Fatalf("step by step: %+v\nat once: %+v", got, expected)
		}

		stepwise.HandleUpdate(plannertest.Start())
		got.apply(t, new(stepwise.ComputeDelta().Change))
		if len(got.frontends)+len(got.clusterIPs)+len(got.ranges)+len(got.healthPorts)+stepwise.CountConflicts() != 0 {
			t.Fatalf("left after deleting everything: %+v", got)
		}
	})
}
