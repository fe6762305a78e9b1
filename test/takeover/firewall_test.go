//go:build linux

package takeover

import (
	"testing"

	"sluice/internal/linux/testbed"
	"sluice/test/framework/sandbox"
)

// testLateFirewall brings up a node's first firewall while no Sluice runs. Not one packet may be lost,
// so the accepts must be in place before there is any need of them.
func testLateFirewall(t *testing.T, c *cluster) {
	s := c.addService(t, c.blue)
	for _, firewall := range []string{"-P FORWARD DROP", "-A FORWARD -j DROP", "-A FORWARD -j REJECT"} {
		t.Run(firewall, func(t *testing.T) {
			n := c.addNode(t, "nft")
			sluice := n.startSluice(t, "")
			n.waitForCount(t, "ipt -S", "-j SLUICE-HEALTH", 2)
			paths := n.listPaths(s, testbed.TCP, testbed.UDP)
			waitForBackend(t, c.blue, paths...)
			connections := holdConnections(t, c.blue, paths...)
			sandbox.RequireNoError(t, sluice.Stop())

			n.runShell(t, "ipt "+firewall)
			connections.expectBackend(t, c.blue)
			for _, f := range testbed.Families {
				holdConnections(t, c.blue, path{n.outside, testbed.To(testbed.UDP, n.IP[f], s.nodePort)})
			}
		})
	}
}
