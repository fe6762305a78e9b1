//go:build linux

package cluster

import (
	"fmt"
	"net/http"
	"net/netip"
	"os/exec"
	"slices"
	"strings"
	"testing"

	dto "github.com/prometheus/client_model/go"
	"github.com/prometheus/common/expfmt"
	"github.com/prometheus/common/model"

	"sluice/internal/linux/testbed"
	"sluice/test/framework/apiserver"
	"sluice/test/framework/sandbox"
	"sluice/test/framework/sluicebin"
)

func TestConflictsAndFailuresBecomeEvents(t *testing.T) {
	c := newCluster(t)
	contested := netip.MustParseAddr("203.0.113.1")
	c.addService(1, "externalIPs: [203.0.113.1]", c.red)
	loser := c.addService(2, "externalIPs: [203.0.113.1]", c.blue)
	portHolder := sandbox.Must(c.node.Serve(31000, testbed.TCP))
	c.addService(3, "type: LoadBalancer, externalTrafficPolicy: Local, healthCheckNodePort: 31000, allocateLoadBalancerNodePorts: false", c.red)
	c.start("--iptables-sync-period=1s")

	c.waitForReply(testbed.To(testbed.TCP, contested, 80), c.red)
	c.waitForReply(loser, c.blue)
	c.waitForPage(metricsURL+"/metrics", http.StatusOK, "\nsluice_conflicts 1\n")
	c.waitForEvents("node Normal Starting", "s2 Warning FrontendConflict", "s3 Warning FailedToStartServiceHealthcheck")

	sandbox.RequireNoError(t, portHolder.Close())
	c.waitForPage("http://127.0.0.1:31000/", http.StatusOK, `"localEndpoints": 1`)
	sandbox.RequireNoError(t, c.api.Delete(apiserver.Services+"/s1"))
	c.waitForReply(testbed.To(testbed.TCP, contested, 80), c.blue)
}

func TestCheck(t *testing.T) {
	c := newCluster(t)
	check := func(prefix []string, args ...string) (string, error) {
		command := slices.Concat(prefix, []string{sluicebin.Path()}, args, []string{"--kubeconfig=" + c.api.Kubeconfig, "--conntrack-max-per-core=0"})
		out, err := c.node.Run(command[0], command[1:]...)
		return fmt.Sprint(out, err), err
	}
	if out, err := check(nil, "check", "--hostname-override=node"); err != nil || !strings.Contains(out, "would run in mode nftables") {
		t.Errorf("on a sound node: %s", out)
	}
	if out, err := check(nil, "check", "--hostname-override=other"); err == nil || !strings.Contains(out, `nodes "other" not found`) {
		t.Errorf("with a wrong name: %s", out)
	}
	if left := sandbox.Must(c.node.Run("nft", "list", "ruleset")); left != "" {
		t.Errorf("check left:\n%s", left)
	}

	withoutNetAdmin := []string{"setpriv", "--bounding-set=-net_admin"}
	for _, args := range [][]string{{"check"}, {"--conntrack-tcp-timeout-established=0", "--conntrack-tcp-timeout-close-wait=0"}} {
		out, err := check(withoutNetAdmin, append(args, "--proxy-mode=nftables", "--oom-score-adj=0")...)
		if err == nil || !strings.Contains(out, "mode nftables needs the NET_ADMIN capability") || !strings.Contains(out, "grant the container NET_ADMIN") {
			t.Errorf("%v without privileges: %s", args, out)
		}
	}
}

// describeMetric gives what a dashboard depends on: the type, the labels and the buckets.
func describeMetric(family *dto.MetricFamily) string {
	sample := family.GetMetric()[0]
	words := []string{family.GetType().String()}
	for _, label := range sample.GetLabel() {
		words = append(words, label.GetName())
	}
	for _, bucket := range sample.GetHistogram().GetBucket() {
		words = append(words, fmt.Sprint(bucket.GetUpperBound()))
	}
	return strings.Join(words, " ")
}

// collectMetrics runs a proxy until it has done each kind of work, and returns its metrics.
func (c *cluster) collectMetrics(path, mode string, service testbed.Target) map[string]*dto.MetricFamily {
	proxy := sandbox.StartProxy(c, c.node, testbed.Proxy{Path: path, Mode: mode, Kubeconfig: c.api.Kubeconfig})
	defer proxy.Kill()
	c.waitForPage(metricsURL+"/metrics", http.StatusOK, "sync_full_proxy_rules_duration_seconds_count")
	for _, backend := range []*testbed.Host{c.blue, c.red} {
		c.setBackend(1, backend)
		c.waitForReply(service, backend)
	}
	c.waitForPage(healthURL+"/healthz", http.StatusOK, "")
	c.waitForPage(healthURL+"/livez", http.StatusOK, "")
	c.waitForPage(metricsURL+"/proxyMode", http.StatusOK, mode)
	c.waitForPage(metricsURL+"/configz", http.StatusOK, `"kubeproxy.config.k8s.io"`)
	c.waitForPage(metricsURL+"/metrics/slis", http.StatusOK, "process_start_time_seconds")
	c.waitForPage(metricsURL+"/metrics", http.StatusOK, "network_programming_duration_seconds_count")
	_, text, err := c.node.Get(metricsURL + "/metrics")
	sandbox.RequireNoError(c, err)
	parser := expfmt.NewTextParser(model.UTF8Validation)
	return sandbox.Must(parser.TextToMetricFamilies(strings.NewReader(text)))
}

func TestMetricsMatchKubeProxys(t *testing.T) {
	stock, err := exec.LookPath("kube-proxy")
	sandbox.Require(t, "kube-proxy", err)
	c := newCluster(t)
	service := c.addService(1, "", c.red)
	for _, mode := range []string{"nftables", "iptables"} {
		kubeProxyResults, sluiceResults := c.collectMetrics(stock, mode, service), c.collectMetrics(sluicebin.Path(), mode, service)
		for name, family := range kubeProxyResults {
			if !strings.HasPrefix(name, "kubeproxy_") && name != "rest_client_requests_total" && name != "rest_client_request_duration_seconds" {
				continue
			}
			if sluiceResults[name] == nil {
				t.Errorf("mode %s lacks %s", mode, name)
			} else if got, expected := describeMetric(sluiceResults[name]), describeMetric(family); got != expected {
				t.Errorf("mode %s, %s: got %s, expected %s", mode, name, got, expected)
			}
		}
	}
}
