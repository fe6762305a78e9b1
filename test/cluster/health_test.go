//go:build linux

package cluster

import (
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"os"
	"regexp"
	"strings"
	"testing"
	"time"

	"sluice/internal/admin/api"
	"sluice/internal/linux/testbed"
	"sluice/test/framework/apiserver"
	"sluice/test/framework/sandbox"
	"sluice/test/framework/sluicebin"
)

// waitForCommand waits until a command of Sluice's prints the pattern, and succeeds or fails as expected.
func (c *cluster) waitForCommand(command string, expectSuccess bool, pattern string) {
	c.Helper()
	c.waitUntil(func() error {
		out, err := c.node.Run(sluicebin.Path(), strings.Fields(command)...)
		if (err == nil) != expectSuccess || !regexp.MustCompile(pattern).MatchString(out) {
			return errors.Join(fmt.Errorf("%s: expected success %t and %s, got:\n%s", command, expectSuccess, pattern, out), err)
		}
		return nil
	})
}

func (c *cluster) waitForHealth(status int, paths ...string) {
	c.Helper()
	for _, path := range paths {
		c.waitForPage(healthURL+path, status, "")
	}
}

func TestHealthReflectsTheSource(t *testing.T) {
	c := newCluster(t)
	service := c.addService(1, "", c.red)
	allPaths := []string{"/healthz", "/livez", "/readyz"}

	// The server knows this user, who has no role.
	kubeconfig := strings.Replace(string(sandbox.Must(os.ReadFile(c.api.AdminKubeconfig()))), `"admin"}`, `"admin", as: nobody}`, 1)
	sandbox.RequireNoError(t, c.bed.WriteFile("forbidden", []byte(kubeconfig)))
	proxy := sandbox.StartProxy(t, c.node, testbed.Proxy{Path: sluicebin.Path(), Kubeconfig: c.bed.Path("forbidden")})
	c.waitForCommand("status", false, `(?s)not yet synced.*forbidden`)
	c.waitForCommand("ready", false, "not yet synced")
	c.waitForHealth(http.StatusServiceUnavailable, allPaths...)
	c.waitForPage(metricsURL+"/metrics", http.StatusOK, "\nsluice_synced 0\n")
	sandbox.RequireNoError(t, proxy.Stop())

	proxy = c.start("--hostname-override=misspelt")
	c.waitForCommand("status", false, `no Node "misspelt"; check --hostname-override`)
	sandbox.RequireNoError(t, proxy.Stop())

	sandbox.RequireNoError(t, c.api.Create(apiserver.Services, `{metadata: {name: headless}, spec: {clusterIP: None}}`))
	sandbox.RequireNoError(t, c.api.Create(apiserver.Services,
		`{metadata: {name: foreign, labels: {service.kubernetes.io/service-proxy-name: other}}, spec: {ports: [{port: 80}]}}`))
	sandbox.StartProxy(t, c.node, testbed.Proxy{
		Path: sluicebin.Path(), Kubeconfig: c.api.Kubeconfig,
		Env: []string{"HTTP2_READ_IDLE_TIMEOUT_SECONDS=1", "HTTP2_PING_TIMEOUT_SECONDS=5"}, // client-go's 30 s and 15 s
	})
	c.waitForReply(service, c.red)
	c.waitForHealth(http.StatusOK, allPaths...)
	c.waitForCommand("status", true, `(?s)connected; the data is \d+s old.*Skipped +none`)

	// Dropped packets, unlike a reset, leave the watches open.
	sandbox.Must(c.bed.Switch.Run("nft", "add table ip outage; add chain ip outage in { type filter hook input priority 0; };"+
		"add rule ip outage in iif != lo tcp dport 6443 drop"))
	cutAt := time.Now()
	c.waitForCommand("status", false, `the last good state keeps serving, and is \d+s old`)
	for _, command := range []string{"get services", "get endpoints -o json", "explain default/s1", "verify"} {
		c.waitForCommand(command, true, `The data is \d+s old, and the source is failing`)
	}
	outage := time.Since(cutAt)
	var freshness api.Freshness
	sandbox.RequireNoError(t, json.Unmarshal([]byte(sandbox.Must(c.node.Run(sluicebin.Path(), "verify", "-o", "json"))), &freshness))
	if freshness.DataAgeSeconds < outage.Seconds() {
		t.Errorf("the data is %.1f s old after an outage of %s", freshness.DataAgeSeconds, outage)
	}
	c.waitForHealth(http.StatusOK, allPaths...)
	sandbox.Must(c.bed.Switch.Run("nft", "delete table ip outage"))
	c.waitForCommand("status", true, `connected; the data is [0-3]s old`)
}

func TestFirewallOpensOnlyBoundHealthCheckPorts(t *testing.T) {
	c := newCluster(t)
	const spec = "type: LoadBalancer, externalTrafficPolicy: Local, allocateLoadBalancerNodePorts: false, healthCheckNodePort: "
	daemon := sandbox.Must(c.node.Serve(31000, testbed.TCP))
	c.addService(1, spec+"31000", c.red)
	c.addService(2, spec+"31001", c.red)
	sandbox.Must(c.node.Run("sh", "-ec", "iptables -P INPUT DROP; iptables -A INPUT -i lo -j ACCEPT; iptables -A INPUT -m conntrack --ctstate ESTABLISHED -j ACCEPT"))
	c.start("--iptables-sync-period=1s")
	waitForPort := func(port int) {
		c.waitUntil(func() error {
			_, _, err := c.client.Get(fmt.Sprintf("http://%s:%d/", c.node.IP[testbed.IPv4], port))
			return err
		})
	}
	waitForPort(31001)
	if _, err := c.client.Request(testbed.To(testbed.TCP, c.node.IP[testbed.IPv4], 31000), time.Second); err == nil {
		t.Error("the firewall lets clients reach the program that holds the port")
	}
	sandbox.RequireNoError(t, daemon.Close())
	waitForPort(31000)
}
