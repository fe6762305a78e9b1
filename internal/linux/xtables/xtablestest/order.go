//go:build linux

package xtablestest

import (
	"testing"

	"sluice/internal/linux/xtables"
)

// AddKubeProxyJumps writes jumps like kube-proxy's, each between a rule that another program inserted and one that it appended.
func AddKubeProxyJumps(t *testing.T, tool xtables.Tool) {
	t.Helper()
	Shell(t, tool, `for table in nat filter; do
			for chain in INSERTED APPENDED KUBE-SERVICES KUBE-POSTROUTING KUBE-PROXY-FIREWALL; do ipt -t $table -N $chain; done
		done
		add() { for target in INSERTED $3 APPENDED; do ipt -t $1 -A $2 -j $target; done; }
		add nat PREROUTING KUBE-SERVICES; add nat POSTROUTING KUBE-POSTROUTING; add filter INPUT KUBE-PROXY-FIREWALL`)
}

// ExpectJumpOrder fails the test unless the jumps to a mode's three chains are adjacent to those of AddKubeProxyJumps.
func ExpectJumpOrder(t *testing.T, tool xtables.Tool, translateChain, masqueradeChain, filterChain string) {
	t.Helper()
	Expect(t, tool, `{ ipt -t nat -S PREROUTING; ipt -t nat -S POSTROUTING; ipt -S INPUT; } 2>&1 | sed -n 's/.* -j //p'`,
		"INSERTED", "KUBE-SERVICES", translateChain, "APPENDED",
		"INSERTED", masqueradeChain, "KUBE-POSTROUTING", "APPENDED",
		"INSERTED", filterChain, "KUBE-PROXY-FIREWALL", "APPENDED")
}
