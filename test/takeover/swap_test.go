//go:build linux

package takeover

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"testing"
	"time"

	"sluice/internal/linux/testbed"
	"sluice/test/framework/sandbox"
	"sluice/test/framework/sluicebin"
)

const (
	pause    = 5 * time.Millisecond
	tookOver = "Removed what kube-proxy left"
	hostPort = 9090

	kubeProxyRules = `KUBE-(EXT|NODE|FORWARD|PROXY|SVC|SEP|LOAD|SOURCE|IPVS|LOOP)|chain nat-prerouting`
	sluiceRules    = `SLUICE|sluice`
)

func TestSwap(t *testing.T) {
	c := newCluster(t)
	for _, backend := range []string{"nft", "legacy"} {
		t.Run("iptables-"+backend+" to unset", func(t *testing.T) { swapIPTables(t, c, c.addNode(t, backend), "") })
		t.Run("iptables-"+backend+" to iptables", func(t *testing.T) { swapIPTables(t, c, c.addNode(t, backend), "iptables") })
		t.Run("nftables to iptables-"+backend, func(t *testing.T) {
			n, s := c.addNode(t, backend), c.addService(t, c.blue)
			n.runShell(t, "ipt -t mangle -N KUBE-IPTABLES-HINT")
			rollBack(t, n, s, takeOver(t, n, s, n.startKubeProxy(t, "nftables"), "iptables"), "nftables")
		})
	}
	t.Run("nftables", func(t *testing.T) {
		n, s := c.addNode(t, "nft"), c.addService(t, c.blue)
		stock := n.startKubeProxy(t, "nftables")
		sluice := takeOver(t, n, s, stock, "nftables")
		n.expectNoRule(t, "SLUICE-(FORWARD|HEALTH)")
		rollBack(t, n, s, sluice, "nftables")
	})
	t.Run("fresh node", func(t *testing.T) { testFreshNode(t, c, c.addNode(t, "nft")) })
	t.Run("late firewall", func(t *testing.T) { testLateFirewall(t, c) })
	t.Run("spurious reset", func(t *testing.T) { testSpuriousReset(t, c, c.addNode(t, "nft")) })
	t.Run("spurious reset after a masquerade", func(t *testing.T) { testSpuriousResetAfterMasquerade(t, c, c.addNode(t, "nft")) })
	t.Run("asymmetric routing", func(t *testing.T) { testAsymmetricRouting(t, c, c.addNode(t, "nft")) })
}

func swapIPTables(t *testing.T, c *cluster, n node, mode string) {
	s := c.addService(t, c.blue)
	n.addKubeletAndFirewall(t)
	stock := n.startKubeProxy(t, "iptables")
	waitForBackend(t, c.blue, n.listPaths(s, testbed.TCP)...)
	expectHostPort := n.addHostPort(t)
	neighbours := n.listThirdPartyRules(t)

	localhost := path{n.Host, testbed.To(testbed.TCP, netip.MustParseAddr("127.0.0.1"), s.nodePort)}
	otherAddress := path{n.pod, testbed.To(testbed.TCP, n.Gateway[testbed.IPv4], s.nodePort)}
	sluice := takeOver(t, n, s, stock, mode, localhost, otherAddress)
	expectHostPort()
	rollBack(t, n, s, sluice, "iptables")
	expectHostPort()
	if now := n.listThirdPartyRules(t); now != neighbours {
		t.Errorf("the neighbours' rules were\n%s\nand are\n%s", neighbours, now)
	}
}

// takeOver replaces kube-proxy, and leaves the Service on the green backend.
func takeOver(t *testing.T, n node, s service, stock *testbed.Process, mode string, more ...path) *testbed.Process {
	c, paths := n.cluster, append(n.listPaths(s, testbed.TCP, testbed.UDP), more...)
	waitForBackend(t, c.blue, paths...)
	connections := holdConnections(t, c.blue, append(n.listPaths(s, testbed.TCP), more...)...)
	flows := holdConnections(t, c.blue, n.listPaths(s, testbed.UDP)...)
	stop := startLoad(t, pause, paths...)
	_ = stock.Stop() // it exits with the signal's status
	sluice := n.startSluice(t, mode)
	waitForLog(t, sluice, tookOver)
	n.expectNoRule(t, kubeProxyRules)
	stop()
	flows.expectBackend(t, c.blue)

	c.setBackend(t, s, c.green)
	waitForBackend(t, c.green, paths...)
	connections.expectBackend(t, c.blue)
	return sluice
}

