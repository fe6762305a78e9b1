//go:build linux

package nftables

import (
	"fmt"
	"net/netip"
	"os/exec"
	"slices"
	"strings"
	"testing"
	"time"

	"pgregory.net/rapid"

	"sluice/internal/dataplane"
	"sluice/internal/linux/nft"
	"sluice/internal/model"
	"sluice/internal/netutil"
	"sluice/internal/planner"
	"sluice/internal/planner/plannertest"
	"sluice/test/framework/sandbox"
)

func newTestDataPlane(table string) (*DataPlane, chan struct{}) {
	driftEvents := make(chan struct{}, 1)
	return New(Options{Table: table, MasqueradeBit: 14, LocalhostNodePorts: [...]bool{true, true}, OnDrift: func() { driftEvents <- struct{}{} }}), driftEvents
}

func runNFT(t *testing.T, script string, flags ...string) string {
	t.Helper()
	_, err := exec.LookPath("nft")
	sandbox.Require(t, "nft", err)
	cmd := exec.Command("nft", append(flags, "-f", "-")...)
	cmd.Stdin = strings.NewReader(script)
	out, err := cmd.CombinedOutput()
	if err != nil {
		t.Fatalf("nft: %v\n%s", err, out)
	}
	return string(out)
}

// readElements reads the kernel's elements, with each template and group ID replaced by what it stands for.
func readElements(t rapid.TB, d *DataPlane) (lines []string) {
	for _, r := range d.rulesets {
		templates, groups := map[string]string{}, map[string]string{}
		for template, entry := range r.templates.entries {
			templates[string(nft.Number(entry.id))] = fmt.Sprintf("%+v", template)
		}
		for ruleID, list := range r.groups.byRuleID {
			for _, g := range list {
				groups[string(nft.Number(g.id))] = fmt.Sprintf("%+v", ruleID)
			}
		}
		for _, set := range slices.DeleteFunc(slices.Clone(r.sets), func(set *nft.Set) bool { return set.Verdicts }) {
			name, _, _ := strings.Cut(set.Name, generationSeparator)
			err := d.conn.Elements(set, func(key, value []byte) {
				keyText, valueText := fmt.Sprintf("%x", key), fmt.Sprintf("%x", value)
				switch {
				case set == r.shared.frontends:
					valueText = groups[string(value)]
				case set == r.shared.templates:
					keyText, valueText = groups[string(key)], templates[string(value)]
				case strings.HasPrefix(name, r.shared.prefix):
					keyText = fmt.Sprintf("%s %x", groups[string(key[:4])], key[4:])
				case set == r.addresses.templates || set == r.nodePorts.templates || set == r.ranges.templates:
					valueText = templates[string(value)]
				}
				lines = append(lines, fmt.Sprintln(r.table.Family, name, keyText, valueText))
			})
			if err != nil {
				t.Fatal(err)
			}
		}
	}
	slices.Sort(lines)
	return lines
}

func TestChangesLeaveTheKernelAsAFreshStartWould(t *testing.T) {
	sandbox.Isolated(t, func(outer *testing.T) {
		stepwise, _ := newTestDataPlane("stepwise")
		fresh, _ := newTestDataPlane("fresh")
		plannertest.Check(outer, 25, func(t *rapid.T) {
			must := func(_ []netutil.Key, err error) {
				if err != nil {
					t.Fatal(err)
				}
			}
			planner := planner.New(plannertest.Policy())
			must(stepwise.FullSync(outer.Context(), planner.BuildPlan()))
			empty := readElements(t, stepwise)
			apply := func(update model.Update) {
				planner.HandleUpdate(update)
				must(nil, stepwise.PartialSync(outer.Context(), new(planner.ComputeDelta().Change)))
			}
			for _, update := range rapid.SliceOfN(rapid.Custom(plannertest.Update), 10, 30).Draw(t, "history") {
				apply(update)
			}
			if differences, err := stepwise.Verify(outer.Context(), planner.BuildPlan()); err != nil || differences != nil {
				t.Fatal(err, differences)
			}
			must(fresh.FullSync(outer.Context(), planner.BuildPlan()))
			if got, expected := readElements(t, stepwise), readElements(t, fresh); !slices.Equal(got, expected) {
				t.Fatalf("step by step:\n%s\nfresh:\n%s", strings.Join(got, "\n"), strings.Join(expected, "\n"))
			}
			apply(plannertest.Start())
			if got := readElements(t, stepwise); !slices.Equal(got, empty) {
				t.Fatalf("left after deleting everything:\n%s", strings.Join(got, "\n"))
			}
			must(nil, stepwise.DetectDrift(outer.Context()))
			must(nil, stepwise.CollectGarbage(outer.Context()))
		})
	})
}

