package l4proxy

import (
	"net"
	"net/netip"
	"testing"
	"time"

	"sluice/internal/netutil"
)

func (fx *fixture) dialFromSecondClient(protocol netutil.Protocol, addr netip.AddrPort) net.Conn {
	ip := net.IPv4(127, 0, 0, 2)
	dialer := net.Dialer{LocalAddr: &net.TCPAddr{IP: ip}}
	if protocol == netutil.UDP {
		dialer.LocalAddr = &net.UDPAddr{IP: ip}
	}
	conn := must(dialer.Dial(protocol.String(), addr.String()))
	fx.t.Cleanup(func() { conn.Close() })
	fx.expectEqual(conn.SetDeadline(time.Now().Add(time.Minute)), nil)
	return conn
}

func TestOneClientGetsHalfOfTheDescriptors(t *testing.T) {
	forEachEngine(t, Options{MaxSockets: 41}, func(fx *fixture) {
		addr := fx.serve(newFrontend(netutil.TCP, fx.startTCPBackend("a")))
		fx.requestMany(netutil.TCP, addr, 10)
		fx.expectReset(net.Dial("tcp", addr.String()))
		fx.expectEqual(fx.request(fx.dialFromSecondClient(netutil.TCP, addr)), "a")
		usage := fx.TableUsage()[0]
		fx.expectEqual([3]int{usage.Used, usage.Limit, int(usage.Overflows)}, [3]int{23, 41, 1})
	})
}

func TestOneClientEvictsOnlyItsOwnSessions(t *testing.T) {
	forEachEngine(t, Options{MaxSessions: 8}, func(fx *fixture) {
		addr := fx.serve(newFrontend(netutil.UDP, fx.startUDPBackend("a")))
		idle := fx.dialFromSecondClient(netutil.UDP, addr)
		fx.request(idle)
		fx.requestMany(netutil.UDP, addr, 50)
		fx.request(idle)
		fx.expectEqual(fx.Stats().Sessions, int64(51)) // the idle client needed no second one
	})
}
