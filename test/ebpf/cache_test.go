//go:build linux

package ebpf

import (
	"errors"
	"fmt"
	"net/http"
	"os"
	"regexp"
	"slices"
	"testing"
	"time"

	"github.com/vishvananda/netlink"

	"sluice/internal/admin/api"
	"sluice/internal/linux/testbed"
	"sluice/test/framework/sandbox"
	"sluice/test/framework/sluicebin"
)

func TestEstablishedFlowsHitTheCache(t *testing.T) {
	forEachPodNetwork(t, func(e *testEnv) {
		e.startSluice()
		for _, s := range []*service{e.local, e.remote} {
			// The socket layer translates a pod's connections from the second one on.
			e.expectCached(e.openFlows(e.pod, s.listTargets()...)...)
			e.expectCached(e.openFlows(e.externalClient, listTargets(e.node.IP, s.getNodePort())...)...)
		}
		e.expectCached(e.openFlows(e.localBackend, e.local.listTargets()...)...) // hairpin
		e.waitForStatus(func(s *api.Status) bool {
			return s.FlowCache.Hits > 10*burstSize && s.FlowCache.Misses > 0 && s.FlowCache.UnacceleratedInterfaces == nil
		})
		e.waitForOutput(sluicebin.Path()+" status", "hit rate")
		e.expectUncached(e.openFlows(e.pod, listTargets(e.remoteBackend.IP, backendPort)...)...) // not Service flows
	})
}

func TestChangesReachCachedFlows(t *testing.T) {
	t.Parallel()
	for name, script := range map[string]string{
		"deny rule": "nft add rule inet slow-path forward drop",
		"route":     "ip route add blackhole 10.244.2.2; ip route add blackhole fd00:244:2::2",
		"neighbour": "for addr in 192.0.2.12 2001:db8::12; do ip neighbour replace $addr dev eth0 lladdr 02:00:00:00:99:99; done",
		// The rule lets established flows pass, so it acts only through the deletion.
		"deleted conntrack entry": "nft add rule inet slow-path forward ct state new drop; conntrack -F 2>&1",
	} {
		t.Run(name, func(t *testing.T) {
			e := newEnv(t, testbed.NodeOptions{})
			e.startSluice("--socket-lb=off")
			flows := e.openFlows(e.pod, e.remote.listTargets()...)
			e.expectCached(flows...)
			e.sendBurst(flows...)
			e.runShell(e.node.Host, "%s", script)
			deadline, results := time.Now().Add(maxCacheAge), make(chan error)
			for _, f := range flows {
				go func() { results <- sendUntilFailure(f, deadline) }()
			}
			for range flows {
				if err := <-results; err != nil {
					t.Error(err)
				}
			}
		})
	}
}

// sendUntilFailure keeps a flow busy, and returns an error if a request that starts after deadline is answered.
func sendUntilFailure(f *flow, deadline time.Time) error {
	for ; ; time.Sleep(10 * time.Millisecond) {
		isLate := time.Now().After(deadline)
		if _, err := f.Request(time.Second); err != nil {
			return nil //nolint:nilerr // the failure is the expected result
		} else if isLate {
			return fmt.Errorf("%s is still answered %s after the change", f.name, maxCacheAge)
		}
	}
}

func TestCachedUDPFlowFollowsEndpointChangeImmediately(t *testing.T) {
	e := newEnv(t, testbed.NodeOptions{})
	e.startSluice()
	f := e.openFlows(e.pod, testbed.To(testbed.UDP, e.remote.getClusterIPs()[testbed.IPv4], 80))[0]
	e.expectCached(f)
	e.remote.backends = []*testbed.Host{e.localBackend}
	e.writeServices(e.remote)
	deleted := regexp.MustCompile(`conntrack_reconciler_deleted_entries_total\S* [1-9]`)
	e.waitUntil(func() error {
		_, _ = f.Request(time.Second) // keeps the cache entry valid
		if status, metrics, err := e.node.Get("http://127.0.0.1:10249/metrics"); status != http.StatusOK || !deleted.MatchString(metrics) {
			return errors.Join(errors.New("no conntrack entry has been deleted"), err)
		}
		return nil
	})
	if reply, err := f.Request(timeout); reply.Server != e.localBackend.Name {
		t.Errorf("the first request after the conntrack cleanup got %q, %v", reply, err)
	}
}

