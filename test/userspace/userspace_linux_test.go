package userspace

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"os/exec"
	"strings"
	"syscall"
	"testing"
	"time"

	"sluice/internal/linux/testbed"
	"sluice/test/framework/sandbox"
	"sluice/test/framework/sluicebin"
)

func TestMain(m *testing.M) { os.Exit(sandbox.MainWithSluice(m)) }

const replyTimeout, dropWait = 10 * time.Second, 300 * time.Millisecond

var (
	web, other = at("10.96.0.1:80"), at("10.96.0.2:80")
	protocols  = []testbed.Protocol{testbed.TCP, testbed.UDP}
)

// testEnv is a node with the backends a and b.
type testEnv struct {
	*testing.T
	bed          *testbed.Testbed
	node         *testbed.Node
	pod, outside *testbed.Host
	a, b         netip.AddrPort
}

func newTestEnv(t *testing.T) *testEnv {
	t.Parallel()
	w := &testEnv{T: t, bed: sandbox.New(t)}
	w.node = sandbox.Must(w.bed.AddNode("node", testbed.NodeOptions{}))
	backend := func(name string) netip.AddrPort {
		pod := sandbox.Must(w.node.AddPod(name))
		sandbox.Must(pod.Serve(8080, protocols...))
		return netip.AddrPortFrom(pod.IP[testbed.IPv4], 8080)
	}
	w.a, w.b = backend("a"), backend("b")
	w.pod, w.outside = sandbox.Must(w.node.AddPod("pod")), sandbox.Must(w.bed.AddExternalHost("outside", w.node))
	return w
}

func (w *testEnv) writeManifests(manifests ...string) {
	sandbox.RequireNoError(w, w.bed.WriteFile("web.yaml", []byte(strings.Join(manifests, ""))))
}

func (w *testEnv) startProxy(flags ...string) *testbed.Process {
	flags = append(flags, "--manifests="+w.bed.Path("web.yaml"), "--cluster-cidr="+testbed.ClusterCIDR.String())
	proxy := sandbox.StartProxy(w, w.node, testbed.Proxy{Path: sluicebin.Path(), Mode: "userspace"}, flags...)
	w.waitForLog(proxy, "Full sync complete")
	return proxy
}

func (w *testEnv) waitUntil(check func() error) {
	w.Helper()
	sandbox.RequireNoError(w, testbed.WaitUntil(check))
}

func contains(text, expected string) error {
	if !strings.Contains(text, expected) {
		return fmt.Errorf("no %q in:\n%s", expected, text)
	}
	return nil
}

func (w *testEnv) waitForLog(proxy *testbed.Process, text string) {
	w.Helper()
	w.waitUntil(func() error { return contains(proxy.Log(), text) })
}

func (w *testEnv) waitForMetric(line string) {
	w.Helper()
	w.waitUntil(func() error {
		_, body, err := w.node.Get("http://127.0.0.1:10249/metrics")
		return errors.Join(err, contains(body, line+"\n"))
	})
}

func (w *testEnv) runShell(script string) { sandbox.Must(w.node.Run("sh", "-ec", script)) }

func (w *testEnv) onNode(port uint16) netip.AddrPort {
	return netip.AddrPortFrom(w.node.IP[testbed.IPv4], port)
}

// waitForBackend waits until both protocols are answered by a backend, or by none if that is empty.
func (w *testEnv) waitForBackend(from *testbed.Host, to netip.AddrPort, backend string) {
	w.Helper()
	for _, protocol := range protocols {
		w.waitUntil(func() error {
			if reply, err := from.Request(testbed.Target{Protocol: protocol, Addr: to}, dropWait); reply.Server != backend {
				return errors.Join(fmt.Errorf("%s to %s/%s: got %q, expected %q", from.Name, to, protocol, reply.Server, backend), err)
			}
			return nil
		})
	}
}