func newFrontend(address string, backends int) *model.Frontend {
	addr := netip.MustParseAddr(address)
	action := model.ForwardingAction{Verdict: model.Reject}
	for i := range backends {
		action.Verdict, action.Backends = model.Forward, append(action.Backends, model.NewBackendSet(netip.AddrPortFrom(addr.Next(), uint16(i+1)))...)
	}
	return &model.Frontend{
		Key: netutil.Key{Addr: addr, Port: 53, Protocol: netutil.UDP},
		ForwardingRule: &model.ForwardingRule{
			RuleID:  model.RuleID{Owner: model.PortName{Service: model.Name{Namespace: "ns", Name: "dns"}}, IPFamily: netutil.GetIPFamily(addr)},
			Actions: [...]model.ForwardingAction{action, action, action},
		},
	}
}

// newPlanWithAllRuleKinds is a plan that uses all that the data plane can write.
func newPlanWithAllRuleKinds() *model.Plan {
	policy := plannertest.Policy()
	p := &model.Plan{Families: policy.Families, LocalTraffic: policy.LocalTraffic}
	var shared []model.FrontendChange
	for _, address := range []string{"10.96.0.1", "fd00:96::1", "0.0.0.0", "::"} {
		f := newFrontend(address, 3)
		f.AffinityTimeout, f.HasSourceRanges, f.SourceRanges = time.Hour, true, []netip.Prefix{sandbox.Must(f.Addr.Prefix(21))}
		f.Actions[model.FromNode].Masquerade = true
		f.Actions[model.FromOutside].Backends = f.Actions[model.FromOutside].Backends[:1]
		refused := newFrontend(address, 0)
		refused.Port++
		p.Frontends = append(p.Frontends, model.FrontendChange{New: f}, model.FrontendChange{New: refused})
		if !f.IsNodePort() {
			external := f.Clone()
			external.Kind, external.Class, external.AffinityTimeout, external.Port = model.LoadBalancerIP, model.RestrictedRule, 0, 55
			shared = append(append(shared, model.FrontendChange{New: external}), newBalancedFrontends(f)...)
			p.NodePortRanges.Added = append(p.NodePortRanges.Added, sandbox.Must(f.Addr.Prefix(8)))
			p.ClusterIPs.Added = append(p.ClusterIPs.Added, f.Addr)
			p.ServiceRanges.Added = append(p.ServiceRanges.Added, f.SourceRanges...)
		}
	}
	p.Frontends = append(p.Frontends, shared...)
	return p
}

// newBalancedFrontends returns a port range, a rejecting one, and a frontend for each hash key.
func newBalancedFrontends(base *model.Frontend) (changes []model.FrontendChange) {
	portRange, rejecting, bySource, byFlow := base.Clone(), newFrontend(base.Addr.String(), 0), base.Clone(), base.Clone()
	portRange.Port, portRange.LastPort, portRange.HasRanges = 1000, 2000, true
	for client := range portRange.Actions {
		portRange.Actions[client].Backends = model.NewBackendSet(netip.AddrPortFrom(base.Addr.Next(), 0))
	}
	rejecting.Port, rejecting.LastPort, rejecting.HasRanges = 2001, 65535, true
	bySource.Port, bySource.Algorithm = 56, model.ConsistentHash
	byFlow.Port, byFlow.Algorithm, byFlow.HashKey = 57, model.ConsistentHash, model.HashFlow
	for _, f := range []*model.Frontend{portRange, rejecting, bySource, byFlow} {
		changes = append(changes, model.FrontendChange{New: f})
	}
	return changes
}

func TestNFTPrintsTheTablesAndReadsThemBack(t *testing.T) {
	sandbox.Isolated(t, func(t *testing.T) {
		d, _ := newTestDataPlane("sluice")
		p := newPlanWithAllRuleKinds()
		sandbox.Must(d.FullSync(t.Context(), p))
		printed := runNFT(t, "list ruleset")
		for _, expected := range []string{`10.96.0.1 . udp . 53 comment "ns/dns"`, "fd00:96::1 . udp . 53 . 2 : fd00:96::2 . 3"} {
			if !strings.Contains(printed, expected) {
				t.Errorf("no %s in:\n%s", expected, printed)
			}
		}

		// nft 1.0.6 cannot compile an update of a map whose key is longer than 16 bytes.
		for _, frontendChange := range p.Frontends {
			if frontendChange.New.Family() == netutil.IPv6 {
				frontendChange.New.AffinityTimeout = 0
			}
		}
		sandbox.Must(d.FullSync(t.Context(), p))
		before := readElements(t, d)
		runNFT(t, "flush ruleset\n"+runNFT(t, "list ruleset"))
		if !slices.Equal(readElements(t, d), before) {
			t.Error("the restored elements differ")
		}
	})
}

