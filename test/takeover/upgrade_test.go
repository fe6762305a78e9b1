//go:build linux

package takeover

import (
	"fmt"
	"net/netip"
	"os/exec"
	"testing"

	"sluice/internal/linux/lvs"
	"sluice/internal/linux/testbed"
	"sluice/test/framework/apiserver"
	"sluice/test/framework/sandbox"
)

// TestUpgrade replaces the released binary under traffic.
func TestUpgrade(t *testing.T) {
	c := newCluster(t)
	for _, mode := range []string{"", "nftables", "iptables", "ipvs"} {
		t.Run("mode="+mode, func(t *testing.T) {
			if mode == "ipvs" {
				sandbox.Require(t, "ipvs", lvs.Load())
			}
			upgradeNode(t, c.addNode(t, "nft"), mode)
		})
	}
}

func upgradeNode(t *testing.T, n node, mode string) {
	release, err := exec.LookPath("sluice-release")
	sandbox.Require(t, "sluice-release", err)
	c := n.cluster
	plain, sticky := c.addService(t, c.blue), c.addService(t, c.green)
	sandbox.RequireNoError(t, c.api.Patch(apiserver.Services+"/"+sticky.name, "spec: {sessionAffinity: ClientIP}"))
	old := sandbox.StartProxy(t, n.Node, testbed.Proxy{Path: release, Mode: mode, Kubeconfig: c.api.Kubeconfig})
	paths, stickyPaths := n.listPaths(plain, testbed.TCP, testbed.UDP), n.listPaths(sticky, testbed.TCP)
	waitForBackend(t, c.blue, paths...)
	waitForBackend(t, c.green, stickyPaths...)
	for _, f := range testbed.Families {
		sandbox.RequireNoError(t, c.api.Patch(fmt.Sprintf("%s/%s-%d", apiserver.EndpointSlices, sticky.name, int(f)),
			fmt.Sprintf(`endpoints: [{addresses: ["%s"]}, {addresses: ["%s"]}]`, c.blue.IP[f], c.green.IP[f])))
	}
	connections, stop := holdConnections(t, c.blue, paths...), startLoad(t, 3*pause, paths...)
	sandbox.RequireNoError(t, old.Stop())

	added := c.addService(t, c.green)
	n.startSluice(t, mode)
	waitForBackend(t, c.green, n.listPaths(added, testbed.TCP)...)
	n.waitForCount(t, "ipt -t nat -S OUTPUT", "-j SLUICE-SERVICES", 2)
	if mode == "" || mode == "iptables" {
		waitForBackend(t, c.blue, path{n.Host, testbed.To(testbed.TCP, netip.MustParseAddr("127.0.0.1"), plain.nodePort)})
	}
	for range 5 {
		holdConnections(t, c.green, stickyPaths...)
	}
	stop()
	connections.expectBackend(t, c.blue)
}