func TestTheRelaysOwnPortsLeadNowhere(t *testing.T) {
	w := newTestEnv(t)
	w.writeManifests(service("web", "", web, 0, w.a))
	w.startProxy("--proxy-port-range=40000-40001")
	w.waitForBackend(w.outside, web, "a")
	for _, client := range []*testbed.Host{w.outside, w.pod, w.node.Host} {
		for _, protocol := range protocols {
			for _, port := range []uint16{40000, 40001} {
				if reply, err := client.Request(testbed.Target{Protocol: protocol, Addr: w.onNode(port)}, dropWait); err == nil {
					t.Errorf("%s reached %s through %s port %d", client.Name, reply.Server, protocol, port)
				}
			}
		}
	}
	w.waitForMetric(`sluice_relay_refusals_total{dataplane="userspace"} 12`)
}

func TestANarrowPortRangeIsRefused(t *testing.T) {
	w := newTestEnv(t)
	w.writeManifests(service("web", "", web, 0, w.a))
	proxy := sandbox.StartProxy(t, w.node, testbed.Proxy{Path: sluicebin.Path(), Mode: "userspace"},
		"--manifests="+w.bed.Path("web.yaml"), "--proxy-port-range=40000-40000")
	if proxy.Wait() == nil {
		t.Error("it ran")
	}
	w.waitForLog(proxy, "two ports")
}

func TestADeadBackendFailsNoConnection(t *testing.T) {
	w := newTestEnv(t)
	w.writeManifests(service("web", "", web, 0, w.a, netip.AddrPortFrom(w.b.Addr(), 81)))
	w.startProxy()
	for range 10 {
		sandbox.Must(w.pod.Request(testbed.Target{Protocol: testbed.TCP, Addr: web}, replyTimeout))
	}
	w.waitForMetric(`sluice_relay_connections_total{dataplane="userspace"} 10`)
}

func TestClosedConnectionsGiveTheirPortsBack(t *testing.T) {
	w := newTestEnv(t)
	w.runShell("echo 50000 50039 >/proc/sys/net/ipv4/ip_local_port_range")
	w.writeManifests(service("web", "", web, 0, w.a))
	w.startProxy()
	for range 2 {
		for range 30 {
			sandbox.Must(w.pod.Request(testbed.Target{Protocol: testbed.TCP, Addr: web}, replyTimeout))
		}
		w.waitForMetric(`sluice_relay_open_connections{dataplane="userspace"} 0`)
		time.Sleep(2 * time.Second) // the kernel waits for its clock's next whole second
	}
}

func TestEndpointsThatAreFrontendsDoNotLoop(t *testing.T) {
	w := newTestEnv(t)
	w.writeManifests(service("web", "", web, 0, other), service("other", "", other, 0, web))
	w.startProxy()
	if _, err := w.pod.Request(testbed.Target{Protocol: testbed.TCP, Addr: web}, replyTimeout); !errors.Is(err, testbed.ErrRefused) {
		t.Errorf("got %v", err)
	}
	w.waitForMetric(`sluice_relay_connections_total{dataplane="userspace"} 1`)
}

// At the relay, one socket's datagrams to two Services may have the same addresses.
func TestOneUDPSocketAndTwoServices(t *testing.T) {
	w := newTestEnv(t)
	w.writeManifests(service("web", "", web, 0, w.a), service("other", "", other, 0, w.b))
	w.startProxy()
	var socket *net.UDPConn
	sandbox.RequireNoError(t, w.pod.Do(func() (err error) {
		socket, err = net.ListenUDP("udp4", nil)
		return err
	}))
	defer socket.Close()
	ask := func(to netip.AddrPort, expected string) {
		t.Helper()
		reply := make([]byte, 100)
		sandbox.Must(socket.WriteToUDPAddrPort([]byte("?"), to))
		sandbox.RequireNoError(t, socket.SetDeadline(time.Now().Add(replyTimeout)))
		if n, from, err := socket.ReadFromUDPAddrPort(reply); err != nil || from != to || !strings.HasPrefix(string(reply), expected+" ") {
			t.Fatalf("asked %s, and got %q from %s: %v", to, reply[:n], from, err)
		}
	}
	for range 2 {
		ask(web, "a")
		ask(other, "b")
	}
	w.runShell("conntrack --flush") // as if the flows had expired
	time.Sleep(time.Second)
	ask(other, "b")
	ask(web, "a")
}

