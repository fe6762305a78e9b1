package l4proxy

import (
	"bytes"
	"net"
	"testing"
	"time"

	"sluice/internal/netutil"
)

func TestDatagramsOfEverySize(t *testing.T) {
	forEachEngine(t, Options{}, func(fx *fixture) {
		conn, got := fx.dial(netutil.UDP, fx.serve(newFrontend(netutil.UDP, fx.startUDPBackend("a")))), make([]byte, maxDatagram)
		fx.expectEqual(conn.(*net.UDPConn).SetWriteBuffer(4*maxDatagram), nil)
		for _, size := range []int{1, 0, 4097, 65507} {
			data := bytes.Repeat([]byte{byte(size)}, size)
			must(conn.Write(data))
			fx.expectEqual(bytes.Equal(got[:must(conn.Read(got))], data), true)
		}
	})
}

func TestSessionsFollowEndpoints(t *testing.T) {
	forEachEngine(t, Options{}, func(fx *fixture) {
		one, two := fx.startUDPBackend("a"), fx.startUDPBackend("b")
		both := newFrontend(netutil.UDP, one, two)
		conn := fx.dial(netutil.UDP, fx.serve(both))
		fx.expectEqual(fx.request(conn)+fx.request(conn), "aa")
		draining := newFrontend(netutil.UDP, two)
		draining.Serving = both.Serving
		fx.Set(draining)
		fx.expectEqual(fx.request(conn), "a")
		fx.Set(newFrontend(netutil.UDP, two))
		fx.expectEqual(fx.request(conn), "b")
		fx.Delete(both.Key)
		fx.expectEqual(fx.Stats().OpenSessions, int64(0))
	})
}

func TestARefusedSessionMoves(t *testing.T) {
	if underWine {
		t.Skip("Wine does not tell a UDP socket of refusals")
	}
	forEachEngine(t, Options{}, func(fx *fixture) {
		live := fx.startUDPBackend("a")
		conn := fx.dial(netutil.UDP, fx.serve(newFrontend(netutil.UDP, live)))
		fx.Set(newFrontend(netutil.UDP, findFreeAddr(netutil.UDP, fx.ip), live))
		must(conn.Write([]byte("?")))
		fx.waitUntil(func(s Stats) bool { return s.DialFailures == 1 })
		fx.expectEqual(fx.request(conn), "a")
	})
}

func TestIdleSessionsExpire(t *testing.T) {
	forEachEngine(t, Options{SessionIdleTimeout: 100 * time.Millisecond}, func(fx *fixture) {
		addr := fx.serve(newFrontend(netutil.UDP, fx.startUDPBackend("a")))
		once, twice := fx.dial(netutil.UDP, addr), fx.dial(netutil.UDP, addr)
		for _, conn := range []net.Conn{once, twice, twice} {
			must(conn.Write([]byte("?")))
		}
		fx.waitUntil(func(s Stats) bool { return s.Sessions >= 2 && s.OpenSessions == 0 })
	})
}

func TestSourceFloodKeepsEstablishedSession(t *testing.T) {
	forEachEngine(t, Options{MaxSessions: 8}, func(fx *fixture) {
		addr := fx.serve(newFrontend(netutil.UDP, fx.startUDPBackend("a")))
		steady := fx.dial(netutil.UDP, addr)
		fx.expectEqual(fx.request(steady)+fx.request(steady), "aa")
		fx.requestMany(netutil.UDP, addr, 50)
		fx.expectEqual(fx.request(steady), "a")
		stats := fx.Stats()
		fx.expectEqual([3]int64{stats.Sessions, stats.OpenSessions, stats.EvictedSessions}, [3]int64{51, 4, 47})
	})
}
