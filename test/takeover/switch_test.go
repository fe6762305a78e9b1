//go:build linux

package takeover

import (
	"fmt"
	"regexp"
	"strings"
	"testing"

	"sluice/internal/linux/testbed"
	"sluice/test/framework/sandbox"
)

// modeRulePatterns match the rules of each mode, and no other's.
var modeRulePatterns = map[string]*regexp.Regexp{
	"nftables": regexp.MustCompile(`table ip6? sluice(\n|$)`),
	"iptables": regexp.MustCompile(`SLUICE-IPT-`),
}

func TestSwitch(t *testing.T) {
	c := newCluster(t)
	for _, backend := range []string{"nft", "legacy"} {
		t.Run(backend, func(t *testing.T) {
			n := c.addNode(t, backend)
			n.runShell(t, "ipt -t mangle -N KUBE-IPTABLES-HINT")
			switchModes(t, c, n, "nftables", "iptables", "iptables", "nftables", "userspace")
		})
	}
	t.Run("iptables to userspace", func(t *testing.T) { switchModes(t, c, c.addNode(t, "nft"), "iptables", "userspace") })
	t.Run("ebpf", func(t *testing.T) {
		sandbox.Require(t, "bpf", testbed.CanUseBPF())
		switchModes(t, c, c.addNode(t, "nft"), "nftables", "ebpf", "nftables", "ebpf", "iptables")
	})
	t.Run("unset falls back", func(t *testing.T) { testFallback(t, c, "") })
	t.Run("userspace falls back", func(t *testing.T) { testFallback(t, c, "userspace") })
}

// testFallback corrupts the table in which nftables mode probes the kernel, which is then as one without nftables.
func testFallback(t *testing.T, c *cluster, mode string) {
	n, s := c.addNode(t, "nft"), c.addService(t, c.blue)
	n.runShell(t, "nft 'add table ip sluice-probe; add set ip sluice-probe affinity { type ether_addr; }'")
	n.startSluice(t, mode)
	waitForBackend(t, c.blue, n.listPaths(s, testbed.TCP, testbed.UDP)...)
	n.waitForOnlyMode(t, "iptables")
}

// switchModes runs Sluice in each mode in turn, with traffic flowing. Each must
// keep the connections and flows of the one before, remove its rules, and follow the cluster.
func switchModes(t *testing.T, c *cluster, n node, modes ...string) {
	backend, next := c.blue, c.green
	s := c.addService(t, backend)
	paths := n.listPaths(s, testbed.TCP, testbed.UDP)
	sluice := n.startSluice(t, modes[0])
	waitForBackend(t, backend, paths...)
	for _, mode := range modes[1:] {
		connections, flows := holdConnections(t, backend, n.listPaths(s, testbed.TCP)...), holdConnections(t, backend, n.listPaths(s, testbed.UDP)...)
		stop := startLoad(t, pause, paths...)
		sandbox.RequireNoError(t, sluice.Stop())
		added := n.listPaths(c.addService(t, next), testbed.TCP)
		sluice = n.startSluice(t, mode)
		waitForBackend(t, next, added...)
		n.waitForOnlyMode(t, strings.NewReplacer("userspace", "nftables", "ebpf", "nftables").Replace(mode)) // both use its table
		stop()
		flows.expectBackend(t, backend)

		c.setBackend(t, s, next)
		waitForBackend(t, next, paths...)
		connections.expectBackend(t, backend)
		backend, next = next, backend
	}
}

func (n node) waitForOnlyMode(t *testing.T, mode string) {
	t.Helper()
	sandbox.RequireNoError(t, testbed.WaitUntil(func() error {
		rules := n.dumpRules(t)
		for other, sign := range modeRulePatterns {
			if found := sign.MatchString(rules); found != (other == mode) {
				return fmt.Errorf("in mode %s, the rules of %s are there: %t", mode, other, found)
			}
		}
		return nil
	}))
}
