//go:build linux

package takeover

import (
	"errors"
	"fmt"
	"net/netip"
	"strings"
	"syscall"
	"testing"
	"time"

	"sluice/internal/linux/lvs"
	"sluice/internal/linux/testbed"
	"sluice/test/framework/apiserver"
	"sluice/test/framework/sandbox"
	"sluice/test/framework/sluicebin"
)

const proxyNameFlag = "--service-proxy-name=trial"

// setProxyName takes "null" to remove the label.
func (c *cluster) setProxyName(t *testing.T, name string, services ...service) {
	for _, s := range services {
		sandbox.RequireNoError(t, c.api.Patch(apiserver.Services+"/"+s.name, fmt.Sprintf("metadata: {labels: {service.kubernetes.io/service-proxy-name: %s}}", name)))
	}
}

// waitForShell waits until a script succeeds.
func (n node) waitForShell(t *testing.T, script string) {
	t.Helper()
	sandbox.RequireNoError(t, testbed.WaitUntil(func() error {
		_, err := n.Run("sh", "-ec", script)
		if err != nil {
			time.Sleep(250 * time.Millisecond) // listing rules takes much CPU time
		}
		return err
	}))
}

// waitForOwner waits until only the named proxy, or only the node's proxy, has rules for a Service.
func (n node) waitForOwner(t *testing.T, s service, isNamed bool) {
	t.Helper()
	// Only the sets of ClusterIPs count, since counters outlive a Service.
	const listClusterIPs = `for family in ip ip6; do for table in %s; do nft list table $family $table | sed -n '/set cluster-ips/,/^\t}/p'; done; done`
	namedRules := fmt.Sprintf(listClusterIPs, "sluice/trial")
	nodeRules := fmt.Sprintf(listClusterIPs, "kube-proxy sluice") + "; iptables-nft-save -t nat; ip6tables-nft-save -t nat; ip address"
	present, absent := nodeRules, namedRules
	if isNamed {
		present, absent = absent, present
	}
	for _, addr := range s.ip {
		n.waitForShell(t, fmt.Sprintf("if (%s) 2>&1 | grep -Fqw %s; then exit 1; fi; (%s) 2>&1 | grep -Fqw %[2]s", absent, addr, present))
	}
}

func (n node) waitForHealthPort(t *testing.T, port uint16, owner *testbed.Process) {
	t.Helper()
	n.waitForShell(t, fmt.Sprintf("ss -Hltnp sport = :%d | grep -q pid=%d,", port, owner.PID()))
}

func TestTrial(t *testing.T) {
	c := newCluster(t)
	for _, mode := range []string{"iptables", "nftables"} {
		t.Run("dry run beside "+mode, func(t *testing.T) { testDryRun(t, c, mode) })
	}
	for _, nodeProxy := range []string{"iptables", "nftables", "sluice"} {
		t.Run("proxy name beside "+nodeProxy, func(t *testing.T) { testProxyName(t, c, nodeProxy, 50*time.Millisecond) })
	}
}

func TestTrialBesideIPVS(t *testing.T) {
	sandbox.Require(t, "ipvs", lvs.Load())
	c := newCluster(t)
	t.Run("dry run", func(t *testing.T) { testDryRun(t, c, "ipvs") })
	t.Run("proxy name", func(t *testing.T) { testProxyName(t, c, "ipvs", emulatedPause) })
}

