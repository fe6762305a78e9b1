//go:build linux

package ebpf

import (
	"encoding/binary"
	"fmt"
	"net"
	"os"
	"slices"
	"strconv"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/asm"
	"github.com/cilium/ebpf/link"
	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"

	"sluice/internal/admin/api"
	"sluice/internal/dataplane"
	"sluice/internal/dataplane/ebpf/attach"
	"sluice/internal/linux/nfnetlink"
	"sluice/internal/linux/testbed"
	"sluice/test/framework/sandbox"
)

func (e *testEnv) waitForReason(interfaceName, reason string) {
	e.Helper()
	e.waitForStatus(func(s *api.Status) bool {
		return slices.ContainsFunc(s.FlowCache.UnacceleratedInterfaces, func(i dataplane.UnacceleratedInterface) bool {
			return i.Name == interfaceName && strings.Contains(i.Reason, reason)
		})
	})
}

// runCNIPlugin runs one of Debian's chained plugins for a pod, as a container runtime does.
func (e *testEnv) runCNIPlugin(plugin string, pod *testbed.Host, hostInterface, runtimeConfig string) {
	e.Helper()
	path := "/usr/lib/cni/" + plugin
	_, err := os.Stat(path)
	sandbox.Require(e, "cni-plugins", err)
	e.runShell(e.node.Host, `CNI_COMMAND=ADD CNI_CONTAINERID=%s CNI_NETNS=/run/netns/%[1]s CNI_IFNAME=eth0 CNI_PATH=/usr/lib/cni %s <<-END
		{"cniVersion": "1.0.0", "name": "test", "type": %q, "runtimeConfig": %s, "prevResult": {"cniVersion": "1.0.0",
		"interfaces": [{"name": %q}, {"name": "eth0", "sandbox": "/run/netns/%[1]s"}],
		"ips": [{"address": "%[6]s/24", "interface": 1}, {"address": "%s/64", "interface": 1}]}}
		END`, pod.Name, path, plugin, runtimeConfig, hostInterface, pod.IP[testbed.IPv4], pod.IP[testbed.IPv6])
}

func TestBandwidthPluginShapesEveryPacket(t *testing.T) {
	forEachPodNetwork(t, func(e *testEnv) {
		const limits = `{"bandwidth": {"ingressRate": 100000000, "ingressBurst": 1000000, "egressRate": 100000000, "egressBurst": 1000000}}`
		// Without tcx the plugin must come before the programs, as it does for a new pod.
		tcx := attach.HasTCX()
		if tcx {
			e.startSluice("--socket-lb=off")
		}
		if e.runCNIPlugin("bandwidth", e.pod, podInterface, limits); !tcx {
			e.startSluice("--socket-lb=off")
		}
		e.waitForReason(podInterface, "ingress")
		flows := e.openFlows(e.pod, slices.Concat(e.local.listTargets(), e.remote.listTargets())...)
		// Requests are redirected to an ifb interface. Replies are cached, and still pass the pod's qdisc.
		if tcx || !e.node.Bridged {
			e.expectPaths(false, tcx, flows...)
		}
		countShaped := func() (counts []int) {
			for line := range strings.Lines(e.runShell(e.node.Host, "tc -s qdisc | grep -A1 '^qdisc tbf' | awk '/Sent/ {print $4}'")) {
				counts = append(counts, sandbox.Must(strconv.Atoi(strings.TrimSpace(line))))
			}
			return counts
		}
		before := countShaped()
		e.sendBurst(flows...)
		if after, expected := countShaped(), burstSize*len(flows); len(after) != 2 || after[0]-before[0] < expected || after[1]-before[1] < expected {
			e.Errorf("the packet counts of the two tbf qdiscs went from %v to %v; expected %d more in each", before, after, expected)
		}
	})
}

func TestPortmapPluginWorksBesideTheCache(t *testing.T) {
	forEachPodNetwork(t, func(e *testEnv) {
		e.startSluice()
		e.runCNIPlugin("portmap", e.localBackend, localInterface, `{"portMappings": [
			{"hostPort": 9000, "containerPort": 8080, "protocol": "tcp"}, {"hostPort": 9000, "containerPort": 8080, "protocol": "udp"}]}`)
		for _, client := range []*testbed.Host{e.externalClient, e.pod} {
			flows := e.openFlows(client, listTargets(e.node.IP, 9000)...)
			if flows[0].expected.Server != e.localBackend.Name {
				e.Errorf("the host port led to %q", flows[0].expected)
			}
			e.expectCached(flows...)
		}
		e.expectCached(e.openFlows(e.externalClient, listTargets(e.node.IP, e.remote.getNodePort())...)...)
	})
}

