//go:build linux

package main

import (
	"errors"
	"fmt"
	"net/netip"
	"strings"

	"golang.org/x/sync/errgroup"
	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"sluice/internal/linux/testbed"
	"sluice/test/framework/apiserver"
)

const (
	backendPort = 8080
	// One pod answers for all these addresses, which are the bulk Services' endpoints.
	bulkRange = "10.244.128.0/17"

	// The numbers of the Services beside the bulk.
	watched    = -1 // whose changes are timed
	timed      = -2 // whose data path is timed
	timedRange = -3 // the same with a range of 50,000 ports, or for kube-proxy with one port

	timedPort     = 7070
	timedNodePort = 30000
)

// testEnv is the cluster that every proxy under test follows. All backends are on a node with no proxy.
type testEnv struct {
	bed              *testbed.Testbed
	api              *apiserver.Server
	backends         *testbed.Node
	blue, red, green *testbed.Host
	baseline         *proxyUnderTest // a node with no proxy
}

// proxyUnderTest is a proxy's node, with a client inside and one outside.
type proxyUnderTest struct {
	name                string
	proxy               testbed.Proxy
	node                *testbed.Node
	pod, externalClient *testbed.Host
	process             *testbed.Process
}

func newTestEnv() (w *testEnv, err error) {
	w = &testEnv{}
	if w.bed, err = testbed.New(); err != nil {
		return nil, err
	}
	// The newer allocator of cluster IPs takes quadratic time to fill a large cluster.
	if w.api, err = apiserver.Start(w.bed, "--emulated-version=1.33", "--feature-gates=MultiCIDRServiceAllocator=false"); err != nil {
		return nil, err
	}
	if w.backends, err = w.bed.AddNode("backends", testbed.NodeOptions{}); err != nil {
		return nil, err
	}
	for name, pod := range map[string]**testbed.Host{"blue": &w.blue, "red": &w.red, "green": &w.green} {
		if *pod, err = w.backends.AddPod(name); err != nil {
			return nil, err
		}
		if _, err = (*pod).Serve(backendPort, testbed.TCP); err != nil {
			return nil, err
		}
	}
	if err := errors.Join(runIPCommand(w.blue, "route add local %s dev lo", bulkRange),
		runIPCommand(w.backends.Host, "route add %s via %s", bulkRange, w.blue.IP[testbed.IPv4])); err != nil {
		return nil, err
	}
	w.baseline, err = w.addNode("no proxy")
	return w, err
}

func runIPCommand(h *testbed.Host, format string, args ...any) error {
	_, err := h.Run("ip", strings.Fields(fmt.Sprintf(format, args...))...)
	return err
}

func (w *testEnv) addProxyUnderTest(name string) (*proxyUnderTest, error) {
	c, err := w.addNode(name)
	if err == nil {
		c.proxy, err = parseProxy(name, w.api.Kubeconfig)
	}
	return c, err
}

func (w *testEnv) addNode(name string) (c *proxyUnderTest, err error) {
	c = &proxyUnderTest{name: name}
	nodeName := fmt.Sprint("node", len(w.bed.Nodes))
	if c.node, err = w.bed.AddNode(nodeName, testbed.NodeOptions{Masquerade: true}); err != nil {
		return nil, err
	}
	if c.pod, err = c.node.AddPod(nodeName + "-pod"); err != nil {
		return nil, err
	}
	if c.externalClient, err = w.bed.AddExternalHost(nodeName+"-out", c.node); err != nil {
		return nil, err
	}
	if *firewall {
		_, err = c.node.Run("iptables-nft", "-P", "FORWARD", "ACCEPT")
	}
	return c, errors.Join(err,
		runIPCommand(c.node.Host, "route add %s via %s", bulkRange, w.backends.IP[testbed.IPv4]),
		// Replies take the route that masquerading would give them, on the baseline too.
		runIPCommand(w.backends.Host, "route add %s via %s", c.externalClient.IP[testbed.IPv4], c.node.IP[testbed.IPv4]),
		w.api.Create(apiserver.Nodes, fmt.Sprintf(
			`{metadata: {name: %s}, status: {addresses: [{type: InternalIP, address: %s}]}}`, nodeName, c.node.IP[testbed.IPv4])))
}

