//go:build linux

// Package cluster tests the binary against a real API server, with the stock role.
package cluster

import (
	"fmt"
	"net/netip"
	"os"
	"strings"
	"testing"
	"time"

	"sluice/internal/linux/testbed"
	"sluice/test/framework/apiserver"
	"sluice/test/framework/sandbox"
	"sluice/test/framework/sluicebin"
)

func TestMain(m *testing.M) { os.Exit(sandbox.MainWithSluice(m)) }

const (
	backendPort = 8080
	metricsURL  = "http://127.0.0.1:10249"
	healthURL   = "http://127.0.0.1:10256"
)

// cluster is an API server, and a node with a client and two backends.
type cluster struct {
	*testing.T
	bed               *testbed.Testbed
	api               *apiserver.Server
	node              *testbed.Node
	client, red, blue *testbed.Host
}

func newCluster(t *testing.T, serverFlags ...string) *cluster {
	sandbox.Require(t, "kube-apiserver", apiserver.Installed())
	t.Parallel()
	c := &cluster{T: t, bed: sandbox.New(t)}
	c.api = sandbox.Must(apiserver.Start(c.bed, serverFlags...))
	c.node = sandbox.Must(c.bed.AddNode("node", testbed.NodeOptions{}))
	c.client, c.red, c.blue = sandbox.Must(c.node.AddPod("client")), sandbox.Must(c.node.AddPod("red")), sandbox.Must(c.node.AddPod("blue"))
	sandbox.Must(c.red.Serve(backendPort))
	sandbox.Must(c.blue.Serve(backendPort))
	c.addNode(c.node.IP[testbed.IPv4], c.node.PodCIDR[testbed.IPv4])
	return c
}

func (c *cluster) addNode(ip netip.Addr, pods netip.Prefix) {
	sandbox.RequireNoError(c, c.api.Create(apiserver.Nodes, fmt.Sprintf(
		`{metadata: {name: node}, spec: {podCIDRs: [%s]}, status: {addresses: [{type: InternalIP, address: %s}]}}`, pods, ip)))
}

func (c *cluster) start(args ...string) *testbed.Process {
	return sandbox.StartProxy(c, c.node, testbed.Proxy{Path: sluicebin.Path(), Kubeconfig: c.api.Kubeconfig}, args...)
}

// addService makes Service number n, with further fields of its spec, and returns its cluster IP's port.
func (c *cluster) addService(n int, spec string, backend *testbed.Host) testbed.Target {
	ip := apiserver.ServiceCIDR.Numbered(100 + n)[testbed.IPv4]
	sandbox.RequireNoError(c, c.api.Create(apiserver.Services, fmt.Sprintf(
		`{metadata: {name: s%d}, spec: {clusterIP: %s, ports: [{port: 80}], %s}}`, n, ip, spec)))
	sandbox.RequireNoError(c, c.api.Create(apiserver.EndpointSlices, fmt.Sprintf(
		`{metadata: {name: s%d, labels: {kubernetes.io/service-name: s%[1]d}}, addressType: IPv4, ports: [{port: %d}], endpoints: []}`, n, backendPort)))
	c.setBackend(n, backend)
	return testbed.To(testbed.TCP, ip, 80)
}

func (c *cluster) setBackend(n int, backend *testbed.Host) {
	sandbox.RequireNoError(c, c.api.Patch(fmt.Sprint(apiserver.EndpointSlices, "/s", n), fmt.Sprintf(
		`{metadata: {annotations: {endpoints.kubernetes.io/last-change-trigger-time: %q}}, endpoints: [{addresses: [%s], nodeName: node}]}`,
		time.Now().Format(time.RFC3339Nano), backend.IP[testbed.IPv4])))
}

func (c *cluster) waitUntil(check func() error) {
	c.Helper()
	sandbox.RequireNoError(c, testbed.WaitUntil(check))
}

// waitForReply waits until a backend answers the client, or with nil until none does.
func (c *cluster) waitForReply(to testbed.Target, expected *testbed.Host) {
	c.Helper()
	name := ""
	if expected != nil {
		name = expected.Name
	}
	c.waitUntil(func() error {
		reply, err := c.client.Request(to, 500*time.Millisecond)
		if reply.Server == name {
			return nil
		}
		return fmt.Errorf("%s: got %v, %w", to, reply, err)
	})
}

func (c *cluster) waitForPage(url string, expectedStatus int, expectedText string) {
	c.Helper()
	c.waitUntil(func() error {
		status, body, err := c.node.Get(url)
		if err == nil && (status != expectedStatus || !strings.Contains(body, expectedText)) {
			err = fmt.Errorf("%s: got %d, expected %d with %q:\n%s", url, status, expectedStatus, expectedText, body)
		}
		return err
	})
}

// startLoad keeps requests flowing, and returns a function that checks that none failed.
func (c *cluster) startLoad(to testbed.Target) (stop func()) {
	generator := c.client.StartLoad(5*time.Millisecond, to)
	return func() {
		c.Helper()
		if counts := generator.Stop(); len(counts.Failures) > 0 || counts.Total() == 0 {
			c.Errorf("of %d requests, these failed: %v", counts.Total(), counts.Failures)
		}
	}
}
