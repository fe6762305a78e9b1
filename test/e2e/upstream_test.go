//go:build linux && e2e

package e2e

import (
	"flag"
	"os"
	"os/exec"
	"path/filepath"
	"testing"

	"sluice/test/framework/sandbox"
)

const (
	defaultFocus = `\[sig-network\] (Services|Networking|Conntrack|KubeProxy|EndpointSlice |Traffic Distribution|Topology Hints|HostPort|` +
		`DNS .*(for services|for the cluster)|LocalhostNodePorts|Connectivity|.Feature:IPv6DualStack|Service CIDRs|NoSNAT)`
	// These tests need a cloud provider, the Internet, SCTP or a cluster of their own, or do not involve a Service.
	upstreamSkip = `Disruptive|SCTP|Serial|Provider:|Networking-Performance|Internet connection|Granular Checks: Pods|pull an image`
)

var (
	upstreamBinary      = flag.String("upstream", "", "the absolute path of Kubernetes' e2e.test, with ginkgo in the same directory")
	upstreamImages      = flag.String("upstream-images", "", "the absolute path of a directory with the tests' images, as *.tar archives")
	upstreamFocus       = flag.String("upstream-focus", defaultFocus, "a regular expression that selects upstream's tests")
	upstreamParallelism = flag.String("upstream-procs", "8", "how many of upstream's tests run at once")
	upstreamBaseline    = flag.Bool("upstream-baseline", false, "also run upstream's tests with kube-proxy, for comparison")
)

func listUpstreamImages() []string {
	if *upstreamImages == "" {
		return nil
	}
	return sandbox.Must(filepath.Glob(filepath.Join(*upstreamImages, "*.tar")))
}

func TestUpstream(t *testing.T) {
	if *upstreamBinary == "" {
		t.Skip("needs -upstream and -upstream-images")
	}
	for _, mode := range []struct{ setting, expected string }{{"auto", "nftables"}, {"ebpf", "ebpf"}} {
		t.Run(mode.setting, func(t *testing.T) {
			c := getCluster(t)
			c.mustRunScript(t, `kubectl -n kube-system patch daemonset/kube-proxy -p '{"spec":{"template":{"spec":{"containers":[
				{"name":"kube-proxy","image":"`+sluiceImage+`","env":[{"name":"SLUICE_PROXY_MODE","value":"`+mode.setting+`"}]}]}}}}'
				kubectl -n kube-system rollout status daemonset/kube-proxy`)
			requireProxy(t, mode.expected, c.nodes...)
			c.runUpstreamTests(t)
		})
	}
	if *upstreamBaseline {
		t.Run(kubeProxy, func(t *testing.T) { getCluster(t).runUpstreamTests(t) })
	}
}

func (c *cluster) runUpstreamTests(t *testing.T) {
	// Stop the client pods, whose load would only slow the tests.
	c.mustRunScript(t, `kubectl patch daemonset/client -p '{"spec":{"template":{"spec":{"nodeSelector":{"pool":"none"}}}}}'`)
	defer c.mustRunScript(t, `kubectl patch daemonset/client -p '{"spec":{"template":{"spec":{"nodeSelector":null}}}}'`)
	cmd := exec.Command(filepath.Join(filepath.Dir(*upstreamBinary), "ginkgo"), "--no-color", "--silence-skips", "--fail-on-empty",
		"--procs="+*upstreamParallelism, "--focus="+*upstreamFocus, "--skip="+upstreamSkip,
		*upstreamBinary, "--", "--provider=skeleton", "--kubeconfig="+c.api.AdminKubeconfig(), "--disable-log-dump", "--dump-logs-on-failure=false")
	cmd.Stdout, cmd.Stderr = os.Stdout, os.Stderr
	cmd.Env = append(os.Environ(), "HOME="+getStatePath("home"))
	sandbox.RequireNoError(t, c.bed.Switch.Do(cmd.Run))
}
