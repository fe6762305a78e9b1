//go:build linux

package migration_test

import (
	"flag"
	"fmt"
	"os"
	"strings"
	"testing"

	"sluice/internal/agent/migration"
	"sluice/internal/linux/xtables"
	"sluice/internal/linux/xtables/xtablestest"
	"sluice/test/framework/sandbox"
)

var chains = flag.Int("chains", 2500, "how many endpoint chains kube-proxy has left")

func expectFound(t *testing.T, expected int) {
	t.Helper()
	if found, err := migration.Find(t.Context()); len(found) != expected || err != nil {
		t.Errorf("found %q, %v; expected %d entries", found, err, expected)
	}
}

func TestACleanNodeNeedsNoProcess(t *testing.T) {
	xtablestest.Isolate(t)
	xtablestest.Shell(t, xtables.Tool{Backend: xtables.NFT}, "ipt -N KUBE-FIREWALL; ipt -t nat -N KUBE-MARK-MASQ")
	dir := t.TempDir()
	sandbox.RequireNoError(t, os.WriteFile(dir+"/iptables-nft-restore", []byte("#!/bin/sh\nexit 1\n"), 0o700))
	sandbox.RequireNoError(t, os.Link(dir+"/iptables-nft-restore", dir+"/iptables-nft-save"))
	t.Setenv("PATH", dir)
	expectFound(t, 0)
	sandbox.RequireNoError(t, migration.Remove(t.Context(), migration.Options{KeepHostRules: true, Drain: true}))
}

func TestOnlyKubeProxyChainsAreDeleted(t *testing.T) {
	var script strings.Builder
	script.WriteString("*nat\n-N KUBE-SERVICES\n-N KUBE-MARK-MASQ\n-N KUBE-POSTROUTING\n-N KUBE-PORTALS-HOST\n" +
		"-A OUTPUT -j KUBE-SERVICES\n-A OUTPUT -j KUBE-PORTALS-HOST\n-A POSTROUTING -j KUBE-POSTROUTING\n")
	for i := range *chains {
		name := "KUBE-SEP-" + strings.Map(func(digit rune) rune { return digit - '0' + 'A' }, fmt.Sprintf("%016d", i))
		fmt.Fprintf(&script, "-N %s\n-A %[1]s -j KUBE-MARK-MASQ\n-A KUBE-SERVICES -j %[1]s\n", name)
	}
	file := t.TempDir() + "/rules"
	sandbox.RequireNoError(t, os.WriteFile(file, []byte(script.String()+"COMMIT\n"), 0o600))

	xtablestest.EachBackend(t, func(t *testing.T, tool xtables.Tool) {
		xtablestest.Shell(t, tool, tool.String()+"-restore <"+file+`
			for table in nat filter mangle; do ipt -t $table -N KUBE-PROXY-CANARY; done
			ipt -t nat -N KUBE-SVC-OF-ANOTHER; ipt -t nat -N KUBE-MARK-DROP
			ipt -N KUBE-FIREWALL; ipt -N KUBE-ROUTER-INPUT; ipt -N KUBE-FORWARD; ipt -A INPUT -j KUBE-FIREWALL; ipt -A FORWARD -j KUBE-FORWARD
			nft add table ip6 kube-proxy; nft add table ip6 kube-proxy-other`)
		expectFound(t, 4)
		sandbox.RequireNoError(t, migration.Remove(t.Context(), migration.Options{}))
		expectFound(t, 0)
		xtablestest.Expect(t, tool, "for table in nat filter mangle; do ipt -t $table -S; done | sed /^-P/d; nft list tables ip6",
			"-N KUBE-MARK-DROP", "-N KUBE-SVC-OF-ANOTHER", "-N KUBE-FIREWALL", "-N KUBE-ROUTER-INPUT", "-A INPUT -j KUBE-FIREWALL",
			"table ip6 kube-proxy-other")
	})
}

func TestAcceptsStayUntilTheyAreReplaced(t *testing.T) {
	xtablestest.EachBackend(t, func(t *testing.T, tool xtables.Tool) {
		xtablestest.Shell(t, tool, "ipt -N KUBE-FORWARD; ipt -A FORWARD -j KUBE-FORWARD; ipt -t nat -N KUBE-NODEPORTS")
		options := migration.Options{WaitForAccepts: true}
		if migration.Remove(t.Context(), options) == nil {
			t.Error("Remove called itself done")
		}
		xtablestest.Expect(t, tool, "{ ipt -S; ipt -t nat -S; } | sed /^-P/d", "-N KUBE-FORWARD", "-A FORWARD -j KUBE-FORWARD")
		xtablestest.Shell(t, tool, "ipt -N SLUICE-FORWARD")
		sandbox.RequireNoError(t, migration.Remove(t.Context(), options))
		expectFound(t, 0)
	})
}
