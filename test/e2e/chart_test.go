//go:build linux && e2e

package e2e

import (
	"testing"

	"sluice/test/framework/sandbox"
)

func TestChart(t *testing.T) {
	c := getCluster(t)
	backendNodes, canary := c.nodes[:2], c.nodes[2]
	c.runUnderTraffic(t, "install", c.nodes, func(t *testing.T) {
		c.mustRunScript(t, "kubectl -n kube-system delete daemonset/kube-proxy")
		c.runDocumented(t, installing, "helm install")
		requireProxy(t, "nftables", c.nodes...)
	})
	c.runUnderTraffic(t, "flushed rules", backendNodes, func(t *testing.T) {
		sandbox.Must(canary.Run("sh", "-ec", "nft flush ruleset; conntrack -F"))
		c.waitForClient(t, canary)
	})
	// Nothing listens on the first address, so each pod must fail over to the second.
	c.runUnderTraffic(t, "upgrade to the packaged chart", c.nodes, func(t *testing.T) {
		c.mustRunScript(t, "helm upgrade sluice "+getDistPath("sluice-"+sluiceVersion[1:]+".tgz")+` -n kube-system --reuse-values \
			--set maxSurge=100%,config.mode=ebpf,apiServer.host= --set 'apiServer.hosts={192.0.2.1:6444,192.0.2.1}'
			kubectl -n kube-system rollout status daemonset/sluice`)
		requireProxy(t, "ebpf", c.nodes...)
	})
	c.runUnderTraffic(t, "reboot", backendNodes, func(t *testing.T) {
		sandbox.RequireNoError(t, canary.reboot())
		requireProxy(t, "ebpf", canary)
		c.waitForClient(t, canary)
	})
	c.runUnderTraffic(t, "verify", c.nodes, func(t *testing.T) {
		sandbox.RequireNoError(t, waitUntil(func() error { _, err := c.runScript("kubectl sluice verify"); return err }))
	})
	c.runUnderTraffic(t, "return to kube-proxy", c.nodes, func(t *testing.T) {
		c.mustRunScript(t, `
			helm uninstall sluice -n kube-system --wait
			kubeadm init phase addon kube-proxy --kubeconfig="$KUBECONFIG" --config=`+c.bed.Path("kubeadm.yaml"))
		requireProxy(t, kubeProxy, c.nodes...)
		c.testUninstall(t)
	})
}