// Each direction has a hop with a smaller MTU, so both ends need ICMP errors although the flow is cached.
func TestLargePacketsOverSmallerMTU(t *testing.T) {
	forEachPodNetwork(t, func(e *testEnv) {
		e.serveEcho(e.remoteBackend)
		e.startSluice("--socket-lb=off")
		for _, family := range testbed.Families {
			e.runShell(e.node.Host, "ip route add %s via %s mtu lock 1400; ip route add %s dev eth0 mtu lock 1300",
				e.remoteBackend.IP[family], e.remoteBackend.Node.IP[family], e.externalClient.IP[family])
		}
		for _, client := range []*testbed.Host{e.pod, e.externalClient} {
			for _, addr := range e.remote.getClusterIPs() {
				tcp, udp := e.dial(client, "tcp", addr), e.dial(client, "udp", addr)
				for range 2 * burstSize {
					sandbox.RequireNoError(e, errors.Join(checkEcho(tcp, 10, timeout), checkEcho(udp, 10, timeout)))
				}
				sandbox.RequireNoError(e, checkEcho(tcp, 1e6, testbed.DefaultTimeout))
				e.waitUntil(func() error { return checkEcho(udp, 20000, time.Second) })
			}
		}
	})
}

func TestBulkTransferHitsTheCache(t *testing.T) {
	forEachPodNetwork(t, func(e *testEnv) {
		e.startSluice("--socket-lb=off")
		for _, s := range []*service{e.local, e.remote} {
			e.serveEcho(s.backends[0])
			for _, addr := range s.getClusterIPs() {
				conn := e.dial(e.pod, "tcp", addr)
				e.waitUntil(func() error {
					const size, maxGSOSize, command = 1e7, 1 << 16, "nft list counter inet slow-path original"
					before := e.readCounters(e.node.Host, command)[0]
					sandbox.RequireNoError(e, checkEcho(conn, size, testbed.DefaultTimeout))
					if count := e.readCounters(e.node.Host, command)[0] - before; count*maxGSOSize > size/2 {
						return fmt.Errorf("netfilter saw %d packets to %s", count, addr)
					}
					return nil
				})
			}
		}
	})
}

var tunnelSubnet = testbed.MustPrefixes("172.20.0.0/24", "fd00:20::/64")

// The interfaces appear while Sluice runs.
func TestInterfaceTypes(t *testing.T) {
	t.Parallel()
	for name, add := range map[string]func(*testEnv){
		"vxlan":   addInterfaces("type vxlan id 7 remote $peer dstport 4789"),
		"macvlan": addInterfaces("link eth0 type macvlan"),
		"vlan":    addInterfaces("link eth0 type vlan id 7"),
		"ipip":    addInterfaces("type sit mode any remote $peer"),
		"tun":     (*testEnv).addTun, // without checksum offload, so the receivers verify every checksum
	} {
		t.Run(name, func(t *testing.T) {
			e := newEnv(t, testbed.NodeOptions{})
			e.startSluice()
			add(e)
			e.configureTunnel()
			for _, addr := range tunnelSubnet.Numbered(1) {
				e.waitUntil(func() error { // until NodePorts answer on the new address
					_, err := e.externalClient.Request(testbed.To(testbed.TCP, addr, e.local.getNodePort()), time.Second)
					return err
				})
			}
			for _, s := range []*service{e.local, e.remote} {
				e.expectCached(e.openFlows(e.externalClient, listTargets(tunnelSubnet.Numbered(1), s.getNodePort())...)...)
			}
		})
	}
}

