//go:build linux

package probe

import (
	"net"
	"testing"
	"time"

	"sluice/internal/admin/api"
	"sluice/internal/netutil"
	"sluice/test/framework/sandbox"
)

func TestEachOutcomeOnLoopback(t *testing.T) {
	listenTCP := func() (*net.TCPListener, Target) {
		listener := sandbox.Must(net.ListenTCP("tcp4", &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1)}))
		t.Cleanup(func() { listener.Close() })
		return listener, Target{listener.Addr().(*net.TCPAddr).AddrPort(), netutil.TCP}
	}
	listenUDP := func() (*net.UDPConn, Target) {
		socket := sandbox.Must(net.ListenUDP("udp4", &net.UDPAddr{IP: net.IPv4(127, 0, 0, 1)}))
		t.Cleanup(func() { socket.Close() })
		return socket, Target{socket.LocalAddr().(*net.UDPAddr).AddrPort(), netutil.UDP}
	}
	_, open := listenTCP()
	listener, closed := listenTCP()
	_, silentUDP := listenUDP()
	socket, closedUDP := listenUDP()
	listener.Close()
	socket.Close()
	sctp := Target{open.Address, netutil.SCTP}

	results := ConnectAll(t.Context(), []Target{open, closed, silentUDP, closedUDP, sctp}, 2*time.Second)
	for target, expected := range map[Target]api.ProbeResult{open: api.ProbeAnswered, closed: api.ProbeRefused, silentUDP: api.ProbeNoReply, closedUDP: api.ProbeRefused, sctp: ""} {
		if actual := results[target]; actual.Outcome != expected || actual.Source.IsValid() != (target.Protocol == netutil.UDP) {
			t.Errorf("%v: %+v, expected %q", target, actual, expected)
		}
	}
}
