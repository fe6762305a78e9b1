//go:build linux

package main

import (
	"errors"
	"fmt"
	"net/netip"
	"os"
	"strings"
	"time"

	"github.com/vishvananda/netlink"

	"sluice/internal/linux/testbed"
	"sluice/test/framework/apiserver"
)

const (
	forwardingPort = 7100
	// The flow count figure uses flowPortCount Service ports from each of flowSocketCount sockets.
	flowSocketCount, flowPortCount = 2000, 50
	flowBurstSize                  = 20
)

// forwardingNode is a node that runs a proxy under test, with one Service each for a local and a remote backend.
type forwardingNode struct {
	*testbed.Node
	proxyName                     string
	client, local, externalClient *testbed.Host
	localService                  int
	remoteService                 int
}

// forwardingFigure is one figure of one proxy.
type forwardingFigure struct {
	name, proxyName string
	getSample       func() float64
	samples         []float64
}

// runForwarding measures established flows. One thread sends through veth interfaces, so a packet's whole path runs on its CPU.
func runForwarding(proxyNames []string) error {
	w, err := newTestEnv()
	if err != nil {
		return err
	}
	defer w.bed.Close()
	if err := errors.Join(addSink(w.baseline.node.Host, "eth0"), addSink(w.baseline.node.Host, testbed.PodLinkPrefix+"1")); err != nil {
		return err
	}
	var routedNodes []*forwardingNode
	var figures []*forwardingFigure
	sockets := &socketSet{}
	for _, proxyName := range proxyNames {
		for _, bridged := range []bool{false, true} {
			node, err := w.addForwardingNode(proxyName, bridged)
			if err != nil {
				return fmt.Errorf("%s: %w", proxyName, err)
			}
			if figures = append(figures, w.listFigures(sockets, node)...); !bridged {
				routedNodes = append(routedNodes, node)
			}
		}
	}
	sockets.runPinned(w.bed.Switch, func() {
		for round := 0; round < *forwardingRounds && sockets.err == nil; round++ {
			for _, figure := range figures {
				figure.samples = append(figure.samples, figure.getSample())
			}
		}
	})
	if sockets.err != nil {
		return sockets.err
	}
	results := newTable("Established flows, median", proxyNames)
	for _, figure := range figures {
		results.setNumber(figure.name, figure.proxyName, computeMedian(figure.samples))
	}
	for _, node := range routedNodes {
		const format = "%d flows, %s, pod to local pod, node CPU per packet, ns"
		single, burst := w.measureManyFlows(sockets, node)
		results.setNumber(fmt.Sprintf(format, flowSocketCount*flowPortCount, "1 packet each"), node.proxyName, single)
		results.setNumber(fmt.Sprintf(format, flowSocketCount*flowPortCount, fmt.Sprint("bursts of ", flowBurstSize)), node.proxyName, burst)
	}
	return errors.Join(sockets.err, results.write(os.Stdout))
}

// addSink drops the packets with sinkTOS as they enter an interface.
func addSink(host *testbed.Host, interfaceName string) error {
	_, err := host.Run("nft", fmt.Sprintf(`add table netdev sink
		add chain netdev sink from-%s { type filter hook ingress device %[1]s priority 0; }
		add rule netdev sink from-%[1]s ip dscp %d drop
		add rule netdev sink from-%[1]s ip6 dscp %[2]d drop`, interfaceName, sinkTOS>>2))
	return err
}

func (w *testEnv) addForwardingNode(proxyName string, bridged bool) (n *forwardingNode, err error) {
	number := len(w.bed.Nodes)
	name := fmt.Sprint("node", number)
	n = &forwardingNode{proxyName: proxyName, localService: 2 * number, remoteService: 2*number + 1}
	if n.Node, err = w.bed.AddNode(name, testbed.NodeOptions{Bridged: bridged}); err != nil {
		return nil, err
	}
	var clientErr, localErr, externalClientErr error
	n.client, clientErr = n.AddPod(name + "-client")
	n.local, localErr = n.AddPod(name + "-local")
	n.externalClient, externalClientErr = w.bed.AddExternalHost(name+"-out", n.Node)
	proxy, proxyErr := parseProxy(proxyName, w.api.Kubeconfig)
	if err := errors.Join(clientErr, localErr, externalClientErr, proxyErr); err != nil {
		return nil, err
	}
	err = errors.Join(addSink(n.local, "eth0"), w.addSwitchSink(n.Node),
		w.api.Create(apiserver.Nodes, fmt.Sprintf(`{metadata: {name: %s}, status: {addresses: [{type: InternalIP, address: "%s"}, {type: InternalIP, address: "%s"}]}}`,
			name, n.IP[testbed.IPv4], n.IP[testbed.IPv6])),
		w.addForwardingService(n.localService, n.local), w.addForwardingService(n.remoteService, w.blue))
	if err == nil {
		_, err = n.StartProxy(proxy)
	}
	if err != nil {
		return nil, err
	}
	return n, waitUntilServed(n)
}

// addSwitchSink adds a sink to the switch port of node.
func (w *testEnv) addSwitchSink(node *testbed.Node) error {
	var uplink, port netlink.Link
	if err := node.Do(func() (err error) { uplink, err = netlink.LinkByName("eth0"); return err }); err != nil {
		return err
	}
	if err := w.bed.Switch.Do(func() (err error) { port, err = netlink.LinkByIndex(uplink.Attrs().ParentIndex); return err }); err != nil {
		return err
	}
	return addSink(w.bed.Switch, port.Attrs().Name)
}