// rollBack reverts the image, and then removes the rest.
func rollBack(t *testing.T, n node, s service, sluice *testbed.Process, mode string) {
	c, paths := n.cluster, n.listPaths(s, testbed.TCP)
	connections := holdConnections(t, c.green, paths...)
	stopTCP := startLoad(t, pause, paths...)
	sandbox.RequireNoError(t, sluice.Stop())
	c.setBackend(t, s, c.blue)
	added := n.listPaths(c.addService(t, c.green), testbed.TCP, testbed.UDP)
	n.startKubeProxy(t, mode)
	waitForBackend(t, c.blue, n.listPaths(s, testbed.TCP, testbed.UDP)...)
	waitForBackend(t, c.green, added...)

	stopAdded := startLoad(t, pause, added...)
	n.runShell(t, sluicebin.Path()+" uninstall")
	n.expectNoRule(t, sluiceRules)
	waitForBackend(t, c.blue, paths...)
	stopAdded()
	stopTCP()
	connections.expectBackend(t, c.green)
}

// testFreshNode has never seen kube-proxy, as after a reboot.
func testFreshNode(t *testing.T, c *cluster, n node) {
	s := c.addService(t, c.blue)
	n.addKubeletAndFirewall(t)
	n.runShell(t, "ipt -A FORWARD -j REJECT")
	sluice := n.startSluice(t, "", "--iptables-sync-period=1s")
	waitForBackend(t, c.blue, n.listPaths(s, testbed.TCP, testbed.UDP)...)

	n.runShell(t, "ipt -F FORWARD; ipt -A FORWARD -i veth+ -j ACCEPT") // a firewall reload
	waitForBackend(t, c.blue, n.listPaths(s, testbed.TCP)...)

	n.addHostPort(t)()
	sandbox.RequireNoError(t, sluice.Stop())
	sandbox.RequireNoError(t, n.startSluice(t, "", "--cleanup").Wait())
	n.expectNoRule(t, sluiceRules)
	n.runShell(t, "ipt -t nat -C POSTROUTING -m comment --comment 'kubernetes postrouting rules' -j KUBE-POSTROUTING; ipt -t nat -F CNI-HOSTPORT")
	sandbox.RequireNoError(t, n.startSluice(t, "", "--cleanup").Wait())
	n.expectNoRule(t, "KUBE-MARK-MASQ|KUBE-POSTROUTING")
}

// addKubeletAndFirewall forwards only what pods send, so that all else depends on the proxy's accepts.
func (n node) addKubeletAndFirewall(t *testing.T) {
	n.runShell(t, `ipt -t mangle -N KUBE-IPTABLES-HINT; ipt -N KUBE-KUBELET-CANARY; ipt -N KUBE-FIREWALL; ipt -A INPUT -j KUBE-FIREWALL
		ipt -P FORWARD DROP; ipt -A FORWARD -i veth+ -j ACCEPT`)
}

// addHostPort adds rules like CNI portmap's, and returns a check that they masquerade.
func (n node) addHostPort(t *testing.T) (expect func()) {
	n.runShell(t, fmt.Sprintf(`ipt -t nat -N CNI-HOSTPORT; ipt -t nat -A PREROUTING -p tcp --dport %d -j CNI-HOSTPORT
		ipt -t nat -A CNI-HOSTPORT -j KUBE-MARK-MASQ
		iptables-%s -t nat -A CNI-HOSTPORT -p tcp -j DNAT --to-destination %s:%d`, hostPort, n.backend, n.pod.IP[testbed.IPv4], backendPort))
	sandbox.Must(n.pod.Serve(backendPort, testbed.TCP))
	return func() {
		t.Helper()
		reply, err := n.outside.Request(testbed.To(testbed.TCP, n.IP[testbed.IPv4], hostPort), 10*time.Second)
		if err != nil || reply.Client != n.Gateway[testbed.IPv4] {
			t.Errorf("the hostPort: got %v, %v; expected a masqueraded request", reply, err)
		}
	}
}

func (n node) listThirdPartyRules(t *testing.T) string {
	return strings.Join(slices.DeleteFunc(strings.Split(n.dumpRules(t), "\n"), func(rule string) bool {
		return !slices.ContainsFunc([]string{"KUBE-FIREWALL", "KUBELET", "HINT", "CNI-", "veth"}, func(name string) bool { return strings.Contains(rule, name) })
	}), "\n")
}
