//go:build linux

package ipvs

import (
	"errors"
	"net/netip"
	"testing"

	"sluice/internal/linux/xtables"
	"sluice/internal/linux/xtables/xtablestest"
	"sluice/internal/model"
	"sluice/internal/netutil"
	"sluice/internal/planner/plannertest"
	"sluice/test/framework/sandbox"
)

func TestJumpsTakeThePositionOfKubeProxys(t *testing.T) {
	xtablestest.EachBackend(t, func(t *testing.T, tool xtables.Tool) {
		d := New(Options{MasqueradeBit: 14})
		defer d.Close()
		sandbox.Require(t, "ipset", d.probeSets())
		d.backend, d.desired = tool.Backend, newDesiredState(&model.Plan{Families: []netutil.IPFamily{netutil.IPv4}})
		xtablestest.AddKubeProxyJumps(t, tool)
		sandbox.RequireNoError(t, errors.Join(d.createSets(), d.writeRules(t.Context(), true)))
		xtablestest.ExpectJumpOrder(t, tool, chainEntry, chainMasquerade, chainGuard)

		xtablestest.Shell(t, tool, "ipt -t nat -D POSTROUTING "+masqueradeJump+"; ipt -t nat -I POSTROUTING "+masqueradeJump)
		sandbox.RequireNoError(t, d.moveMasqueradeJumps(t.Context()))
		xtablestest.ExpectJumpOrder(t, tool, chainEntry, chainMasquerade, chainGuard)
	})
}

// A rule that reads back in other words would be taken for drift in every sync period.
func TestRulesReadBackAsWritten(t *testing.T) {
	xtablestest.EachBackend(t, func(t *testing.T, tool xtables.Tool) {
		d := New(Options{MasqueradeBit: 14})
		defer d.Close()
		sandbox.Require(t, "ipset", d.probeSets())
		d.backend = tool.Backend
		everyone := [...]netip.Prefix{netip.MustParsePrefix("0.0.0.0/0"), netip.MustParsePrefix("::/0")}
		for _, pods := range []model.LocalTrafficDetector{{}, plannertest.Policy().LocalTraffic, {CIDRs: everyone}, {Interface: "cni0"}, {InterfacePrefix: "veth"}} {
			d.desired = newDesiredState(&model.Plan{Families: plannertest.Policy().Families, LocalTraffic: pods})
			sandbox.RequireNoError(t, d.createSets())
			sandbox.RequireNoError(t, d.writeRules(t.Context(), true))
			sandbox.RequireNoError(t, d.checkRules(t.Context()))
			sandbox.RequireNoError(t, d.checkSets())
		}
	})
}