func TestConnectionsDrainBesideASuccessor(t *testing.T) {
	w := newTestEnv(t)
	const ports = "--proxy-port-range=40000-40001"
	w.writeManifests(service("web", "type: NodePort,", web, 30000, w.a))
	first := w.startProxy(ports)
	held := sandbox.Must(w.pod.Dial(testbed.Target{Protocol: testbed.TCP, Addr: web}, replyTimeout))
	sandbox.Must(held.Request(replyTimeout))

	sandbox.RequireNoError(t, first.Signal(syscall.SIGTERM))
	w.waitForLog(first, "Waiting for relayed connections")
	w.writeManifests(service("web", "type: NodePort,", web, 30000, w.b))
	w.startProxy(ports)
	w.waitForBackend(w.pod, web, "b")
	w.waitForBackend(w.node.Host, at("127.0.0.1:30000"), "b")
	if reply, err := held.Request(replyTimeout); reply.Server != "a" {
		t.Errorf("the held connection: got %v, %v", reply, err)
	}

	sandbox.RequireNoError(t, first.Wait())
	if _, err := held.Request(replyTimeout); !errors.Is(err, testbed.ErrRefused) {
		t.Errorf("past the limit: got %v, expected a reset", err)
	}
	w.waitForBackend(w.pod, web, "b")
}

func TestTheNodeIsRenumbered(t *testing.T) {
	w := newTestEnv(t)
	w.writeManifests(service("web", "", web, 0, w.a))
	w.startProxy()
	w.waitForBackend(w.pod, web, "a")
	w.runShell(`ip address del $(nft list table ip sluice | sed -n 's/.*10.96.0.1 . tcp . 80 . 0 : \([0-9.]*\) .*/\1/p' | head -1)/24 dev eth0`)
	w.waitForBackend(w.pod, web, "a")
}

func TestAFirewallThatDropsInput(t *testing.T) {
	w := newTestEnv(t)
	w.runShell("iptables -P INPUT DROP; iptables -A INPUT -i lo -j ACCEPT; iptables -A INPUT -m conntrack --ctstate ESTABLISHED -j ACCEPT")
	w.writeManifests(service("web", "type: NodePort,", web, 30000, w.a))
	w.startProxy()
	w.waitForBackend(w.pod, web, "a")
	w.waitForBackend(w.outside, w.onNode(30000), "a")
}

func TestAnOrdinaryUser(t *testing.T) {
	w := newTestEnv(t)
	w.runShell("nft add table ip kube-proxy")
	w.writeManifests(service("web", "type: NodePort,", at("127.0.0.2:8000"), 30000, w.a), service("far", "", other, 0, w.b))
	proxy := sandbox.Must(w.node.Start(exec.Command("setpriv", "--bounding-set=-all", "--inh-caps=-all",
		sluicebin.Path(), "--proxy-mode=userspace", "--manifests="+w.bed.Path("web.yaml"))))
	w.waitForBackend(w.node.Host, at("127.0.0.2:8000"), "a")
	w.waitForBackend(w.node.Host, at("127.0.0.1:30000"), "a")
	w.waitForBackend(w.outside, w.onNode(30000), "a")

	w.runShell("ip address add 172.20.0.1/32 dev eth0")
	w.waitForBackend(w.outside, at("172.20.0.1:30000"), "a")
	sandbox.RequireNoError(t, proxy.Stop())
	var warningLog []string
	for line := range strings.Lines(proxy.Log()) {
		if line[0] != 'I' || strings.Contains(line, "err=") {
			warningLog = append(warningLog, line)
		}
	}
	if len(warningLog) != len(protocols) || strings.Count(strings.Join(warningLog, ""), "default/far") != len(protocols) {
		t.Errorf("expected one complaint for each port of the Service far, got:\n%s", proxy.Log())
	}
}
