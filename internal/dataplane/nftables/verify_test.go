//go:build linux

package nftables

import (
	"cmp"
	"fmt"
	"net"
	"net/netip"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"sluice/internal/dataplane"
	"sluice/internal/linux/testbed"
	"sluice/internal/model"
	"sluice/internal/netutil"
	"sluice/test/framework/sandbox"
)

func TestVerifyNamesASingleDifference(t *testing.T) {
	sandbox.Isolated(t, func(t *testing.T) {
		const key = "10.96.0.1 . udp . 53"
		handle := regexp.MustCompile(`masquerade.* # handle (\d+)\n\t}`)
		for _, c := range []struct {
			drift, expected string
			onPath          bool // of the first frontend
		}{
			{"delete element ip sluice backends.1 { " + key + " . 1 }", "backends.1 lacks " + key + " . 1 : 10.96.0.2 . 2", true},
			{"delete element ip sluice backends.1 { " + key + " . 1 }; add element ip sluice backends.1 { " + key + " . 1 : 10.0.0.9 . 9 }",
				"backends.1 has " + key + " . 1 : 10.0.0.9 . 9, not", true},
			{"add element ip6 sluice cluster-ips.1 { fd00::9 }", "cluster-ips.1 has fd00::9, which does not belong", false},
			{"delete rule ip sluice masquerade-postrouting.1 handle HANDLE", "chain masquerade-postrouting.1 has 0 rules, not 1", true},
			{"replace rule ip sluice masquerade-postrouting.1 handle HANDLE accept", "rule 1 of chain masquerade-postrouting.1 is altered", true},
			{"flush chain ip sluice unassigned.1; add rule ip sluice unassigned.1 ip daddr 10.96.8.0/21 fib daddr type != local drop",
				"rule 1 of chain unassigned.1 is altered", true},
			{"add chain ip sluice dnat-output.1 { policy drop; }", "another hook or policy", true},
			{"add chain ip sluice junk", `chain "junk" does not belong`, false},
			{"add table ip sluice { flags dormant; }", "dormant", true},
		} {
			d, _ := newTestDataPlane("sluice")
			p := newPlanWithAllRuleKinds()
			sandbox.Must(d.FullSync(t.Context(), p))
			if found := sandbox.Must(d.Verify(t.Context(), p)); found != nil {
				t.Fatalf("before any drift: %q", found)
			}
			runNFT(t, strings.ReplaceAll(c.drift, "HANDLE", handle.FindStringSubmatch(runNFT(t, "list chain ip sluice masquerade-postrouting.1", "--handle"))[1]))
			found := sandbox.Must(d.Verify(t.Context(), p))
			if len(found) != 1 || !strings.Contains(found[0], c.expected) {
				t.Errorf("%s: got %q, expected %q", c.drift, found, c.expected)
			}
			if one := sandbox.Must(d.VerifyFrontend(t.Context(), p.Frontends[0].New)); slices.Equal(one, found) != c.onPath {
				t.Errorf("%s: the frontend's differences are %q", c.drift, one)
			}
			sandbox.RequireNoError(t, d.Close())
			sandbox.RequireNoError(t, d.Remove(t.Context()))
		}
	})
}

func TestCountersOutliveAChangeButNotIdlenessOrTheirFrontend(t *testing.T) {
	sandbox.Isolated(t, func(t *testing.T) {
		d, _ := newTestDataPlane("sluice")
		one, none := newFrontend("127.0.0.8", 1), newFrontend("127.0.0.8", 0)
		sandbox.Must(d.FullSync(t.Context(), &model.Plan{Families: []netutil.IPFamily{netutil.IPv4}}))
		baseline := runNFT(t, "list ruleset")
		sandbox.RequireNoError(t, d.PartialSync(t.Context(), &model.Change{Frontends: []model.FrontendChange{{New: one}}}))
		send := func(flows int) {
			for i := range flows {
				from := &net.UDPAddr{Port: 1000*flows + i}
				conn := sandbox.Must(net.DialUDP("udp", from, net.UDPAddrFromAddrPort(netip.AddrPortFrom(one.Addr, one.Port))))
				_, _ = conn.Write(nil) // a rejection fails it
				sandbox.RequireNoError(t, conn.Close())
			}
		}
		send(3)
		sandbox.RequireNoError(t, d.PartialSync(t.Context(), &model.Change{Frontends: []model.FrontendChange{{Old: one, New: none}}}))
		send(2)
		expected := []dataplane.Count{{Key: one.Key, Backend: one.Actions[0].Backends[0].AddrPort, Connections: 3}, {Key: one.Key, Rejections: 2}}
		got := sandbox.Must(d.ReadCounters(t.Context())).Counts
		slices.SortFunc(got, func(a, b dataplane.Count) int { return cmp.Compare(a.Rejections, b.Rejections) })
		if !slices.Equal(got, expected) {
			t.Errorf("got %s, expected %s", fmt.Sprint(got), fmt.Sprint(expected))
		}

		if got := sandbox.Must(d.counters.Load().read(time.Now().Add(counterIdleTimeout))).Counts; got != nil {
			t.Errorf("idle counters stay: %v", got)
		}

		send(4)
		sandbox.RequireNoError(t, d.PartialSync(t.Context(), &model.Change{Frontends: []model.FrontendChange{{Old: none}}}))
		sandbox.RequireNoError(t, d.CollectGarbage(t.Context()))
		sandbox.RequireNoError(t, testbed.WaitUntil(func() error {
			if ruleset := runNFT(t, "list ruleset"); ruleset != baseline {
				return fmt.Errorf("with the frontend deleted, there is\n%s", ruleset)
			}
			return nil
		}))
		sandbox.RequireNoError(t, d.DetectDrift(t.Context()))
	})
}
