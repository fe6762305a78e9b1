//go:build linux

package takeover

import (
	"syscall"
	"testing"

	"sluice/internal/linux/testbed"
	"sluice/test/framework/sandbox"
)

// TestSwapForTheRelay swaps to userspace mode and rolls back. Only the connections that the relay itself carries end with it.
func TestSwapForTheRelay(t *testing.T) {
	c := newCluster(t)
	for _, mode := range []string{"iptables", "nftables"} {
		t.Run(mode, func(t *testing.T) {
			n, s := c.addNode(t, "nft"), c.addService(t, c.blue)
			sluice := takeOver(t, n, s, n.startKubeProxy(t, mode), "userspace")
			stop := startLoad(t, pause, n.listPaths(s, testbed.TCP, testbed.UDP)...)
			sandbox.RequireNoError(t, sluice.Signal(syscall.SIGTERM))
			waitForLog(t, sluice, "Left new connections to the kernel")
			c.setBackend(t, s, c.blue)
			n.startKubeProxy(t, mode)
			waitForBackend(t, c.blue, n.listPaths(s, testbed.TCP)...)
			stop()
		})
	}
}
