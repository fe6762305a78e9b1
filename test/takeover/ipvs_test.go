//go:build linux

package takeover

import (
	"fmt"
	"os"
	"strings"
	"testing"
	"time"

	"sluice/internal/linux/lvs"
	"sluice/internal/linux/testbed"
	"sluice/test/framework/sandbox"
	"sluice/test/framework/sluicebin"
)

const (
	waiting       = "Waiting for the connections"
	emulatedPause = 200 * time.Millisecond
)

func TestIPVS(t *testing.T) {
	sandbox.Require(t, "ipvs", lvs.Load())
	c := newCluster(t)
	t.Run("adopted", func(t *testing.T) { adoptIPVS(t, c, c.addNode(t, "nft")) })
	t.Run("drained", func(t *testing.T) { drainIPVS(t, c, c.addNode(t, "nft")) })
}

// adoptIPVS goes from kube-proxy's IPVS mode to Sluice's, and on to nftables.
func adoptIPVS(t *testing.T, c *cluster, n node) {
	s := c.addService(t, c.blue)
	n.addKubeletAndFirewall(t)
	stock := n.startKubeProxy(t, "ipvs")
	paths := n.listPaths(s, testbed.TCP, testbed.UDP)
	waitForBackend(t, c.blue, paths...)
	connections, flows := holdConnections(t, c.blue, n.listPaths(s, testbed.TCP)...), holdConnections(t, c.blue, n.listPaths(s, testbed.UDP)...)
	stop := startLoad(t, emulatedPause, paths...)
	_ = stock.Stop() // it exits with the signal's status
	n.runShell(t, "ipvsadm -A -t 203.0.113.7:443; ip addr add 10.96.9.9/32 dev kube-ipvs0; ipvsadm -A -t 10.96.9.9:80")

	sandbox.RequireNoError(t, n.startSluice(t, "ipvs", "--init-only").Wait())
	sluice := n.startConfined(t, "ipvs")
	waitForLog(t, sluice, tookOver)
	n.expectNoRule(t, strings.Replace(kubeProxyRules, "NODE", "NODE-PORT-", 1)) // its ipsets; the chain KUBE-NODE-PORT is now a rollback marker
	n.waitForCount(t, "ipvsadm -Sn; ip addr", "10.96.9.9", 0)                   // a Service that was deleted meanwhile
	flows.expectBackend(t, c.blue)
	c.setBackend(t, s, c.green)
	waitForBackend(t, c.green, paths...)
	connections.expectBackend(t, c.blue)

	later := holdConnections(t, c.green, paths...)
	sandbox.RequireNoError(t, sluice.Stop())
	sluice = n.startSluice(t, "")
	waitForLog(t, sluice, waiting)
	later.expectBackend(t, c.green)
	n.runShell(t, "ipvsadm --set 1 1 1")
	connections.expectBackend(t, c.blue)
	stop()

	// Stand in for the two minutes that closed connections linger.
	n.runShell(t, `ipvsadm -Sn | awk '$1 == "-a" {print "-d", $2, $3, $4, $5}' | ipvsadm -R`)
	n.waitForCount(t, "ipset list -n", "SLUICE", 0)
	n.expectNoRule(t, "SLUICE-IPVS")
	n.expectOnlyForeignServer(t)
	waitForBackend(t, c.green, paths...)
}

// startConfined gives Sluice what the chart does: two capabilities, and sysctls that it can only read.
func (n node) startConfined(t *testing.T, mode string) *testbed.Process {
	script := n.cluster.Path(n.Name + "-confined")
	sandbox.RequireNoError(t, os.WriteFile(script, fmt.Appendf(nil, `#!/bin/sh
exec unshare -m sh -ec 'mount --bind -o ro /proc/sys /proc/sys; exec setpriv --bounding-set=-all,+net_admin,+net_raw "$0" "$@"' %q "$@"
`, sluicebin.Path()), 0o755))
	return sandbox.StartProxy(t, n.Node, testbed.Proxy{Path: script, Mode: mode, Kubeconfig: n.cluster.api.Kubeconfig})
}

func (n node) expectOnlyForeignServer(t *testing.T) {
	t.Helper()
	if left := n.runShell(t, "ipvsadm -Sn; ipset list -n; ip link show type dummy"); left != "-A -t 203.0.113.7:443 -s wlc" {
		t.Errorf("expected only the foreign virtual server, got:\n%s", left)
	}
}

func drainIPVS(t *testing.T, c *cluster, n node) {
	// Closed connections linger in IPVS for two minutes, so only the quiet Service can drain in time.
	busy, quiet := c.addService(t, c.blue), c.addService(t, c.blue)
	n.addKubeletAndFirewall(t)
	stock := n.startKubeProxy(t, "ipvs")
	paths := n.listPaths(busy, testbed.TCP)
	waitForBackend(t, c.blue, paths...)
	waitForBackend(t, c.blue, n.listPaths(quiet, testbed.UDP)...)
	connections := holdConnections(t, c.blue, n.listPaths(quiet, testbed.TCP)...)
	flows := holdConnections(t, c.blue, n.listPaths(quiet, testbed.UDP)...)
	expectHostPort := n.addHostPort(t)
	stop := startLoad(t, emulatedPause, paths...)
	_ = stock.Stop() // it exits with the signal's status
	n.runShell(t, "ipvsadm -A -t 203.0.113.7:443")

	sluice := n.startSluice(t, "")
	waitForLog(t, sluice, waiting)
	c.setBackend(t, busy, c.green)
	waitForBackend(t, c.green, n.listPaths(busy, testbed.TCP, testbed.UDP)...)
	sluice.Kill()
	sluice = n.startSluice(t, "")
	waitForLog(t, sluice, waiting)
	connections.expectBackend(t, c.blue)
	flows.expectBackend(t, c.blue)
	expectHostPort()

	n.runShell(t, "ipvsadm --set 1 1 1") // the next packet leaves each connection a second to live
	connections.expectBackend(t, c.blue)
	n.waitForCount(t, "ipvsadm -Sn", quiet.ip[testbed.IPv4].String(), 0)
	n.waitForCount(t, "ip addr", quiet.ip[testbed.IPv4].String(), 1) // the node's own sockets still use it
	// Stand in for those two minutes.
	n.runShell(t, `ipvsadm -Sn | awk '$1 == "-A" {print "-D", $2, $3}' | grep -E `+
		fmt.Sprintf(`'%s|%s|%d' | ipvsadm -R`, busy.ip[testbed.IPv4], busy.ip[testbed.IPv6], busy.nodePort))
	flows.close()
	connections.close()
	waitForLog(t, sluice, tookOver)
	stop()
	n.expectNoRule(t, kubeProxyRules+"|SLUICE-DRAIN")
	n.expectOnlyForeignServer(t)
	waitForBackend(t, c.blue, n.listPaths(quiet, testbed.TCP, testbed.UDP)...)
}

func (n node) waitForCount(t *testing.T, command, text string, expected int) {
	t.Helper()
	sandbox.RequireNoError(t, testbed.WaitUntil(func() error {
		if out := n.runShell(t, command); strings.Count(out, text) != expected {
			return fmt.Errorf("%s: expected %s %d times in:\n%s", command, text, expected, out)
		}
		return nil
	}))
}