// addInterfaces returns a function that adds the interface "extra" to the node and the external client. $peer is the other's address.
func addInterfaces(arguments string) func(*testEnv) {
	return func(e *testEnv) {
		for host, peer := range map[*testbed.Host]*testbed.Host{e.node.Host: e.externalClient, e.externalClient: e.node.Host} {
			_, err := host.Run("sh", "-ec", fmt.Sprintf("peer=%s; ip link add extra %s", peer.IP[testbed.IPv4], arguments))
			sandbox.Require(e, "link-kinds", err)
		}
	}
}

func (e *testEnv) configureTunnel() {
	for index, host := range []*testbed.Host{e.node.Host, e.externalClient} {
		addrs := tunnelSubnet.Numbered(1 + index)
		// Without arp_ignore, eth0 would also answer for the address of a macvlan interface.
		e.runShell(host, "echo 1 >/proc/sys/net/ipv4/conf/all/arp_ignore; "+
			"ip address add %s/24 dev extra; ip address add %s/64 dev extra nodad; ip link set extra up", addrs[testbed.IPv4], addrs[testbed.IPv6])
	}
}

// addTun connects the node and the external client by interfaces that have no Ethernet header.
func (e *testEnv) addTun() {
	var ends [2]*os.File
	for i, host := range []*testbed.Host{e.node.Host, e.externalClient} {
		tun := &netlink.Tuntap{
			LinkAttrs: netlink.LinkAttrs{Name: "extra"}, Mode: netlink.TUNTAP_MODE_TUN, Flags: netlink.TUNTAP_NO_PI, Queues: 1, NonPersist: true,
		}
		sandbox.Require(e, "link-kinds", host.Do(func() error { return netlink.LinkAdd(tun) }))
		ends[i] = tun.Fds[0]
		e.Cleanup(func() { _ = ends[i].Close() })
	}
	for i, end := range ends {
		go func() {
			packet := make([]byte, 1<<16)
			for size, err := end.Read(packet); err == nil; size, err = end.Read(packet) {
				_, _ = ends[1-i].Write(packet[:size]) // it fails while that interface is down
			}
		}()
	}
}

// Calico's tunl0 is such a tunnel: each route names the remote endpoint as its gateway.
func TestMultipointTunnelKeepsItsRoutes(t *testing.T) {
	e := newEnv(t, testbed.NodeOptions{})
	for host, peer := range map[*testbed.Node]*testbed.Node{e.node: e.remoteBackend.Node, e.remoteBackend.Node: e.node} {
		_, err := host.Run("sh", "-ec", fmt.Sprintf("ip link add extra up type ipip local %s; ip route replace %s via %s dev extra onlink",
			host.IP[testbed.IPv4], peer.PodCIDR[testbed.IPv4], peer.IP[testbed.IPv4]))
		sandbox.Require(t, "link-kinds", err)
	}
	e.startSluice()
	e.expectPaths(false, true, e.openFlows(e.pod, e.remote.listTargets()[:2]...)...)
	e.waitForReason("extra", "tunnel without a remote address")
}

func TestPodThatComesLater(t *testing.T) {
	forEachPodNetwork(t, func(e *testEnv) {
		e.startSluice()
		var interfaceCount int
		e.waitForStatus(func(s *api.Status) bool {
			interfaceCount = s.FlowCache.AcceleratedInterfaces
			return true
		})
		flows := e.openFlows(sandbox.Must(e.node.AddPod("late")), slices.Concat(e.local.listTargets(), e.remote.listTargets())...)
		e.expectCached(flows...)
		e.runShell(e.node.Host, "ip link delete %s3", testbed.PodLinkPrefix)
		e.waitForStatus(func(s *api.Status) bool {
			return s.FlowCache.AcceleratedInterfaces == interfaceCount && s.FlowCache.UnacceleratedInterfaces == nil
		})
	})
}
