//go:build linux

package takeover

import (
	"os/exec"
	"testing"

	"sluice/internal/linux/testbed"
	"sluice/test/framework/sandbox"
	"sluice/test/framework/sluicebin"
)

func TestUninstallWaitsForAStartingKubeProxy(t *testing.T) {
	t.Parallel()
	c := newCluster(t)
	n, s := c.addNode(t, "nft"), c.addService(t, c.blue)
	paths := n.listPaths(s, testbed.TCP, testbed.UDP)
	sluice := n.startSluice(t, "")
	waitForBackend(t, c.blue, paths...)
	checkMarker := func() error { _, err := n.Run("ip6tables-nft", "-t", "nat", "-S", "SLUICE-SERVICES"); return err }
	sandbox.RequireNoError(t, testbed.WaitUntil(checkMarker))
	sandbox.RequireNoError(t, sluice.Stop())

	n.runShell(t, "nft 'add table ip outage; add chain ip outage out { type filter hook output priority 0; }; add rule ip outage out tcp dport 6443 drop'")
	n.startKubeProxy(t, "iptables")
	uninstall := sandbox.Must(n.Start(exec.Command(sluicebin.Path(), "uninstall")))
	waitForLog(t, uninstall, "Waiting for kube-proxy's first sync")
	waitForBackend(t, c.blue, paths...)

	n.runShell(t, "nft delete table ip outage")
	sandbox.RequireNoError(t, uninstall.Wait())
	n.expectNoRule(t, sluiceRules)
	waitForBackend(t, c.blue, paths...)
}
