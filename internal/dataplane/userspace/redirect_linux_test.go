package userspace

import (
	"context"
	"errors"
	"net/netip"
	"os/exec"
	"slices"
	"strings"
	"testing"

	"pgregory.net/rapid"

	"sluice/internal/dataplane/nftables"
	"sluice/internal/netutil"
	"sluice/internal/planner"
	"sluice/internal/planner/plannertest"
	"sluice/test/framework/sandbox"
)

func newRedirectingDataPlane() *DataPlane {
	kernel := nftables.New(nftables.Options{Table: "sluice", OnDrift: func() {}})
	d := New(Options{Redirectors: []Redirector{{kernel, "nftables"}}})
	d.Init(context.Background())
	return d
}

func runShell(t *testing.T, script string) {
	t.Helper()
	if output, err := exec.Command("sh", "-ec", script).CombinedOutput(); err != nil {
		t.Fatalf("%s: %v\n%s", script, err, output)
	}
}

func TestChangesAddUpToThePlan(t *testing.T) {
	sandbox.Isolated(t, func(t *testing.T) {
		captureLog(t)
		plannertest.Check(t, 10, func(rt *rapid.T) {
			d := newRedirectingDataPlane()
			defer d.Close()
			planner := planner.New(plannertest.Policy())
			planner.HandleUpdate(plannertest.Start())
			planner.ComputeDelta()
			must(d.FullSync(t.Context(), planner.BuildPlan()))
			for range 15 {
				planner.HandleUpdate(plannertest.Update(rt))
				step := planner.ComputeDelta()
				var err error
				if step.FullSync || rapid.IntRange(0, 9).Draw(rt, "replace") == 7 {
					_, err = d.FullSync(t.Context(), planner.BuildPlan())
				} else {
					err = d.PartialSync(t.Context(), &step.Change)
				}
				differences, verifyErr := d.Verify(t.Context(), planner.BuildPlan())
				differences = slices.DeleteFunc(differences, func(line string) bool { return strings.Contains(line, "SCTP") })
				if err = errors.Join(err, verifyErr); err != nil || len(differences) > 0 {
					rt.Fatal(err, differences)
				}
			}
		})
	})
}

func TestInspectingRedirects(t *testing.T) {
	sandbox.Isolated(t, func(t *testing.T) {
		runShell(t, "ip link add eth0 up type veth; ip link set veth0 up; ip address add 192.0.2.1/24 dev eth0")
		served, empty := netip.MustParseAddrPort("192.0.2.7:80"), netip.MustParseAddrPort("192.0.2.8:80")
		a, b := startBackend(t, "a"), startBackend(t, "b")
		web := newFrontend(served, a, b)
		p := newPlan(web, newFrontend(empty))
		p.Families = []netutil.IPFamily{netutil.IPv4}
		d := newRedirectingDataPlane()
		defer d.Close()
		must(d.FullSync(t.Context(), p))
		expectEqual(t, request(served)+request(served)+request(served)+request(empty), "aba")

		connections, rejections := map[netip.AddrPort]uint64{}, uint64(0)
		for _, count := range must(d.ReadCounters(t.Context())).Counts {
			connections[count.Backend] += count.Connections
			rejections += count.Rejections
		}
		expectEqual(t, [...]uint64{connections[a], connections[b], connections[netip.AddrPort{}], rejections}, [...]uint64{2, 1, 0, 1})

		expectEqual(t, len(must(d.Verify(t.Context(), p))), 0)
		expectEqual(t, len(must(d.VerifyFrontend(t.Context(), newFrontend(served, a)))), 1)
		runShell(t, "nft delete element ip sluice frontends.1 { 192.0.2.7 . tcp . 80 }")
		expectEqual(t, len(must(d.Verify(t.Context(), p))), 1)
		expectEqual(t, len(must(d.VerifyFrontend(t.Context(), web))), 1)
	})
}
