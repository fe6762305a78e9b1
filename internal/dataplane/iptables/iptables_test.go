//go:build linux

package iptables

import (
	"fmt"
	"math/rand/v2"
	"net/netip"
	"slices"
	"strings"
	"testing"
	"time"

	"pgregory.net/rapid"

	"sluice/internal/linux/xtables"
	"sluice/internal/linux/xtables/xtablestest"
	"sluice/internal/model"
	"sluice/internal/netutil"
	"sluice/internal/planner"
	"sluice/internal/planner/plannertest"
	"sluice/test/framework/sandbox"
)

func forEachBackend(t *testing.T, test func(*testing.T, *DataPlane, xtables.Tool)) {
	xtablestest.EachBackend(t, func(t *testing.T, tool xtables.Tool) {
		test(t, New(Options{MasqueradeBit: 14, Backend: tool.Backend}), tool)
	})
}

func newFrontend(address string, port uint16, backends int) *model.Frontend {
	addr := netip.MustParseAddr(address)
	action := model.ForwardingAction{Verdict: model.Reject}
	for i := range backends {
		backend := netip.MustParseAddr([...]string{"127.0.0.1", "fd00::1"}[netutil.GetIPFamily(addr)])
		action.Verdict, action.Backends = model.Forward, append(action.Backends, model.NewBackendSet(netip.AddrPortFrom(backend, uint16(i+1)))...)
	}
	return &model.Frontend{
		Key: netutil.Key{Addr: addr, Port: port, Protocol: netutil.UDP},
		ForwardingRule: &model.ForwardingRule{
			RuleID:  model.RuleID{Owner: model.PortName{Service: model.Name{Namespace: "ns", Name: "dns"}, Port: fmt.Sprint(address, "-", port)}, IPFamily: netutil.GetIPFamily(addr)},
			Actions: [...]model.ForwardingAction{action, action, action},
		},
	}
}

func newPlan(frontends ...*model.Frontend) *model.Plan {
	p := &model.Plan{Families: plannertest.Policy().Families, LocalTraffic: plannertest.Policy().LocalTraffic}
	for _, f := range frontends {
		p.Frontends = append(p.Frontends, model.FrontendChange{New: f})
	}
	return p
}

func newFrontends(count int) (frontends []*model.Frontend) {
	for i := range count {
		frontends = append(frontends, newFrontend(fmt.Sprintf("10.96.%d.%d", i/250, 1+i%250), 53, 3))
	}
	return frontends
}

func newChange(before, after *model.Frontend) *model.Change {
	return &model.Change{Frontends: []model.FrontendChange{{Old: before, New: after}}}
}

func expectInSync(t *testing.T, d *DataPlane, p *model.Plan) {
	t.Helper()
	if differences, err := d.Verify(t.Context(), p); err != nil || differences != nil {
		t.Fatalf("%v\n%s", err, strings.Join(differences, "\n"))
	}
	sandbox.RequireNoError(t, d.DetectDrift(t.Context()))
	for _, count := range d.RuleStats().Tables {
		actualCount, tool := 0, xtables.Tool{Family: count.Family, Backend: d.backend}
		for _, c := range sandbox.Must(tool.Save(t.Context(), xtables.Table(count.Table), func(name string) bool { return isOwnChain(name) && name != chainChecksum })) {
			actualCount += len(c.Rules)
		}
		if count.Total != actualCount {
			t.Errorf("the kernel holds %d rules, and the statistics say %+v", actualCount, count)
		}
	}
}

func TestChangesLeaveTheKernelAsAFreshStartWould(t *testing.T) {
	forEachBackend(t, func(outer *testing.T, d *DataPlane, _ xtables.Tool) {
		plannertest.Check(outer, 6, func(t *rapid.T) {
			planner := planner.New(plannertest.Policy())
			planner.HandleUpdate(plannertest.Start())
			for i, update := range rapid.SliceOfN(rapid.Custom(plannertest.Update), 12, 20).Draw(t, "history") {
				planner.HandleUpdate(update)
				if step := planner.ComputeDelta(); i == 3 { // over what the round before has left
					sandbox.Must(d.FullSync(outer.Context(), planner.BuildPlan()))
				} else if i > 3 {
					sandbox.RequireNoError(outer, d.PartialSync(outer.Context(), &step.Change))
				}
			}
			expectInSync(outer, d, planner.BuildPlan())
		})
	})
}

