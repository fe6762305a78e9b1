//go:build linux

package ebpf

import (
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"sluice/internal/dataplane/ebpf/attach"
	"sluice/internal/linux/testbed"
	"sluice/test/framework/sandbox"
)

// connectPair returns both ends of a connection from the pod to listener, after enough traffic for the cache to take it.
func (e *testEnv) connectPair(listener net.Listener, addr netip.Addr) (client, server *net.TCPConn) {
	client = e.dial(e.pod, "tcp", addr).(*net.TCPConn)
	server = sandbox.Must(listener.Accept()).(*net.TCPConn)
	e.Cleanup(func() { _ = server.Close() })
	sandbox.RequireNoError(e, client.SetKeepAlive(false))
	e.waitUntil(func() error {
		const command = "nft list counter inet slow-path original"
		before := e.readCounters(e.node.Host, command)[0]
		e.exchangeBytes(client, server, burstSize)
		if count := e.readCounters(e.node.Host, command)[0] - before; count > burstSize/4 {
			return fmt.Errorf("netfilter saw %d of %d requests", count, burstSize)
		}
		return nil
	})
	return client, server
}

func (e *testEnv) exchangeBytes(client, server net.Conn, count int) {
	buffer := make([]byte, 1)
	for range count {
		for _, step := range []func([]byte) (int, error){client.Write, server.Read, server.Write, client.Read} {
			sandbox.Must(step(buffer))
		}
	}
}

// expectConntrackEntry waits until the entry of client has a TCP state, and more than the timeout of unacknowledged data.
func (e *testEnv) expectConntrackEntry(client net.Conn, state string) {
	e.Helper()
	const unacknowledgedTimeout = 300
	source := client.LocalAddr().(*net.TCPAddr).AddrPort()
	e.waitUntil(func() error {
		entry := e.runShell(e.node.Host, "conntrack -L -p tcp -s %s --sport %d 2>/dev/null", source.Addr().Unmap(), source.Port())
		if fields := strings.Fields(entry); len(fields) < 4 || fields[3] != state || sandbox.Must(strconv.Atoi(fields[2])) <= unacknowledgedTimeout {
			return fmt.Errorf("got the conntrack entry %q; expected %s for more than %d s", entry, state, unacknowledgedTimeout)
		}
		return nil
	})
}

func TestIdleConnectionKeepsItsConntrackTimeout(t *testing.T) {
	e := newEnv(t, testbed.NodeOptions{})
	listener := e.listenTCP(e.remoteBackend)
	e.startSluice("--socket-lb=off")
	e.runShell(e.node.Host, "echo 3600 >/proc/sys/net/netfilter/nf_conntrack_tcp_timeout_close_wait")
	for _, addr := range e.remote.getClusterIPs() {
		client, server := e.connectPair(listener, addr)
		e.expectConntrackEntry(client, "ESTABLISHED")
		sandbox.RequireNoError(t, client.CloseWrite())
		sandbox.Must(io.ReadAll(server))
		e.expectConntrackEntry(client, "CLOSE_WAIT")
	}

	client, server := e.connectPair(listener, e.remote.getClusterIPs()[testbed.IPv4])
	sandbox.RequireNoError(t, e.sluice.Stop())
	e.startSluice("--proxy-mode=nftables")
	e.waitForRemoval(attach.FlowCache)
	e.waitUntil(func() error { // the entries are repaired just after the programs are detached
		e.exchangeBytes(client, server, 2)
		entry := e.runShell(e.node.Host, "conntrack -L -f ipv4 -p tcp --state ESTABLISHED --dport 81 2>/dev/null")
		if sandbox.Must(strconv.Atoi(strings.Fields(entry)[2])) <= 300 {
			return fmt.Errorf("after the change of mode, the entry is %q", entry)
		}
		return nil
	})
	if value := e.runShell(e.node.Host, "cat /proc/sys/net/netfilter/nf_conntrack_tcp_be_liberal"); value != "0" {
		t.Errorf("nf_conntrack_tcp_be_liberal is %s for the whole node", value)
	}
}

func TestBusyUDPFlowKeepsItsConntrackEntry(t *testing.T) {
	e := newEnv(t, testbed.NodeOptions{})
	e.startSluice()
	flows := e.openFlows(e.pod, testbed.To(testbed.UDP, e.remote.getClusterIPs()[testbed.IPv4], 80))
	e.expectCached(flows...)
	// A flow whose entry expires becomes new, and is then dropped.
	e.runShell(e.node.Host, "cd /proc/sys/net/netfilter; echo 4 >nf_conntrack_udp_timeout; echo 4 >nf_conntrack_udp_timeout_stream; "+
		"nft add rule inet slow-path forward ct state new drop")
	for start := time.Now(); time.Since(start) < 7*time.Second; time.Sleep(100 * time.Millisecond) {
		e.sendBurst(flows...)
	}
}

// Conntrack rejects a reset whose sequence number seems older than the last acknowledgement that it saw.
func TestResetArrivesAfterSequenceNumbersWrap(t *testing.T) {
	const size = 5 << 29 // 2.5 GiB
	e := newEnv(t, testbed.NodeOptions{})
	listener := e.listenTCP(e.localBackend)
	e.startSluice("--socket-lb=off")
	client, server := e.connectPair(listener, e.local.getClusterIPs()[testbed.IPv4])
	go func() {
		buffer := make([]byte, 1<<20)
		for range size / len(buffer) {
			_, _ = server.Write(buffer) // the read shows a failure
		}
	}()
	sandbox.Must(io.CopyN(io.Discard, client, size))
	sandbox.RequireNoError(t, errors.Join(server.SetLinger(0), server.Close(), client.SetDeadline(time.Now().Add(timeout))))
	if _, err := client.Read(make([]byte, 1)); !errors.Is(err, syscall.ECONNRESET) {
		t.Errorf("got %v; expected a reset", err)
	}
}

func TestReusedTupleGetsItsNewBackend(t *testing.T) {
	e := newEnv(t, testbed.NodeOptions{})
	e.remote.backends = append(e.remote.backends, e.localBackend)
	e.writeServices(e.remote)
	e.startSluice("--socket-lb=off")
	target := testbed.To(testbed.TCP, e.remote.getClusterIPs()[testbed.IPv4], 80)
	target.From = 9000
	for range 8 {
		var conn *testbed.Conn
		e.waitUntil(func() (err error) { // until the previous socket has released the port
			conn, err = e.pod.Dial(target, timeout)
			return err
		})
		f := &flow{conn, "a reused tuple", target, sandbox.Must(conn.Request(timeout))}
		e.sendBurst(f, f)
		// No FIN or RST tells the node that the connection has ended.
		const killSockets = "nft 'add table ip mute; add chain ip mute out { type filter hook output priority 0; policy drop; }'; ss -K -t; nft delete table ip mute"
		for _, host := range []*testbed.Host{e.pod, e.localBackend, e.remoteBackend} {
			e.runShell(host, killSockets)
		}
		e.runShell(e.node.Host, "conntrack -F 2>&1")
		_ = conn.Close()
	}
}
