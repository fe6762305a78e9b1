//go:build linux && e2e

package e2e

import (
	"strings"
	"testing"

	"github.com/google/go-containerregistry/pkg/v1/empty"
	"github.com/google/go-containerregistry/pkg/v1/layout"

	"sluice/test/framework/sandbox"
)

const (
	readme     = "README.md"
	migrating  = "docs/migrating.md"
	installing = "docs/installing.md"
)

func TestReadme(t *testing.T) {
	c := getCluster(t)
	c.runUnderTraffic(t, "swap", c.nodes, func(t *testing.T) {
		requireSubstring(t, c.runDocumented(t, readme, "patch daemonset/kube-proxy"), "10.96.0.1:443")
		requireProxy(t, "nftables", c.nodes...)
	})
	c.runUnderTraffic(t, "rollback", c.nodes, func(t *testing.T) {
		c.runDocumented(t, readme, "KUBE_PROXY_IMAGE")
		requireProxy(t, kubeProxy, c.nodes...)
	})
}

func TestMigration(t *testing.T) {
	c := getCluster(t)
	c.runUnderTraffic(t, "swap", c.nodes, func(t *testing.T) {
		c.runDocumented(t, migrating, "patch daemonset/kube-proxy")
		requireProxy(t, "nftables", c.nodes...)
	})
	c.runUnderTraffic(t, "plugin", c.nodes, func(t *testing.T) {
		status := c.runDocumented(t, migrating, "kubectl sluice status")
		for _, n := range c.nodes {
			requireSubstring(t, status, n.Name)
		}
		requireSubstring(t, c.mustRunScript(t, "kubectl sluice explain web -n default --node node3"), webClusterIP.String())
	})
	t.Run("debugging programs", func(t *testing.T) {
		output := c.runDocumented(t, installing, "nft list")
		for _, expected := range []string{"table ip sluice", ":SLUICE-", "dport=80"} {
			requireSubstring(t, output, expected)
		}
	})
	c.runUnderTraffic(t, "pull through a localhost NodePort", c.nodes, c.testImagePull)
	c.runUnderTraffic(t, "restart with maxSurge", c.nodes, func(t *testing.T) {
		const listPods = "kubectl -n kube-system get pods -l k8s-app=kube-proxy -o name"
		oldPods := c.mustRunScript(t, listPods)
		c.runDocumented(t, migrating, "maxSurge")
		c.mustRunScript(t, "kubectl -n kube-system wait --for=delete --timeout=2m "+strings.ReplaceAll(oldPods, "\n", " "))
		requireProxy(t, "nftables", c.nodes...)
	})
	c.runUnderTraffic(t, "ebpf mode", c.nodes, func(t *testing.T) {
		c.runDocumented(t, migrating, "SLUICE_PROXY_MODE=ebpf")
		requireProxy(t, "ebpf", c.nodes...)
	})
	c.runUnderTraffic(t, "rollback", c.nodes, func(t *testing.T) {
		requireSubstring(t, c.runDocumented(t, migrating, "controllerrevisions"), c.kubeProxyImage)
		c.runDocumented(t, migrating, "KUBE_PROXY_IMAGE")
		requireProxy(t, kubeProxy, c.nodes...)
	})
	c.runUnderTraffic(t, "uninstall", c.nodes, c.testUninstall)
}

// testImagePull has node3's containerd pull a new image from a registry on node1, by the address 127.0.0.1.
func (c *cluster) testImagePull(t *testing.T) {
	image := newImage([]string{"pulled", "pause"}, newProgramLayer("pulled", getStatePath("workload"), nil))
	sandbox.RequireNoError(t, sandbox.Must(layout.Write(getStatePath("shared", "registry"), empty.Index)).AppendImage(image))
	// kube-proxy had turned this on, and the pull must not depend on it.
	sandbox.Must(c.nodes[2].Run("sysctl", "-w", "net.ipv4.conf.all.route_localnet=0"))
	c.mustRunScript(t, `
		kubectl apply -f test/e2e/testdata/registry.yaml
		kubectl wait --for=condition=Ready pod/registry --timeout=2m
		kubectl run pulled --overrides='{"spec":{"nodeName":"node3"}}' --image=127.0.0.1:30500/pulled@`+sandbox.Must(image.Digest()).String()+`
		kubectl wait --for=condition=Ready pod/pulled --timeout=2m
		kubectl delete --wait=false pod/pulled pod/registry service/registry`)
}

func (c *cluster) testUninstall(t *testing.T) {
	c.runDocumented(t, installing, "deploy/uninstall.yaml")
	for _, n := range c.nodes {
		requireNoSluiceRules(t, n)
	}
	requireProxy(t, kubeProxy, c.nodes...)
}
