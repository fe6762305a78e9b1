//go:build linux

package takeover

import (
	"fmt"
	"testing"
	"time"

	"sluice/internal/linux/testbed"
	"sluice/test/framework/apiserver"
	"sluice/test/framework/sandbox"
)

// waitForFailure waits until no path reaches a backend.
func waitForFailure(t *testing.T, paths ...path) {
	t.Helper()
	for _, p := range paths {
		sandbox.RequireNoError(t, testbed.WaitUntil(func() error {
			if reply, err := p.from.Request(p.to, 250*time.Millisecond); err == nil {
				return fmt.Errorf("%s to %s: %s answered", p.from.Name, p.to, reply.Server)
			}
			return nil
		}))
	}
}

func TestRollbackFromNFTables(t *testing.T) {
	c := newCluster(t)
	for _, test := range []struct{ backend, sluiceMode, kubeProxyMode string }{
		{"nft", "", "iptables"},
		{"legacy", "", "iptables"},
		{"nft", "", "nftables"},
		{"nft", "nftables", "nftables"},
		{"nft", "nftables", "iptables"},
	} {
		t.Run(fmt.Sprintf("%+v", test), func(t *testing.T) {
			n := c.addNode(t, test.backend)
			n.runShell(t, "ipt -t mangle -N KUBE-IPTABLES-HINT")
			rollBackAndReturn(t, n, test.sluiceMode, test.kubeProxyMode)
		})
	}
}

// rollBackAndReturn checks that Sluice's rules decide nothing once kube-proxy has synced, and again all when Sluice returns.
func rollBackAndReturn(t *testing.T, n node, sluiceMode, kubeProxyMode string) {
	c := n.cluster
	stable, deleted := c.addService(t, c.blue), c.addService(t, c.blue)
	stablePaths, deletedPaths := n.listPaths(stable, testbed.TCP), n.listPaths(deleted, testbed.TCP)
	sluice := n.startSluice(t, sluiceMode)
	waitForBackend(t, c.blue, append(deletedPaths, stablePaths...)...)
	n.waitForCount(t, "ipt -t nat -S OUTPUT", "-j SLUICE-SERVICES", 2)
	connections, stop := holdConnections(t, c.blue, stablePaths...), startLoad(t, 3*pause, stablePaths...)
	sluice.Kill()

	sandbox.RequireNoError(t, c.api.Delete(apiserver.Services+"/"+deleted.name))
	kubeProxy := n.startKubeProxy(t, kubeProxyMode)
	waitForBackend(t, c.green, n.listPaths(c.addService(t, c.green), testbed.TCP)...)
	waitForFailure(t, deletedPaths[0], deletedPaths[2], deletedPaths[3], deletedPaths[5])
	if kubeProxyMode == "nftables" { // a firewall reload, which removes the markers, does not revive the rules
		n.runShell(t, "ipt -t nat -F")
		waitForFailure(t, deletedPaths[2], deletedPaths[5])
	}

	_ = kubeProxy.Stop() // it exits with the signal's status
	waitForLog(t, n.startSluice(t, sluiceMode), tookOver)
	waitForBackend(t, c.green, n.listPaths(c.addService(t, c.green), testbed.TCP)...)
	stop()
	connections.expectBackend(t, c.blue)
}