// testProxyName runs beside a mode of kube-proxy, or beside Sluice.
func testProxyName(t *testing.T, c *cluster, nodeProxy string, pause time.Duration) {
	n := c.addNode(t, "nft")
	local := n.addBackend("local")
	steady, moved := c.addService(t, c.blue), c.addService(t, c.blue)
	balanced, healthPort := c.addLocalLoadBalancer(t, local, n.Name)
	t.Parallel()
	settings := []string{"--cluster-cidr=" + n.PodCIDR.String(), "--iptables-sync-period=" + (30 * pause).String()}
	if nodeProxy == "ipvs" { // without it no ClusterIP is masqueraded, though the node may connect from one
		settings = settings[1:]
	}
	var owner *testbed.Process
	if nodeProxy == "sluice" {
		owner = n.startSluice(t, "", append(settings, "--admin-socket=")...)
	} else {
		n.addKubeletAndFirewall(t)
		owner = n.startKubeProxy(t, nodeProxy, settings...)
		n.runShell(t, "ipt -A FORWARD -o veth+ -j ACCEPT") // as a CNI plugin would
		if nodeProxy == "nftables" {                       // it writes no accept rules
			n.runShell(t, "ipt -P FORWARD ACCEPT; ipt -P INPUT ACCEPT")
		}
	}
	steadyPaths, movedPaths := n.listPaths(steady, testbed.TCP), n.listPaths(moved, testbed.TCP, testbed.UDP)
	waitForBackend(t, c.blue, append(steadyPaths, movedPaths...)...)
	n.waitForHealthPort(t, healthPort, owner)

	named := n.startSluice(t, "", append(settings, proxyNameFlag, "--failover")...)
	n.waitForShell(t, sluicebin.Path()+" ready")
	if nodeProxy != "sluice" {
		n.expectNoRule(t, `SLUICE|sluice-marker|sluice rollback|(?m:^table \S+ sluice[a-z-]*$)`)
	}
	stopSteady := startLoad(t, pause, steadyPaths...)
	held := heldConnections{}
	if nodeProxy != "ipvs" { // it deletes its virtual servers with their connections
		held = holdConnections(t, c.blue, movedPaths...)
	}
	stopMoved := startLoad(t, pause, n.listPaths(moved, testbed.TCP)...)

	// The two proxies get each label change at the same time. Pausing the node's proxy makes it the slower one, even on a busy machine.
	setProxyName := func(name, resumeCondition string) {
		sandbox.RequireNoError(t, owner.Signal(syscall.SIGSTOP))
		c.setProxyName(t, name, moved, balanced)
		n.waitForShell(t, resumeCondition)
		sandbox.RequireNoError(t, owner.Signal(syscall.SIGCONT))
	}
	setProxyName("trial", fmt.Sprintf("nft list table ip sluice/trial | grep -Fqw %s", balanced.ip[testbed.IPv4]))
	n.waitForOwner(t, moved, true)
	waitForBackend(t, c.blue, movedPaths...)
	waitForBackend(t, c.blue, path{n.Host, testbed.To(testbed.TCP, netip.MustParseAddr("127.0.0.1"), moved.nodePort)})
	waitForBackend(t, local, n.listPaths(balanced, testbed.TCP)...)
	n.waitForHealthPort(t, healthPort, named)
	n.runShell(t, sluicebin.Path()+" verify")
	if _, err := n.pod.Request(testbed.To(testbed.TCP, moved.ip[testbed.IPv4], servicePort+1), 10*time.Second); !errors.Is(err, syscall.ECONNREFUSED) {
		t.Errorf("a connection to another port of the ClusterIP: got %v, expected a refusal", err)
	}

	setProxyName("null", fmt.Sprintf("sleep 1; ! ss -Hltn sport = :%d | grep -q .", healthPort))
	n.waitForOwner(t, moved, false)
	n.waitForHealthPort(t, healthPort, owner)
	stopMoved()
	held.expectBackend(t, c.blue)

	if nodeProxy != "ipvs" { // IPVS comes after every NAT chain
		testMoveBackWithoutAgent(t, n, moved, named)
	}
	n.runShell(t, sluicebin.Path()+" --cleanup "+proxyNameFlag)
	stopSteady()
	if nodeProxy != "ipvs" {
		n.expectNoRule(t, "/trial")
	}
	if log := owner.Log() + named.Log(); strings.Contains(log, "Drift detected") || strings.Contains(log, "another proxy to exit") || strings.Contains(log, "yielding") {
		t.Errorf("one proxy has disturbed the other:\n%s", log)
	}
}

// testMoveBackWithoutAgent shows that the rules of a stopped agent serve until the node's proxy has the Service again.
func testMoveBackWithoutAgent(t *testing.T, n node, s service, named *testbed.Process) {
	c, paths := n.cluster, n.listPaths(s, testbed.TCP)
	c.setProxyName(t, "trial", s)
	n.waitForOwner(t, s, true)
	named.Kill()
	n.waitForShell(t, "! (nft list table ip sluice/trial; nft list table ip6 sluice/trial) | grep -A6 'set lease' | grep -q expires")
	waitForBackend(t, c.blue, paths...)
	c.setBackend(t, s, c.green)
	c.setProxyName(t, "null", s)
	waitForBackend(t, c.green, paths...)
}

func TestServiceProxyNameRefusesOtherModes(t *testing.T) {
	n := sandbox.Must(sandbox.New(t).AddNode("node", testbed.NodeOptions{}))
	for _, mode := range []string{"iptables", "ipvs", "ebpf", "userspace"} {
		_, err := n.Run(sluicebin.Path(), proxyNameFlag, "--proxy-mode="+mode, "--manifests="+t.TempDir(), "--oom-score-adj=0")
		if expected := "mode " + mode + " cannot run with --service-proxy-name"; err == nil || !strings.Contains(err.Error(), expected) {
			t.Errorf("got %v, expected %q", err, expected)
		}
	}
}
