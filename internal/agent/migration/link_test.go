//go:build linux

package migration

import (
	"net"
	"net/netip"
	"testing"

	"sluice/internal/linux/xtables"
	"sluice/internal/linux/xtables/xtablestest"
	"sluice/test/framework/sandbox"
)

func TestClosedSocketWithUnansweredFINReleasesItsAddress(t *testing.T) {
	xtablestest.Isolate(t)
	tool, source := xtables.Tool{Backend: xtables.NFT}, netip.MustParseAddr("127.0.0.2")
	xtablestest.Shell(t, tool, "ip link set lo up")
	listener := sandbox.Must(net.ListenTCP("tcp4", &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1)}))
	defer listener.Close()
	conn := sandbox.Must(net.DialTCP("tcp4", &net.TCPAddr{IP: source.AsSlice()}, listener.Addr().(*net.TCPAddr)))
	if !sandbox.Must(listConnectedSources())[source] {
		t.Errorf("%s is not listed while its socket is open", source)
	}
	xtablestest.Shell(t, tool, "ipt -A INPUT -j DROP")
	sandbox.RequireNoError(t, conn.Close())
	if sandbox.Must(listConnectedSources())[source] {
		t.Errorf("%s is listed after its socket was closed", source)
	}
}
