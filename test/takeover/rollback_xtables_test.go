//go:build linux

package takeover

import (
	"fmt"
	"sync"
	"testing"
	"time"

	"sluice/internal/linux/lvs"
	"sluice/internal/linux/testbed"
	"sluice/test/framework/apiserver"
	"sluice/test/framework/sandbox"
)

// xtablesRollback is one rollback from a mode that decides in iptables rules.
type xtablesRollback struct{ sluiceMode, kubeProxyMode, backend string }

func TestRollbackFromIPTablesMode(t *testing.T) {
	runXTablesRollbacks(t, pause, []xtablesRollback{
		{"iptables", "iptables", "nft"}, {"iptables", "iptables", "legacy"}, {"iptables", "nftables", "nft"}, {"iptables", "nftables", "legacy"},
	})
}

func TestRollbackFromOrToIPVSMode(t *testing.T) {
	sandbox.Require(t, "ipvs", lvs.Load())
	runXTablesRollbacks(t, time.Second, []xtablesRollback{
		{"ipvs", "ipvs", "nft"}, {"ipvs", "iptables", "nft"}, {"ipvs", "nftables", "nft"}, {"iptables", "ipvs", "nft"},
	})
}

func runXTablesRollbacks(t *testing.T, requestInterval time.Duration, rollbacks []xtablesRollback) {
	c := newCluster(t)
	stable := c.addService(t, c.blue)
	for _, r := range rollbacks {
		t.Run(fmt.Sprintf("%s-%s to %s", r.sluiceMode, r.backend, r.kubeProxyMode), func(t *testing.T) {
			r.run(t, c.addNode(t, r.backend), stable, requestInterval)
		})
	}
}

func (r xtablesRollback) run(t *testing.T, n node, stable service, requestInterval time.Duration) {
	c := n.cluster
	deleted, restricted := c.addService(t, c.blue), c.addService(t, c.blue)
	loadBalancerPaths := n.addLoadBalancerIPs(t, restricted)
	sandbox.Must(n.Serve(servicePort)) // a daemon that a leftover local route would expose
	n.runShell(t, "ipt -t mangle -N KUBE-IPTABLES-HINT")
	sluice := n.startSluice(t, r.sluiceMode)
	n.waitForCount(t, "ipt -t nat -S OUTPUT", "-j SLUICE-SERVICES", 2)
	waitForBackend(t, c.blue, append(n.listPaths(deleted, testbed.TCP), loadBalancerPaths...)...)

	stopLoad := func() {}
	if r.sluiceMode != "ipvs" || r.kubeProxyMode != "nftables" { // that mode deletes all virtual servers before its first sync
		stopLoad = startLoad(t, requestInterval, n.listPaths(stable, testbed.TCP)...)
	}
	sandbox.RequireNoError(t, sluice.Stop())
	kubeProxy := n.startKubeProxy(t, r.kubeProxyMode)
	sandbox.RequireNoError(t, c.api.Delete(apiserver.Services+"/"+deleted.name))
	sandbox.RequireNoError(t, c.api.Patch(apiserver.Services+"/"+restricted.name, `spec: {loadBalancerSourceRanges: ["198.51.100.0/24", "2001:db8:e::/64"]}`))
	added := c.addService(t, c.green)
	waitForBackend(t, c.green, n.listPaths(added, testbed.TCP, testbed.UDP)...)
	expectNoReply(t, append(n.listPaths(deleted, testbed.TCP, testbed.UDP), loadBalancerPaths...))
	waitForBackend(t, c.blue, n.listPaths(restricted, testbed.TCP)...)
	stopLoad()

	// The next Sluice must decide again.
	_ = kubeProxy.Stop() // it exits with the signal's status
	c.setBackend(t, added, c.blue)
	n.startSluice(t, r.sluiceMode)
	waitForBackend(t, c.blue, n.listPaths(added, testbed.TCP)...)
	for _, s := range []service{restricted, added} {
		sandbox.RequireNoError(t, c.api.Delete(apiserver.Services+"/"+s.name))
	}
}

// addLoadBalancerIPs makes s a LoadBalancer, and returns the paths to its addresses.
func (n node) addLoadBalancerIPs(t *testing.T, s service) (paths []path) {
	ips := testbed.MustPrefixes("203.0.113.0/24", "2001:db8:1b::/64").Numbered(n.cluster.services)
	object := apiserver.Services + "/" + s.name
	sandbox.RequireNoError(t, n.cluster.api.Patch(object, "spec: {type: LoadBalancer}"))
	sandbox.RequireNoError(t, n.cluster.api.Patch(object+"/status", fmt.Sprintf(`status: {loadBalancer: {ingress: [{ip: "%s"}, {ip: "%s"}]}}`, ips[testbed.IPv4], ips[testbed.IPv6])))
	for _, ip := range ips {
		to := testbed.To(testbed.TCP, ip, servicePort)
		paths = append(paths, path{n.outside, to}, path{n.pod, to}, path{n.Host, to})
	}
	return paths
}

func expectNoReply(t *testing.T, paths []path) {
	t.Helper()
	var requests sync.WaitGroup
	for _, p := range paths {
		requests.Go(func() {
			if reply, err := p.from.Request(p.to, time.Second); err == nil {
				t.Errorf("%s to %s: got a reply from %s, expected none", p.from.Name, p.to, reply.Server)
			}
		})
	}
	requests.Wait()
}