func clusterIP(service int) netip.Addr {
	n := service + 1000
	return netip.AddrFrom4([4]byte{10, byte(100 + n>>16), byte(n >> 8), byte(n)})
}

func isUDP(service int) bool { return service%10 == 5 }

// createServices makes the Services. A tenth are UDP, and a twentieth have a NodePort, while those last.
func (w *testEnv) createServices() error {
	timedPorts := fmt.Sprintf("type: NodePort, ports: [{name: tcp, port: 80, nodePort: %d}, {name: udp, protocol: UDP, port: 80, nodePort: %[1]d}]", timedNodePort)
	err := errors.Join(
		w.addService(timed, timedPorts, []netip.Addr{w.blue.IP[testbed.IPv4]}),
		w.addService(timedRange, fmt.Sprintf("ports: [{name: tcp, port: %d}]", timedPort), []netip.Addr{w.blue.IP[testbed.IPv4]}),
		w.api.Patch(apiserver.Services+"/"+getServiceName(timedRange), `{metadata: {annotations: {sluice/port-ranges: tcp=1-50000}}}`),
		w.addService(watched, "ports: [{name: tcp, port: 80}]", []netip.Addr{w.blue.IP[testbed.IPv4]}))
	var writers errgroup.Group
	writers.SetLimit(8)
	for i := range *services {
		spec := "ports: [{name: tcp, port: 80}]"
		if isUDP(i) {
			spec = "ports: [{name: udp, protocol: UDP, port: 80}]"
		} else if i%20 == 0 && i < 40000 {
			spec += ", type: NodePort"
		}
		writers.Go(func() error { return w.addService(i, spec, bulkEndpoints(i, 0)) })
	}
	return errors.Join(err, writers.Wait())
}

// bulkEndpoints are a Service's endpoints at a step of its rollout, which adds one and then drops one.
func bulkEndpoints(service, step int) []netip.Addr {
	addrs := make([]netip.Addr, *endpoints+step%2)
	for i := range addrs {
		n := (service**endpoints + step/2 + i) % (127 * 250)
		addrs[i] = netip.AddrFrom4([4]byte{10, 244, byte(128 + n/250), byte(1 + n%250)})
	}
	return addrs
}

func getServiceName(service int) string { return fmt.Sprint("s", service) }

func (w *testEnv) addService(service int, spec string, backends []netip.Addr) error {
	err := w.api.Create(apiserver.Services, fmt.Sprintf(`{metadata: {name: %s}, spec: {clusterIP: %s, %s}}`, getServiceName(service), clusterIP(service), spec))
	return errors.Join(err, w.api.Create(apiserver.EndpointSlices, w.buildSlice(service, backends)))
}

func (w *testEnv) setEndpoints(service int, backends ...netip.Addr) error {
	return w.api.Replace(apiserver.EndpointSlices+"/"+getServiceName(service), w.buildSlice(service, backends))
}

func (w *testEnv) buildSlice(service int, backends []netip.Addr) *discoveryv1.EndpointSlice {
	port := int32(backendPort)
	if service == timed || service == timedRange {
		port = timedPort
	}
	slice := &discoveryv1.EndpointSlice{
		ObjectMeta:  metav1.ObjectMeta{Name: getServiceName(service), Labels: map[string]string{discoveryv1.LabelServiceName: getServiceName(service)}},
		AddressType: discoveryv1.AddressTypeIPv4,
		Ports:       []discoveryv1.EndpointPort{{Name: new("tcp"), Port: &port}, {Name: new("udp"), Port: &port, Protocol: new(corev1.ProtocolUDP)}},
	}
	for _, addr := range backends {
		slice.Endpoints = append(slice.Endpoints, discoveryv1.Endpoint{Addresses: []string{addr.String()}, NodeName: &w.backends.Name})
	}
	return slice
}