func getForwardingIPs(service int) testbed.Addrs {
	return testbed.MustPrefixes("10.97.0.0/24", "fd00:96::/112").Numbered(service)
}

// addForwardingService adds a dual-stack Service whose ports equal its backend's. The first has a NodePort too.
func (w *testEnv) addForwardingService(service int, backend *testbed.Host) error {
	ports := []string{fmt.Sprintf("name: ready, port: %d", backendPort), fmt.Sprintf("name: tcp, port: %d", forwardingPort)}
	for i := range flowPortCount + 1 {
		ports = append(ports, fmt.Sprintf("name: udp%d, protocol: UDP, port: %d", i, forwardingPort+i))
	}
	formatPorts := func() string { return "[{" + strings.Join(ports, "}, {") + "}]" }
	var err error
	for _, family := range testbed.Families {
		err = errors.Join(err, w.api.Create(apiserver.EndpointSlices, fmt.Sprintf(
			`{metadata: {name: f%d-%d, labels: {kubernetes.io/service-name: f%[1]d}}, addressType: %[3]s, ports: %s, endpoints: [{addresses: ["%s"]}]}`,
			service, int(family), family, formatPorts(), backend.IP[family])))
	}
	for _, i := range []int{1, 2} {
		ports[i] += fmt.Sprint(", nodePort: ", timedNodePort+service)
	}
	addrs := getForwardingIPs(service)
	return errors.Join(err, w.api.Create(apiserver.Services, fmt.Sprintf(
		`{metadata: {name: f%d}, spec: {type: NodePort, ipFamilyPolicy: RequireDualStack, clusterIP: "%s", clusterIPs: ["%[2]s", "%s"], ports: %s}}`,
		service, addrs[testbed.IPv4], addrs[testbed.IPv6], formatPorts())))
}

func waitUntilServed(n *forwardingNode) error {
	return testbed.WaitUntil(func() (err error) {
		for _, addr := range getForwardingIPs(n.remoteService) {
			_, requestErr := n.client.Request(testbed.To(testbed.TCP, addr, backendPort), time.Second)
			err = errors.Join(err, requestErr)
		}
		return err
	})
}

func (w *testEnv) listFigures(sockets *socketSet, n *forwardingNode) (figures []*forwardingFigure) {
	families, variants := testbed.Families, []string{"", "IPv6, "}
	if n.Bridged {
		families, variants = families[:1], []string{"bridged, "}
	}
	for _, family := range families {
		for _, path := range []struct {
			name                            string
			client, backend, baselineClient *testbed.Host
			frontend                        netip.AddrPort
		}{
			{"pod to local pod", n.client, n.local, w.baseline.pod, netip.AddrPortFrom(getForwardingIPs(n.localService)[family], forwardingPort)},
			{"pod to remote pod", n.client, w.blue, w.baseline.pod, netip.AddrPortFrom(getForwardingIPs(n.remoteService)[family], forwardingPort)},
			{"NodePort to remote pod", n.externalClient, w.blue, w.baseline.externalClient, netip.AddrPortFrom(n.IP[family], uint16(timedNodePort+n.remoteService))},
		} {
			add := func(name string, getSample func() float64) {
				figures = append(figures, &forwardingFigure{name: variants[family] + path.name + ", " + name, proxyName: n.proxyName, getSample: getSample})
			}
			backend := netip.AddrPortFrom(path.backend.IP[family], forwardingPort)
			udp, tcp := sockets.openUDP(path.client, path.backend, path.frontend, backend), sockets.openTCP(path.client, path.backend, path.frontend, backend)
			// The baseline's packets are dropped as they enter a node without a proxy.
			baseline := sockets.connectUDP(path.baselineClient, netip.AddrPortFrom(w.blue.IP[family], forwardingPort))
			add("node CPU per packet, ns", func() float64 {
				udp.measureRoundTrip(2) // proves that the flow still works
				return sockets.measureSend(udp.client) - sockets.measureSend(baseline)
			})
			add("TCP round trip, µs", func() float64 { return tcp.measureRoundTrip(30) / 1000 })
			if family == testbed.IPv4 && !n.Bridged {
				bulk := sockets.openTCP(path.client, path.backend, path.frontend, backend)
				add("bulk TCP, µs per MiB", func() float64 { return bulk.measureBulk() / 1000 })
			}
		}
	}
	return figures
}

// measureManyFlows returns the nanoseconds per packet when each flow in turn gets one packet, and when it gets a burst.
// A pass of bursts outlasts a cache entry, so that time includes learning one for each burst.
func (w *testEnv) measureManyFlows(sockets *socketSet, n *forwardingNode) (single, burst float64) {
	sockets.recordError(n.Do(func() error {
		return testbed.Sysctl(map[string]string{"net/netfilter/nf_conntrack_udp_timeout": "600"})
	}))
	frontend := netip.AddrPortFrom(getForwardingIPs(n.localService)[testbed.IPv4], forwardingPort+1)
	flows := sockets.openFlowMatrix(n.client, frontend)
	baseline := sockets.openFlowMatrix(w.baseline.pod, frontend)
	defer flows.close()
	defer baseline.close()
	flows.establish(n.local, netip.AddrPortFrom(n.local.IP[testbed.IPv4], frontend.Port()))
	sockets.runPinned(n.client, func() {
		single = flows.measureSend(15, 1) - baseline.measureSend(15, 1)
		burst = flows.measureSend(2, flowBurstSize) - baseline.measureSend(2, flowBurstSize)
	})
	_, err := n.Run("conntrack", "--flush") // all namespaces share one hash table
	sockets.recordError(err)
	return single, burst
}