// drawKey draws keys that differ in every kind of digit.
func drawKey(random *rand.Rand) netutil.Key {
	addr := [...]string{"0.0.0.0", "::", "10.96.0.1", "10.96.%d.%d", "1%d.0.%d.1", "fd00:%d::%d"}[random.IntN(6)]
	if strings.Contains(addr, "%") {
		addr = fmt.Sprintf(addr, random.IntN(20), random.IntN(40))
	}
	return netutil.Key{
		Addr: netip.MustParseAddr(addr), Port: 1 + uint16(random.IntN(3)*30000+random.IntN(40)),
		Protocol: [...]netutil.Protocol{netutil.TCP, netutil.UDP, netutil.SCTP}[random.IntN(3)],
	}
}

func TestTreesGrowAndShrinkAsAFreshStartWouldBuildThem(t *testing.T) {
	forEachBackend(t, func(t *testing.T, d *DataPlane, _ xtables.Tool) {
		random := rand.New(rand.NewPCG(1, 2))
		sandbox.Must(d.FullSync(t.Context(), newPlan()))
		var live []*model.Frontend
		for _, size := range []int{30, 120, 900, 880, 200, 40, 0} {
			var c model.Change
			for ; len(live) > size; live = live[1:] {
				c.Frontends = append(c.Frontends, model.FrontendChange{Old: live[0]})
			}
			for len(live) < size {
				key := drawKey(random)
				if !slices.ContainsFunc(live, func(f *model.Frontend) bool { return f.Key == key }) {
					f := newFrontend(key.Addr.String(), key.Port, random.IntN(3))
					f.Protocol = key.Protocol
					live, c.Frontends = append(live, f), append(c.Frontends, model.FrontendChange{New: f})
				}
			}
			sandbox.RequireNoError(t, d.PartialSync(t.Context(), &c))
			expectInSync(t, d, newPlan(live...))
		}
	})
}

// newDeepestPlan has every chain that a frontend can have, under addresses that make the tree as deep as it gets.
func newDeepestPlan() *model.Plan {
	f := newFrontend("fd00::", 53, 2*maxGroupSize+1)
	f.Kind, f.HasSourceRanges, f.SourceRanges = model.LoadBalancerIP, true, []netip.Prefix{netip.MustParsePrefix("fd00::/16")}
	f.Actions[model.FromOutside] = model.ForwardingAction{Verdict: model.Drop}
	frontends := []*model.Frontend{f}
	for i := range 2 * 28 {
		addr := f.Addr.As16()
		addr[2+i/4] |= 1 << (i % 4 * 2)
		frontends = append(frontends, newFrontend(netip.AddrFrom16(addr).String(), 53, 1))
	}
	return newPlan(frontends...)
}

func TestTheDeepestChainsFit(t *testing.T) {
	forEachBackend(t, func(t *testing.T, d *DataPlane, _ xtables.Tool) {
		p := newDeepestPlan()
		sandbox.Must(d.FullSync(t.Context(), p))
		expectInSync(t, d, p)
		if depth := len(d.layouts[netutil.IPv6].nat.addresses.listChainsTo(p.Frontends[0].New.Key)); depth != maxTreeDepth {
			t.Errorf("the tree is %d deep", depth)
		}
	})
}

func TestWorkDoesNotGrowWithThePlan(t *testing.T) {
	frontends := newFrontends(20000)
	l := newLayout(newRuleOptions(netutil.IPv4, plannertest.Policy().LocalTraffic, Options{MasqueradeBit: 14}))
	l.buildFullSync(newPlan(frontends...))
	visitedCount := 0
	for _, c := range l.nat.addresses.listChainsTo(frontends[12345].Key) {
		visitedCount += len(c.rules)
	}
	if visitedCount > 4*maxLeafSize {
		t.Errorf("a packet can meet %d rules on its way to a frontend", visitedCount)
	}
	large, moved := newFrontend("10.97.0.1", 53, 5000), newFrontend("10.97.0.1", 53, 5000)
	moved.Actions[model.FromNode].Backends[77].AddrPort = netip.MustParseAddrPort("10.244.0.1:53")
	l.buildPartialSync(newChange(nil, large))
	for _, c := range []struct {
		*model.Change
		maxRuleCount int
	}{
		{newChange(frontends[7], newFrontend("10.96.0.8", 53, 4)), 4},
		{newChange(nil, newFrontend("10.96.0.255", 53, 3)), 3 + maxLeafSize},
		{newChange(frontends[99], nil), maxLeafSize},
		{newChange(large, moved), 3 * maxRulesPerSelection},
	} {
		written := 0
		for _, e := range l.buildPartialSync(c.Change) {
			written += e.buildCommands(xtables.NFT).rulesWritten
		}
		if written == 0 || written > c.maxRuleCount {
			t.Errorf("a change of %s writes %d rules, expected at most %d", c.Frontends[0].Key(), written, c.maxRuleCount)
		}
	}
}

