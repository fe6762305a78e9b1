//go:build linux

package cluster

import (
	"errors"
	"fmt"
	"net/http"
	"os/exec"
	"strings"
	"syscall"
	"testing"
	"time"

	"sluice/internal/linux/testbed"
	"sluice/test/framework/apiserver"
	"sluice/test/framework/sandbox"
	"sluice/test/framework/sluicebin"
)

func TestOutageAndExpiredWatchFailNoRequest(t *testing.T) {
	c := newCluster(t)
	steady, moved, gone := c.addService(1, "", c.red), c.addService(2, "", c.red), c.addService(3, "", c.red)
	proxy := c.start()
	c.waitForReply(gone, c.red)
	defer c.startLoad(steady)()

	// A restarted server remembers no changes from before its start, so the proxy must list again.
	sandbox.RequireNoError(t, proxy.Signal(syscall.SIGSTOP))
	sandbox.RequireNoError(t, c.api.Restart())
	c.setBackend(2, c.blue)
	sandbox.RequireNoError(t, c.api.Delete(apiserver.Services+"/s3"))
	sandbox.RequireNoError(t, c.api.Restart())
	sandbox.RequireNoError(t, proxy.Signal(syscall.SIGCONT))
	c.waitForReply(moved, c.blue)
	c.waitForReply(gone, nil)

	// A proxy that starts during an outage must leave the kernel as it is.
	c.api.Kill()
	sandbox.RequireNoError(t, proxy.Stop())
	c.start()
	c.waitForPage(healthURL+"/livez", http.StatusServiceUnavailable, "")
	sandbox.RequireNoError(t, c.api.Restart())
	c.setBackend(2, c.red)
	c.waitForReply(moved, c.red)
}

func TestServerWithoutServiceCIDRsOrStreamingLists(t *testing.T) {
	c := newCluster(t, "--emulated-version=1.31", "--feature-gates=WatchList=false")
	if c.api.Get(apiserver.ServiceCIDRs, nil) == nil {
		t.Fatal("the server has ServiceCIDRs")
	}
	service := c.addService(1, "", c.red)
	c.start()
	c.waitForReply(service, c.red)
	c.setBackend(1, c.blue)
	c.waitForReply(service, c.blue)
}

func TestRefusedTransactionShowsAndIsRetried(t *testing.T) {
	c := newCluster(t)
	service := c.addService(1, "", c.red)
	c.start("--iptables-sync-period=1s")
	c.waitForReply(service, c.red)

	// The kernel lets only its owner change an owned table, and deletes it with the owner's socket.
	owner := exec.Command("nft", "-i")
	commands := sandbox.Must(owner.StdinPipe())
	sandbox.Must(c.node.Start(owner))
	sandbox.Must(fmt.Fprintln(commands, "delete table ip sluice; add table ip sluice { flags owner; }"))
	c.waitForPage(healthURL+"/livez", http.StatusServiceUnavailable, `"healthy":false`)
	c.setBackend(1, c.blue)
	c.waitForPage(metricsURL+"/metrics", http.StatusOK, "\nkubeproxy_sync_proxy_rules_endpoint_changes_pending 1\n")
	_, metrics, _ := c.node.Get(metricsURL + "/metrics")
	if failures := `nftables_sync_failures_total{ip_family="IPv4"} `; !strings.Contains(metrics, failures) || strings.Contains(metrics, failures+"0") {
		t.Errorf("no failure was counted:\n%s", metrics)
	}

	sandbox.RequireNoError(t, commands.Close())
	c.waitForReply(service, c.blue)
	c.waitForPage(healthURL+"/livez", http.StatusOK, `"healthy":true`)
}

func TestNewNodeIPAndPodCIDRFailNoRequest(t *testing.T) {
	c := newCluster(t)
	service := c.addService(1, "", c.red)
	sandbox.RequireNoError(t, c.api.Patch(apiserver.Services+"/s1", `{spec: {type: NodePort, ports: [{port: 80, nodePort: 30080}]}}`))
	c.start("--detect-local-mode=NodeCIDR", "--nodeport-addresses=primary")
	before, after := c.node.IP[testbed.IPv4], c.node.Gateway[testbed.IPv4]
	c.waitForReply(testbed.To(testbed.TCP, before, 30080), c.red)
	c.waitForReply(testbed.To(testbed.TCP, after, 30080), nil)
	waitForSource := func(expected fmt.Stringer) {
		c.waitUntil(func() error {
			reply, err := c.client.Request(service, testbed.DefaultTimeout)
			if reply.Client.String() != expected.String() {
				err = errors.Join(err, fmt.Errorf("the backend saw %s, expected %s", reply.Client, expected))
			}
			return err
		})
	}
	waitForSource(c.client.IP[testbed.IPv4])
	defer c.startLoad(service)()

	sandbox.RequireNoError(t, c.api.Delete(apiserver.Nodes+"/node"))
	c.waitForPage(healthURL+"/healthz", http.StatusServiceUnavailable, `"nodeEligible":false`)
	c.addNode(after, testbed.MustPrefixes("10.244.99.0/24", "fd00::/64")[testbed.IPv4])
	c.waitForReply(testbed.To(testbed.TCP, after, 30080), c.red)
	c.waitForReply(testbed.To(testbed.TCP, before, 30080), nil)
	waitForSource(after) // the client no longer counts as a pod
	c.waitForPage(healthURL+"/healthz", http.StatusOK, "")
}

func TestRotatedTokenIsPickedUp(t *testing.T) {
	c := newCluster(t)
	service := c.addService(1, "", c.red)
	sandbox.RequireNoError(t, c.bed.WriteFile("token", []byte("expired")))
	sandbox.RequireNoError(t, c.bed.WriteFile("rotating", fmt.Appendf(nil, `{kind: Config, apiVersion: v1, current-context: c,
  clusters: [{name: c, cluster: {server: %q, certificate-authority: %q}}],
  users: [{name: c, user: {tokenFile: %q}}], contexts: [{name: c, context: {cluster: c, user: c}}]}`,
		c.api.URL, c.api.CAFile, c.bed.Path("token"))))
	sandbox.StartProxy(t, c.node, testbed.Proxy{Path: sluicebin.Path(), Kubeconfig: c.bed.Path("rotating")})
	c.waitForPage(metricsURL+"/metrics", http.StatusOK, `rest_client_requests_total{code="401"`)
	sandbox.RequireNoError(t, c.bed.WriteFile("token", []byte(apiserver.ProxyToken)))
	// client-go reads the file once a minute, and its backoff has grown to as much by then.
	sandbox.RequireNoError(t, testbed.WaitUntilTimeout(3*time.Minute, func() error {
		_, err := c.client.Request(service, time.Second)
		return err
	}))
}
