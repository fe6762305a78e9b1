//go:build linux

package hostfirewall_test

import (
	"testing"

	"sluice/internal/dataplane/hostfirewall"
	"sluice/internal/linux/xtables"
	"sluice/internal/linux/xtables/xtablestest"
	"sluice/test/framework/sandbox"
)

func TestIPVSProbeIsRemovedUnlessKubeProxyHasOverwrittenIt(t *testing.T) {
	xtablestest.EachBackend(t, func(t *testing.T, tool xtables.Tool) {
		const listProbe = "ipt -t nat -S 2>&1 | awk '$2 == \"KUBE-NODE-PORT\" {print $1}'"
		ipvs, iptables := hostfirewall.Options{MasqueradeBit: 14, Translator: hostfirewall.IPVS}, hostfirewall.Options{MasqueradeBit: 14, Translator: hostfirewall.IPTables}
		xtablestest.Shell(t, tool, hint+":")
		startFirewall(t, ipvs)
		xtablestest.Expect(t, tool, listProbe, "-N", "-A")
		startFirewall(t, iptables)
		xtablestest.Expect(t, tool, listProbe)
		sandbox.RequireNoError(t, startFirewall(t, ipvs).Remove(t.Context()))
		xtablestest.Expect(t, tool, listProbe)

		rules := startFirewall(t, ipvs)
		xtablestest.Shell(t, tool, "ipt -t nat -R KUBE-NODE-PORT 1 -j RETURN")
		sandbox.RequireNoError(t, rules.Remove(t.Context()))
		xtablestest.Expect(t, tool, listProbe, "-N", "-A")
	})
}