func TestVerifyFindsAnyMissingOrAlteredRule(t *testing.T) {
	forEachBackend(t, func(t *testing.T, d *DataPlane, tool xtables.Tool) {
		f := newFrontend("203.0.113.1", 53, 2)
		f.Kind, f.AffinityTimeout, f.HasSourceRanges, f.SourceRanges = model.LoadBalancerIP, time.Hour, true, []netip.Prefix{netip.MustParsePrefix("10.0.0.0/8")}
		f.Actions[model.FromNode].Masquerade, f.Actions[model.FromOutside] = true, model.ForwardingAction{Verdict: model.Drop}
		p := newPlan(f)
		p.Families, p.LocalTraffic = p.Families[:1], model.LocalTrafficDetector{InterfacePrefix: "veth"}
		sandbox.Must(d.FullSync(t.Context(), p))
		expectInSync(t, d, p)
		for _, table := range tables {
			for name, c := range sandbox.Must(tool.Save(t.Context(), table, func(name string) bool { return name != chainChecksum })) {
				for i, r := range c.Rules {
					xtablestest.Shell(t, tool, fmt.Sprintf([...]string{"ipt -t %s -D %s %d", "ipt -t %s -R %s %d -j RETURN"}[i%2], table, name, i+1))
					all, one := sandbox.Must(d.Verify(t.Context(), p)), sandbox.Must(d.VerifyFrontend(t.Context(), f))
					if !strings.Contains(strings.Join(all, "\n"), string(r)) || !slices.Equal(all, one) {
						t.Errorf("without %s in %s, Verify says %q and VerifyFrontend %q", r, name, all, one)
					}
					var repair xtables.Script
					repair.Table(table).Insert(name, i, r)
					if i%2 == 1 {
						xtablestest.Shell(t, tool, fmt.Sprintf("ipt -t %s -D %s %d", table, name, i+1))
					}
					sandbox.RequireNoError(t, tool.Restore(t.Context(), &repair))
				}
			}
		}
		expectInSync(t, d, p)
	})
}

func TestDriftIsFoundAndRepaired(t *testing.T) {
	forEachBackend(t, func(t *testing.T, d *DataPlane, tool xtables.Tool) {
		p := newPlan(newFrontends(40)...)
		sandbox.Must(d.FullSync(t.Context(), p))
		xtablestest.Shell(t, tool, "ipt -t nat -N OTHER; ipt -t nat -I PREROUTING -j OTHER")
		for _, drift := range []string{
			"ipt -t nat -D OUTPUT 1", "ipt -F FORWARD", "ipt -t nat -F " + chainAddresses, "ipt -t nat -F; ipt -t nat -X",
			"ipt -t nat -N " + chainPrefix + "STRAY; ipt -t nat -I " + chainTranslate + " -j " + chainPrefix + "STRAY",
		} {
			expectInSync(t, d, p)
			xtablestest.Shell(t, tool, drift)
			if d.DetectDrift(t.Context()) == nil {
				t.Errorf("DetectDrift misses %s", drift)
			}
			sandbox.Must(d.FullSync(t.Context(), p))
		}
		expectInSync(t, d, p)
	})
}

const listOwn = "(ipt -S -t nat; ipt -S) 2>&1 | sed -n /SLUICE/p"

func TestAStartFindsOrphansAndRemoveLeavesNothing(t *testing.T) {
	forEachBackend(t, func(t *testing.T, d *DataPlane, tool xtables.Tool) {
		frontends := append(newFrontends(40), newFrontend("::", 30000, 1))
		sandbox.Must(d.FullSync(t.Context(), newPlan(frontends...)))
		orphans := sandbox.Must(New(d.options).FullSync(t.Context(), newPlan(frontends[1:40]...)))
		slices.SortFunc(orphans, netutil.Key.Compare)
		if !slices.Equal(orphans, []netutil.Key{frontends[0].Key, frontends[40].Key}) {
			t.Errorf("got the orphans %v", orphans)
		}

		other := xtables.Tool{Backend: map[xtables.Backend]xtables.Backend{xtables.NFT: xtables.Legacy, xtables.Legacy: xtables.NFT}[tool.Backend]}
		sandbox.Must(New(Options{Backend: other.Backend}).FullSync(t.Context(), newPlan(frontends...)))
		xtablestest.Expect(t, tool, listOwn)
		sandbox.RequireNoError(t, d.Remove(t.Context()))
		xtablestest.Expect(t, other, listOwn)
	})
}