// Each hook is added while the flows are cached.
func TestOtherHooksSeeEveryPacket(t *testing.T) {
	t.Parallel()
	const filter = "tc qdisc add dev %s clsact 2>/dev/null || true; tc filter add dev %[1]s %s prio %d bpf bytecode '1,6 0 0 0'"
	const chain = "nft 'add table netdev t; add chain netdev t c { type filter hook %s device %s priority 0; }'"
	for name, test := range map[string]struct {
		script, reason string
		isIngress      bool
	}{
		"ingress filter":              {fmt.Sprintf(filter, podInterface, "ingress", 5), "filter at ingress", true},
		"filter at the same priority": {fmt.Sprintf(filter, podInterface, "ingress", 1), "filter at ingress", true},
		"egress filter":               {fmt.Sprintf(filter, podInterface, "egress", 5), "filter at egress", false},
		"netdev ingress chain":        {fmt.Sprintf(chain, "ingress", podInterface), "flowtable at ingress", true},
		"netdev egress chain":         {fmt.Sprintf(chain, "egress", podInterface), "chain at egress", false},
	} {
		t.Run(name, func(t *testing.T) {
			e := newEnv(t, testbed.NodeOptions{})
			e.startSluice()
			flows := e.openFlows(e.pod, e.remote.listTargets()[:2]...)
			e.expectCached(flows...)
			e.runShell(e.node.Host, "%s", test.script)
			e.expectPaths(!test.isIngress, test.isIngress, flows...)
			e.waitForReason(podInterface, test.reason)
		})
	}
}

func TestTCXProgramOnBridgeSeesEveryPacket(t *testing.T) {
	if !attach.HasTCX() {
		t.Skip("needs tcx (Linux 6.6)")
	}
	sandbox.Require(t, "br_netfilter", testbed.CanBridge())
	e := newEnv(t, testbed.NodeOptions{Bridged: true})
	e.startSluice()
	flows := e.openFlows(e.pod, e.remote.listTargets()...)
	e.expectCached(flows...)
	program := sandbox.Must(ebpf.NewProgram(&ebpf.ProgramSpec{
		Type: ebpf.SchedCLS, Instructions: asm.Instructions{asm.Mov.Imm(asm.R0, -1), asm.Return()},
	}))
	defer program.Close()
	var attached link.Link
	sandbox.RequireNoError(t, e.node.Do(func() (err error) {
		index := sandbox.Must(net.InterfaceByName(testbed.PodBridge)).Index
		attached, err = link.AttachTCX(link.TCXOptions{Interface: index, Program: program, Attach: ebpf.AttachTCXIngress})
		return err
	}))
	e.expectPaths(false, true, flows...)
	e.waitForReason(testbed.PodBridge, "another tc program")
	sandbox.RequireNoError(t, attached.Close())
	e.expectCached(flows...)
}

func TestMarkDSCPAndTTLApplyToCachedPackets(t *testing.T) {
	e := newEnv(t, testbed.NodeOptions{})
	addInterfaces("type vxlan id 7 remote $peer dstport 4789")(e)
	e.configureTunnel()
	// The tunnel's outer packet inherits the mark.
	e.runShell(e.node.Host, `nft 'add rule inet slow-path forward meta mark set 0x10
		add rule inet slow-path forward ip dscp set cs3
		add rule inet slow-path forward ip6 dscp set cs3
		add table ip outer; add chain ip outer out { type filter hook output priority 0; }
		add rule ip outer out udp dport 4789 meta mark 0x10 counter'`)
	e.runShell(e.externalClient, `nft 'add table inet check; add chain inet check in { type filter hook input priority 0; }
		add rule inet check in ip dscp cs3 ip ttl 63 accept
		add rule inet check in ip6 dscp cs3 ip6 hoplimit 63 accept
		add rule inet check in iif extra meta l4proto { tcp, udp } drop'`)
	e.startSluice()
	flows := e.openFlows(e.externalClient, listTargets(tunnelSubnet.Numbered(1), e.local.getNodePort())...)
	e.expectCached(flows[:3]...) // the kernel clones IPv6 datagrams for a tunnel, which the cache follows only with their DSCP unchanged
	before := e.readCounters(e.node.Host, "nft list table ip outer")[0]
	e.sendBurst(flows...)
	if count := e.readCounters(e.node.Host, "nft list table ip outer")[0] - before; count < burstSize*len(flows) {
		t.Errorf("%d of %d replies had the mark", count, burstSize*len(flows))
	}
}

