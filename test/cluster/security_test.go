//go:build linux

package cluster

import (
	"encoding/json"
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"testing"

	eventsv1 "k8s.io/api/events/v1"

	"sluice/internal/admin/api"
	"sluice/internal/linux/testbed"
	"sluice/test/framework/apiserver"
	"sluice/test/framework/sandbox"
	"sluice/test/framework/sluicebin"
)

func TestWhatAServiceMayNotTakeBecomesAnEvent(t *testing.T) {
	c := newCluster(t)
	failingBackend := c.addService(1, "", c.red)
	c.addService(2, fmt.Sprintf(`externalIPs: [203.0.113.1, "::ffff:203.0.113.2", 198.51.100.1, "::ffff:198.51.100.2", %s]`, failingBackend.Addr.Addr()), c.blue)
	// The API server checks external IPs for loopback and link-local addresses, but not a status.
	c.addService(3, "type: LoadBalancer, allocateLoadBalancerNodePorts: false", c.blue)
	sandbox.RequireNoError(t, c.api.Patch(apiserver.Services+"/s3/status", `status: {loadBalancer: {ingress: [{ip: 203.0.113.3},
  {ip: 127.0.0.1}, {ip: "::ffff:127.0.0.2"}, {ip: "127.0.0.03"}, {ip: 169.254.7.1}, {ip: "::ffff:169.254.7.2"}, {ip: 0.0.0.0},
  {ip: 224.0.0.1}, {ip: 255.255.255.255}, {ip: "::1"}, {ip: "fe80::1"}]}}`))
	c.start("--allowed-external-ips=203.0.113.0/24,10.96.0.0/12")

	c.waitForReply(testbed.To(testbed.TCP, netip.MustParseAddr("203.0.113.2"), 80), c.blue)
	c.waitForReply(failingBackend, c.red)
	var services []api.Service
	sandbox.RequireNoError(t, json.Unmarshal([]byte(sandbox.Must(c.node.Run(sluicebin.Path(), "get", "services", "-o", "json"))), &services))
	var served []string
	for _, s := range services {
		for _, f := range s.Frontends {
			if f.State != "conflict" && s.Name != "kubernetes" {
				served = append(served, fmt.Sprint(s.Name, " ", f.Address.Addr()))
			}
		}
	}
	slices.Sort(served)
	expected := []string{"s1 10.96.0.101", "s2 10.96.0.102", "s2 203.0.113.1", "s2 203.0.113.2", "s3 10.96.0.103", "s3 203.0.113.3"}
	if !slices.Equal(served, expected) {
		t.Errorf("served: got %q, expected %q", served, expected)
	}
	c.waitForEvents(slices.Concat(
		[]string{"node Normal Starting", "s2 Warning ExternalIPRefused", "s2 Warning ExternalIPRefused", "s2 Warning FrontendConflict"},
		slices.Repeat([]string{"s3 Warning AddressRefused"}, 10))...)
}

// The metadata address is checked by its event alone: nothing is sent to it.
func TestExternalIPsDoNotCaptureInfrastructure(t *testing.T) {
	c := newCluster(t)
	sandbox.RequireNoError(t, c.api.Create(apiserver.Nodes, `{metadata: {name: other}, status: {addresses: [{type: InternalIP, address: 203.0.113.7}]}}`))
	c.addService(1, "externalIPs: [100.100.100.200, 203.0.113.7]", c.red)
	proxy := c.start()
	c.waitForReply(testbed.To(testbed.TCP, netip.MustParseAddr("203.0.113.7"), 80), c.red)
	if strings.Contains(proxy.Log(), "Watching all Nodes") {
		t.Error("the proxy watches all Nodes, though no Service has a system port")
	}

	c.addService(2, "", c.blue)
	sandbox.RequireNoError(t, c.api.Patch(apiserver.Services+"/s2", `spec: {ports: [{port: 22}], externalIPs: [203.0.113.7, 203.0.113.8]}`))
	c.waitForReply(testbed.To(testbed.TCP, netip.MustParseAddr("203.0.113.8"), 22), c.blue)
	c.waitForEvents("node Normal Starting", "s1 Warning ExternalIPRefused", "s2 Warning ExternalIPRefused")
	if output, _ := c.node.Run(sluicebin.Path(), "explain", "203.0.113.7:22"); !strings.Contains(output, "No frontend matches") {
		t.Errorf("the other node's SSH port has a frontend:\n%s", output)
	}
}

func TestServiceThatGrowsPastALimitKeepsServing(t *testing.T) {
	c := newCluster(t)
	clusterIP := c.addService(1, "externalIPs: [198.18.0.1]", c.red)
	c.start()
	c.waitForReply(clusterIP, c.red)
	ports, addrs := []string{"{name: http, port: 80}"}, []string(nil)
	for i := range 400 {
		ports, addrs = append(ports, fmt.Sprintf("{name: p%d, port: %d}", i, 100+i)), append(addrs, fmt.Sprintf("198.18.%d.%d", i/200, 1+i%200))
	}
	sandbox.RequireNoError(t, c.api.Patch(apiserver.Services+"/s1",
		fmt.Sprintf(`spec: {ports: [%s], externalIPs: [%s]}`, strings.Join(ports, ", "), strings.Join(addrs, ", "))))
	sandbox.RequireNoError(t, c.api.Patch(apiserver.EndpointSlices+"/s1", fmt.Sprintf(`ports: [{name: http, port: %d}]`, backendPort)))
	c.waitForEvents("node Normal Starting", "s1 Warning ServiceTooLarge")
	c.waitForReply(testbed.To(testbed.TCP, netip.MustParseAddr("198.18.0.2"), 80), c.red)
	c.waitForReply(clusterIP, c.red)
}

// waitForEvents waits until the proxy's events, sorted, are exactly these.
func (c *cluster) waitForEvents(expected ...string) {
	c.Helper()
	c.waitUntil(func() error {
		var list eventsv1.EventList
		err := c.api.Get(apiserver.Events, &list)
		var got []string
		for _, e := range list.Items {
			if e.ReportingController == "kube-proxy" && e.Regarding.UID != "" {
				got = append(got, fmt.Sprint(e.Regarding.Name, " ", e.Type, " ", e.Reason))
			}
		}
		if slices.Sort(got); !slices.Equal(got, expected) {
			return fmt.Errorf("events: got %q, expected %q (%w)", got, expected, err)
		}
		return nil
	})
}
