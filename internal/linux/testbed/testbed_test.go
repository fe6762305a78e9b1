//go:build linux

package testbed_test

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"strings"
	"testing"
	"time"

	"sluice/internal/linux/testbed"
	"sluice/test/framework/sandbox"
)

func TestMain(m *testing.M) { os.Exit(sandbox.Main(m)) }

func TestHostsReachEachOther(t *testing.T) {
	sandbox.Require(t, "br_netfilter", testbed.CanBridge())
	l := sandbox.New(t)
	routed := sandbox.Must(l.AddNode("routed", testbed.NodeOptions{Masquerade: true}))
	bridged := sandbox.Must(l.AddNode("bridged", testbed.NodeOptions{Bridged: true}))
	a1, a2 := sandbox.Must(routed.AddPod("a1")), sandbox.Must(routed.AddPod("a2"))
	b1, b2 := sandbox.Must(bridged.AddPod("b1")), sandbox.Must(bridged.AddPod("b2"))
	out := sandbox.Must(l.AddExternalHost("out", routed))
	for _, h := range []*testbed.Host{a2, b1, b2, out, routed.Host} {
		sandbox.Must(h.Serve(80))
	}
	for _, c := range []struct{ from, to, seenAs *testbed.Host }{
		{a1, a2, a1}, {a1, b1, a1}, {b1, b2, b1}, {b1, routed.Host, b1}, {out, a2, out},
		{routed.Host, b2, routed.Host}, {a1, out, routed.Host},
	} {
		for _, f := range testbed.Families {
			for _, protocol := range []testbed.Protocol{testbed.UDP, testbed.TCP} {
				got, err := c.from.Request(testbed.To(protocol, c.to.IP[f], 80), testbed.DefaultTimeout)
				if expected := (testbed.Reply{Server: c.to.Name, Client: c.seenAs.IP[f], Port: 80}); got != expected {
					t.Errorf("%s over %s: got %v, %v; expected %v", c.from.Name, protocol, got, err, expected)
				}
			}
		}
	}
}

func TestFailuresAreClassed(t *testing.T) {
	l := sandbox.New(t)
	node := sandbox.Must(l.AddNode("node", testbed.NodeOptions{}))
	unroutedIPs := testbed.MustPrefixes("203.0.113.0/24", "2001:db8:1b::/64").Numbered(1)
	for _, f := range testbed.Families {
		for _, protocol := range []testbed.Protocol{testbed.TCP, testbed.UDP} {
			if _, err := node.Request(testbed.To(protocol, l.Switch.IP[f], 80), testbed.DefaultTimeout); !errors.Is(err, testbed.ErrRefused) {
				t.Errorf("closed %s %s port: %v", f, protocol, err)
			}
			if _, err := node.Request(testbed.To(protocol, unroutedIPs[f], 80), 50*time.Millisecond); !errors.Is(err, testbed.ErrTimeout) {
				t.Errorf("absent %s host over %s: %v", f, protocol, err)
			}
		}
	}
}

func TestANodeHasItsOwnFileSystems(t *testing.T) {
	if !testbed.HasCgroups() {
		sandbox.Require(t, "cgroups", errors.New("not root, or no cgroup v2"))
	}
	l := sandbox.New(t)
	node, other := sandbox.Must(l.AddNode("node", testbed.NodeOptions{})), sandbox.Must(l.AddNode("other", testbed.NodeOptions{}))
	pod := sandbox.Must(node.AddPod("web"))

	const inspectScript = "stat -fc %T /sys/fs/cgroup /sys/fs/bpf; ls /run/netns; grep ^0:: /proc/self/cgroup"
	for h, expected := range map[*testbed.Host]string{
		node.Host: "cgroup2fs bpf_fs web 0::/", other.Host: "cgroup2fs bpf_fs 0::/", pod: "cgroup2fs bpf_fs web 0::/web-",
	} {
		if got := strings.Join(strings.Fields(sandbox.Must(h.Run("sh", "-c", inspectScript))), " "); !strings.HasPrefix(got, expected) {
			t.Errorf("%s sees %q, expected %q", h.Name, got, expected)
		}
	}

	sandbox.Must(pod.Serve(80, testbed.TCP))
	if sockets := sandbox.Must(pod.Run("ss", "-ltn", "--cgroup")); !strings.Contains(sockets, "cgroup:/web-") {
		t.Errorf("the pod's socket is not below its node's cgroup:\n%s", sockets)
	}

	process := sandbox.Must(node.Start(exec.Command("sh", "-c", "ls /sys/class/net")))
	sandbox.RequireNoError(t, process.Wait())
	if got := fmt.Sprint(strings.Fields(process.Log())); !strings.Contains(got, "eth0") || !strings.Contains(got, "veth1") {
		t.Errorf("the node's links are %s", got)
	}
	if used, err := process.CPU(); used <= 0 {
		t.Errorf("the process used %v of CPU: %v", used, err)
	}
}