func TestConntrackHelperSeesEveryPacket(t *testing.T) {
	e := newEnv(t, testbed.NodeOptions{})
	e.runShell(e.node.Host, `nft 'add ct helper inet slow-path ftp { type "ftp" protocol tcp; }
		add chain inet slow-path helpers { type filter hook prerouting priority 0; }
		add rule inet slow-path helpers ip daddr %s tcp dport %d ct helper set "ftp"'`, e.remoteBackend.IP[testbed.IPv4], backendPort)
	e.startSluice()
	flows := e.openFlows(e.pod, e.remote.listTargets()...)
	e.expectCached(flows[1:]...)
	e.expectUncached(flows[0])
}

func TestIPsecFlowsStayEncrypted(t *testing.T) {
	e := newEnv(t, testbed.NodeOptions{})
	remoteNode := e.remoteBackend.Node
	for host, peer := range map[*testbed.Node]*testbed.Node{e.node: remoteNode, remoteNode: e.node} {
		_, err := host.Run("sh", "-ec", fmt.Sprintf(`own=%s peer=%s
			for ends in "src $own dst $peer" "src $peer dst $own"; do
				ip xfrm state add $ends proto esp spi 1 mode tunnel enc cipher_null "" auth digest_null ""
			done
			ip xfrm policy add src %s dst %s dir out tmpl src $own dst $peer proto esp mode tunnel
			ip xfrm policy add src %[4]s dst %[3]s dir fwd tmpl src $peer dst $own proto esp mode tunnel`,
			host.IP[testbed.IPv4], peer.IP[testbed.IPv4], host.PodCIDR[testbed.IPv4], peer.PodCIDR[testbed.IPv4]))
		sandbox.Require(t, "link-kinds", err)
	}
	e.startSluice()
	flows := e.openFlows(e.pod, e.remote.listTargets()...)
	e.expectCached(flows[2:]...) // IPv6 has no policy
	e.expectUncached(flows[:2]...)
}

// acceptQueuedPackets consumes NFQUEUE 0, and returns the number of packets that it has accepted.
func (e *testEnv) acceptQueuedPackets() *atomic.Int64 {
	const (
		messageVerdict, messageConfig            = unix.NFNL_SUBSYS_QUEUE<<8 | 1, unix.NFNL_SUBSYS_QUEUE<<8 | 2
		attrPacket, attrVerdict                  = 1, 2
		attrCommand, attrParameters, commandBind = 1, 2, 1
		copyMetadata, verdictAccept              = 1, 1
	)
	var conn *netlink.Conn
	sandbox.RequireNoError(e, e.node.Do(func() (err error) {
		conn, err = netlink.Dial(unix.NETLINK_NETFILTER, nil)
		return err
	}))
	e.Cleanup(func() { _ = conn.Close() })
	send := func(messageType netlink.HeaderType, attrs nfnetlink.Attrs) error {
		_, err := conn.Send(netlink.Message{Header: netlink.Header{Type: messageType, Flags: netlink.Request}, Data: append(make([]byte, 4), attrs...)})
		return err
	}
	sandbox.RequireNoError(e, send(messageConfig, nfnetlink.Attrs{}.Bytes(attrCommand, []byte{commandBind, 0, 0, 0}).Bytes(attrParameters, []byte{0, 0, 0, 0, copyMetadata})))
	var count atomic.Int64
	go func() {
		for messages, err := conn.Receive(); err == nil; messages, err = conn.Receive() {
			for _, message := range messages {
				count.Add(1)
				packetID := nfnetlink.Decode(message).Attrs.Get(attrPacket)[:4]
				// A lost verdict fails the request.
				_ = send(messageVerdict, nfnetlink.Attrs{}.Bytes(attrVerdict, append(binary.BigEndian.AppendUint32(nil, verdictAccept), packetID...)))
			}
		}
	}()
	return &count
}

func TestNFQUEUESeesEveryPacket(t *testing.T) {
	e := newEnv(t, testbed.NodeOptions{})
	e.startSluice()
	flows := e.openFlows(e.pod, e.local.listTargets()[:2]...)
	e.expectCached(flows...)
	count := e.acceptQueuedPackets()
	e.runShell(e.node.Host, "iptables-nft -t mangle -A PREROUTING -j NFQUEUE --queue-num 0")
	time.Sleep(maxCacheAge)
	e.sendBurst(slices.Repeat(flows, 3)...)
	if expected := int64(3 * 2 * burstSize * len(flows)); count.Load() < expected {
		t.Errorf("the queue got %d of %d packets", count.Load(), expected)
	}
}