func TestDriftIsReportedAndRepaired(t *testing.T) {
	sandbox.Isolated(t, func(t *testing.T) {
		for _, drift := range []string{
			"flush ruleset",
			"flush table ip6 sluice",
			"add table ip sluice { flags dormant; }",
			"delete element ip sluice backends.1 { 10.96.0.1 . udp . 53 . 1 }",
			"add chain ip sluice junk; add set ip sluice junk { type mark; }\n" +
				"add rule ip sluice junk mark @junk tcp dport { 1, 2 } drop; insert rule ip sluice forward.1 jump junk",
			"delete table ip sluice; add table ip sluice; add set ip sluice affinity { type mark; }",
		} {
			d, driftEvents := newTestDataPlane("sluice")
			sandbox.Must(d.FullSync(t.Context(), newPlanWithAllRuleKinds()))
			expected := readElements(t, d)
			runNFT(t, "add table ip neighbour")
			sandbox.RequireNoError(t, d.DetectDrift(t.Context()))

			runNFT(t, drift)
			<-driftEvents
			if d.DetectDrift(t.Context()) == nil {
				t.Errorf("%s: not noticed", drift)
			}
			sandbox.Must(d.FullSync(t.Context(), newPlanWithAllRuleKinds()))
			sandbox.RequireNoError(t, d.DetectDrift(t.Context()))
			if ruleset := runNFT(t, "list ruleset"); !slices.Equal(readElements(t, d), expected) ||
				strings.Contains(ruleset, "junk") || strings.Contains(ruleset, "dormant") || strings.Count(ruleset, "chain masquerade-postrouting") != 2 {
				t.Errorf("%s: repaired to\n%s", drift, ruleset)
			}
			sandbox.RequireNoError(t, d.Remove(t.Context()))
			sandbox.RequireNoError(t, d.Close())
		}
	})
}

func TestFullSyncReturnsRemovedUDPFrontends(t *testing.T) {
	sandbox.Isolated(t, func(t *testing.T) {
		first, _ := newTestDataPlane("sluice")
		p := newPlanWithAllRuleKinds()
		sandbox.Must(first.FullSync(t.Context(), p))
		sandbox.RequireNoError(t, first.Close())

		expected := []netutil.Key{p.Frontends[0].Key(), p.Frontends[8].Key(), p.Frontends[9].Key(), p.Frontends[7].Key()}
		p.Frontends = append(p.Frontends[1:7], p.Frontends[10:]...)
		second, _ := newTestDataPlane("sluice")
		got := sandbox.Must(second.FullSync(t.Context(), p))
		slices.SortFunc(got, netutil.Key.Compare)
		if !slices.Equal(got, expected) {
			t.Errorf("got %v, expected %v", got, expected)
		}
	})
}

func TestUnusedTemplatesArePruned(t *testing.T) {
	sandbox.Isolated(t, func(t *testing.T) {
		d, _ := newTestDataPlane("sluice")
		sandbox.Must(d.FullSync(t.Context(), &model.Plan{Families: []netutil.IPFamily{netutil.IPv4}}))
		var old *model.Frontend
		for backends := range 3 * maxIdleEntries {
			next := newFrontend("10.96.0.1", backends)
			sandbox.RequireNoError(t, d.PartialSync(t.Context(), &model.Change{Frontends: []model.FrontendChange{{Old: old, New: next}}}))
			old = next
			if backends%32 > 1 { // the list moves to another map after 32
				continue
			}
			fullPlan := &model.Plan{Families: []netutil.IPFamily{netutil.IPv4}, Change: model.Change{Frontends: []model.FrontendChange{{New: next}}}}
			if differences := sandbox.Must(d.Verify(t.Context(), fullPlan)); differences != nil {
				t.Fatalf("with %d backends: %q", backends, differences)
			}
		}
		if chains := sandbox.Must(d.conn.Chains(nft.TableOf("sluice", netutil.IPv4))); len(chains) > 3*maxIdleEntries {
			t.Errorf("%d chains", len(chains))
		}
	})
}

func TestProbeLeavesNothing(t *testing.T) {
	sandbox.Isolated(t, func(t *testing.T) {
		d, _ := newTestDataPlane("sluice")
		sandbox.RequireNoError(t, dataplane.JoinUnmet(d.CheckPrerequisites(t.Context()), netutil.IPv6))
		if left := runNFT(t, "list ruleset"); left != "" {
			t.Error(left)
		}
	})
}

func TestPortsWithOneHashGetTheirOwnIDs(t *testing.T) {
	ids, f := newServicePortIDs(), newFrontend("10.96.0.1", 1)
	f.AffinityTimeout = time.Hour
	hash := hashPortName(f.Owner)
	ids.used[hash] = true
	ids.addUsers(f.Owner, +1)
	if id := ids.getID(f.ForwardingRule); id == hash || id == 0 {
		t.Errorf("got %d, which is in use", id)
	}
}
