//go:build linux

package ebpf

import (
	"fmt"
	"net/netip"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"sluice/internal/linux/testbed"
	"sluice/test/framework/sandbox"
)

// socket is a connection to the Service.
type socket struct {
	*testEnv
	from *testbed.Host
	to   netip.Addr
	fd   int
}

// connect uses an IPv6 socket for a mapped address.
func (e *testEnv) connect(from *testbed.Host, to netip.Addr) socket {
	e.Helper()
	s := socket{testEnv: e, from: from, to: to}
	domain, address := unix.AF_INET6, unix.Sockaddr(&unix.SockaddrInet6{Addr: to.As16(), Port: 80})
	if to.Is4() {
		domain, address = unix.AF_INET, &unix.SockaddrInet4{Addr: to.As4(), Port: 80}
	}
	sandbox.RequireNoError(e, from.Do(func() (err error) {
		if s.fd, err = unix.Socket(domain, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0); err != nil {
			return err
		}
		return unix.Connect(s.fd, address)
	}))
	e.Cleanup(func() { _ = unix.Close(s.fd) })
	s.expectPeer()
	return s
}

func toAddrPort(address unix.Sockaddr) netip.AddrPort {
	if v4, ok := address.(*unix.SockaddrInet4); ok {
		return netip.AddrPortFrom(netip.AddrFrom4(v4.Addr), uint16(v4.Port))
	}
	v6 := address.(*unix.SockaddrInet6)
	return netip.AddrPortFrom(netip.AddrFrom16(v6.Addr), uint16(v6.Port))
}

func (s socket) expectPeer() {
	s.Helper()
	if actual := toAddrPort(sandbox.Must(unix.Getpeername(s.fd))); actual != netip.AddrPortFrom(s.to, 80) {
		s.Errorf("%s connected to %s, and getpeername gives %s", s.from.Name, s.to, actual)
	}
}

// isDirect asks the kernel where the socket really leads. It goes by the inode, since sockets may share a port.
func (s socket) isDirect() bool {
	var stat unix.Stat_t
	sandbox.RequireNoError(s, unix.Fstat(s.fd, &stat))
	return strings.Contains(s.runShell(s.from, "ss -Htne dport = :%d", backendPort), fmt.Sprintf(" ino:%d ", stat.Ino))
}

func (e *testEnv) expectDirect(from *testbed.Host, expected bool, addrs ...netip.Addr) {
	e.Helper()
	for _, addr := range addrs {
		e.connect(from, addr) // a pod's first connection shows that it is one
		if actual := e.connect(from, addr).isDirect(); actual != expected {
			e.Errorf("%s to %s is translated at the socket: %t", from.Name, addr, actual)
		}
	}
}

// listClusterIPForms returns a ClusterIP as IPv4, IPv6 and IPv4-mapped address.
func (e *testEnv) listClusterIPForms() []netip.Addr {
	addrs := e.remote.getClusterIPs()
	return append(addrs[:], netip.AddrFrom16(addrs[testbed.IPv4].As16()))
}

func TestSocketLayerSettings(t *testing.T) {
	forEachPodNetwork(t, func(e *testEnv) {
		for _, setting := range []string{"auto", "host", "all", "off"} {
			e.startSluice("--socket-lb=" + setting)
			e.expectDirect(e.node.Host, setting == "host" || setting == "all", e.listClusterIPForms()...)
			e.expectDirect(e.pod, setting == "auto" || setting == "all", e.listClusterIPForms()...)
			e.sluice.Kill()
		}
	})
}

func TestSocketLayerSkipsUnsafeNamespaces(t *testing.T) {
	e := newEnv(t, testbed.NodeOptions{})
	e.startSluice()
	e.expectDirect(e.pod, true, e.listClusterIPForms()...)
	e.runShell(e.pod, "nft 'add table inet mesh; add chain inet mesh capture { type nat hook output priority -100; }'")
	e.expectDirect(e.pod, false, e.listClusterIPForms()...)
	e.runShell(e.pod, "nft delete table inet mesh")
	e.expectDirect(e.pod, true, e.listClusterIPForms()...)

	// A namespace behind a pod has no hook, and is in the node's cgroup. It may have its own meaning for the address.
	nested := sandbox.Must(e.node.AddPod("nested"))
	v4 := nested.IP[testbed.IPv4]
	e.runShell(e.node.Host, "ip link set %s3 netns pod; ip route add %s via %s", testbed.PodLinkPrefix, v4, e.pod.IP[testbed.IPv4])
	e.runShell(e.pod, "echo 1 >/proc/sys/net/ipv4/ip_forward; ip link set %s3 up; ip route add %s dev %[1]s3", testbed.PodLinkPrefix, v4)
	e.runShell(nested, "ip route replace default via %s dev eth0 onlink", e.pod.IP[testbed.IPv4])
	e.expectDirect(nested, false, e.remote.getClusterIPs()[testbed.IPv4])
}

func TestOpenSocketsOutliveTheProcess(t *testing.T) {
	e := newEnv(t, testbed.NodeOptions{})
	e.startSluice("--socket-lb=host")
	open := e.connect(e.node.Host, e.remote.getClusterIPs()[testbed.IPv4])
	if !open.isDirect() {
		t.Fatal("the socket was not translated")
	}
	e.sluice.Kill()
	open.expectPeer()
	e.expectDirect(e.node.Host, false, e.remote.getClusterIPs()[testbed.IPv4])
	e.startSluice("--socket-lb=host")
	open.expectPeer()
}

func TestContainerCgroupLeavesTheSocketLayerOff(t *testing.T) {
	e := newEnv(t, testbed.NodeOptions{})
	e.runShell(e.node.Host, "mkdir /sys/fs/cgroup/container; mount --bind /sys/fs/cgroup/container /sys/fs/cgroup")
	e.startSluice()
	if !strings.Contains(e.sluice.Log(), "not the node's") {
		t.Error("the log does not say why the socket layer is off")
	}
	e.expectDirect(e.pod, false, e.listClusterIPForms()...)
	e.expectCached(e.openFlows(e.pod, e.remote.listTargets()...)...)
}
