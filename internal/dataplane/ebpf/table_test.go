//go:build linux

package ebpf

import (
	"math/rand/v2"
	"net/netip"
	"testing"

	"github.com/cilium/ebpf"

	"sluice/internal/dataplane/ebpf/bpf"
	"sluice/internal/model"
	"sluice/internal/netutil"
	"sluice/test/framework/sandbox"
)

func newRandomFrontend(random *rand.Rand, key netutil.Key) *model.Frontend {
	action := model.ForwardingAction{Verdict: model.Forward, Masquerade: random.IntN(2) == 0}
	for _, number := range random.Perm(20)[:random.IntN(12)] {
		action.Backends = append(action.Backends, model.NewBackendSet(netip.AddrPortFrom(netip.AddrFrom4([4]byte{10, 244, 0, byte(number)}), 8080))...)
	}
	return &model.Frontend{Key: key, ForwardingRule: &model.ForwardingRule{
		Actions: [model.NumTrafficSources]model.ForwardingAction{action, action, action}, Failover: random.IntN(5) == 0,
	}}
}

// The table has room for about half of the frontends.
func TestTableFollowsRandomChangesWithinItsCapacity(t *testing.T) {
	const frontendCount, capacity = 20, 50
	spec := sandbox.Must(bpf.LoadBPF()).Maps[bpf.BPFMapSluiceServices]
	spec.MaxEntries = nodeAddrReserve + capacity
	entries, err := ebpf.NewMap(spec)
	sandbox.Require(t, "bpf", err)
	defer entries.Close()
	table := &serviceTable{entries: entries, omitted: map[netutil.Key]struct{}{}}
	random, current, overflowCount := rand.New(rand.NewPCG(1, 1)), map[netutil.Key]*model.Frontend{}, 0
	for step := range 300 {
		var change model.Change
		for _, number := range random.Perm(frontendCount)[:3] {
			key := netutil.Key{Addr: netip.AddrFrom4([4]byte{10, 96, 0, byte(number)}), Port: 80, Protocol: netutil.TCP}
			frontendChange := model.FrontendChange{Old: current[key]}
			delete(current, key)
			if frontendChange.Old == nil || random.IntN(4) > 0 {
				frontendChange.New = newRandomFrontend(random, key)
				current[key] = frontendChange.New
			}
			change.Frontends = append(change.Frontends, frontendChange)
		}
		sandbox.RequireNoError(t, table.apply(&change))
		var p model.Plan
		for _, f := range current {
			p.Frontends = append(p.Frontends, model.FrontendChange{New: f})
		}
		entryCount := 0
		sandbox.RequireNoError(t, bpf.ReadMap(entries, func(*serviceKey, *serviceValue) { entryCount++ }))
		if differences := sandbox.Must(table.verify(&p)); differences != nil || entryCount != table.entryCount || entryCount > capacity {
			t.Fatalf("step %d: %d entries, counted as %d; differences: %q", step, entryCount, table.entryCount, differences)
		}
		overflowCount += len(table.omitted)
	}
	if differences := sandbox.Must(table.verify(&model.Plan{})); len(differences) != table.entryCount || overflowCount == 0 {
		t.Errorf("verify found %d of %d unexpected entries, after %d overflows", len(differences), table.entryCount, overflowCount)
	}
}
