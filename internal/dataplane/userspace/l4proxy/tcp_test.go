package l4proxy

import (
	"bytes"
	"context"
	"errors"
	"io"
	"math/rand/v2"
	"net"
	"net/netip"
	"os"
	"sync"
	"testing"
	"time"

	"sluice/internal/model"
	"sluice/internal/netutil"
)

func TestRoundRobinInBothFamilies(t *testing.T) {
	for _, ip := range []string{"127.0.0.1", "::1"} {
		forEachEngine(t, Options{}, func(fx *fixture) {
			probe, err := net.Listen("tcp", net.JoinHostPort(ip, "0"))
			if err != nil {
				fx.t.Skipf("no loopback address %s: %v", ip, err)
			}
			probe.Close()
			fx.ip = ip
			fx.expectEqual(fx.requestMany(netutil.TCP, fx.serve(newFrontend(netutil.TCP, fx.startTCPBackend("a"), fx.startTCPBackend("b"))), 4), "abab")
			fx.expectEqual(fx.requestMany(netutil.UDP, fx.serve(newFrontend(netutil.UDP, fx.startUDPBackend("a"), fx.startUDPBackend("b"))), 4), "abab")
			fx.waitUntil(func(s Stats) bool {
				return s == Stats{OpenConnections: 4, OpenSessions: 4, Connections: 4, Sessions: 4, BytesToBackends: 8, BytesToClients: 8}
			})
		})
	}
}

func TestFailedDialTriesNextBackend(t *testing.T) {
	dials := make(chan Dial, 100)
	self := netip.MustParseAddrPort("127.0.0.1:1")
	isLoop := func(_ netutil.Protocol, backend netip.AddrPort) bool { return backend == self }
	forEachEngine(t, Options{OnDial: func(d Dial) { dials <- d }, IsLoop: isLoop}, func(fx *fixture) {
		one, two := fx.startTCPBackend("a"), fx.startTCPBackend("b")
		addr, dead := fx.serve(newFrontend(netutil.TCP, one)), findFreeAddr(netutil.TCP, fx.ip)
		fx.Set(newFrontend(netutil.TCP, dead, one, two))
		fx.expectEqual(fx.requestMany(netutil.TCP, addr, 4), "abab")
		first, second := <-dials, <-dials
		fx.expectEqual(first.Backend == dead && first.Err != nil && second.Backend == one && second.Err == nil, true)
		fx.Set(newFrontend(netutil.TCP, dead, self))
		fx.expectReset(net.Dial("tcp", addr.String()))
		fx.expectEqual(fx.Stats().DialFailures, int64(3))
		for len(dials) > 0 {
			<-dials
		}
	})
}

func TestAffinity(t *testing.T) {
	forEachEngine(t, Options{}, func(fx *fixture) {
		one, two := fx.startTCPBackend("a"), fx.startTCPBackend("b")
		sticky := func(port uint16, timeout time.Duration, backends ...netip.AddrPort) *model.Frontend {
			f := newFrontend(netutil.TCP, backends...)
			f.Port, f.AffinityTimeout = port, timeout
			return f
		}
		first, second := fx.serve(sticky(1, time.Hour, one, two)), fx.serve(sticky(2, time.Hour, two, one))
		fx.expectEqual(fx.requestMany(netutil.TCP, first, 2)+fx.requestMany(netutil.TCP, second, 2), "aaaa")
		fx.Set(sticky(1, time.Hour, findFreeAddr(netutil.TCP, fx.ip), two))
		fx.expectEqual(fx.requestMany(netutil.TCP, first, 2), "bb")
		fx.Set(sticky(1, time.Nanosecond, one, two))
		fx.expectEqual(fx.requestMany(netutil.TCP, first, 1), "b")
		requestLater := func() string {
			time.Sleep(20 * time.Millisecond)
			return fx.requestMany(netutil.TCP, first, 1)
		}
		once, again := requestLater(), requestLater()
		fx.expectEqual(once != again, true)
	})
}

func TestRefusedConnections(t *testing.T) {
	forEachEngine(t, Options{}, func(fx *fixture) {
		f := newFrontend(netutil.TCP, fx.startTCPBackend("a"))
		addr := fx.serve(f)
		open := fx.dial(netutil.TCP, addr)
		fx.expectEqual(fx.request(open), "a")

		flows, other := make(chan Flow, 1), findFreeAddr(netutil.TCP, fx.ip)
		must(fx.Listen(netutil.TCP, other, func(flow Flow) (Route, bool) {
			flows <- flow
			return Route{Key: f.Key, Source: model.FromOutside}, true
		}))
		fx.expectReset(net.Dial("tcp", other.String()))
		flow := <-flows
		fx.expectEqual(flow.Local == other && flow.Client.Addr().IsLoopback() && flow.Socket != 0, true)

		restricted := *f.Clone()
		restricted.HasSourceRanges, restricted.SourceRanges = true, []netip.Prefix{netip.MustParsePrefix("192.0.2.0/24")}
		fx.Set(&restricted)
		fx.expectReset(net.Dial("tcp", addr.String()))
		fx.Delete(f.Key)
		fx.expectReset(net.Dial("tcp", addr.String()))
		fx.expectEqual(fx.Stats().Refused, int64(3))
		fx.expectEqual(fx.request(open), "a")

		_, err := fx.Listen(netutil.SCTP, addr, nil)
		fx.expectEqual(errors.Is(err, errors.ErrUnsupported), true)
	})
}

func TestStreamsArriveWholeAcrossAHalfClose(t *testing.T) {
	forEachEngine(t, Options{}, func(fx *fixture) {
		addr := fx.serve(newFrontend(netutil.TCP, fx.startTCPServer(func(conn *net.TCPConn) {
			_, _ = io.Copy(conn, conn)
			_, _ = io.WriteString(conn, "end")
		})))
		var clients sync.WaitGroup
		for i, size := range []int{0, 1, 32 << 10, 32<<10 + 1, 1 << 20, 8 << 20, 16 << 20} {
			conn, data := fx.dial(netutil.TCP, addr).(*net.TCPConn), make([]byte, size)
			source := rand.NewChaCha8([32]byte{byte(i)})
			must(source.Read(data))
			clients.Go(func() {
				for rest := data; len(rest) > 0; {
					rest = rest[must(conn.Write(rest[:min(len(rest), 1<<rand.New(source).IntN(21))])):]
				}
				_ = conn.CloseWrite()
			})
			clients.Go(func() {
				if got, err := io.ReadAll(conn); err != nil || !bytes.Equal(got, append(data[:size:size], "end"...)) {
					fx.t.Errorf("sent %d bytes, got %d and %v", size, len(got), err)
				}
			})
		}
		clients.Wait()
		fx.waitUntil(func(s Stats) bool { return s.OpenConnections == 0 })
	})
}

func TestResetsPassThrough(t *testing.T) {
	forEachEngine(t, Options{}, func(fx *fixture) {
		servers := make(chan *net.TCPConn)
		addr := fx.serve(newFrontend(netutil.TCP, fx.startTCPServer(func(conn *net.TCPConn) {
			_, _ = conn.Read([]byte{0})
			servers <- conn
			<-fx.t.Context().Done()
		})))
		for _, clientResets := range []bool{true, false} {
			one := fx.dial(netutil.TCP, addr).(*net.TCPConn)
			must(one.Write([]byte{0}))
			other := <-servers
			if !clientResets {
				one, other = other, one
			}
			reset(one)
			fx.expectReset(other, nil)
		}
	})
}

func TestSlowPeerBlocksOnlyItsSender(t *testing.T) {
	forEachEngine(t, Options{SingleEventLoop: true}, func(fx *fixture) {
		resume, received := make(chan struct{}), make(chan int64, 1)
		addr := fx.serve(newFrontend(netutil.TCP, fx.startTCPServer(func(conn *net.TCPConn) {
			<-resume
			n, _ := io.Copy(io.Discard, conn)
			received <- n
		}), fx.startTCPBackend("b")))
		conn, data, sent := fx.dial(netutil.TCP, addr), make([]byte, 1<<20), int64(0)
		fx.waitUntil(func(s Stats) bool { return s.Connections == 1 })
		for err := error(nil); !os.IsTimeout(err); {
			fx.expectEqual(err == nil && sent < 256<<20, true)
			fx.expectEqual(conn.SetWriteDeadline(time.Now().Add(200*time.Millisecond)), nil)
			var n int
			n, err = conn.Write(data)
			sent += int64(n)
		}
		fx.expectEqual(fx.requestMany(netutil.TCP, addr, 1), "b")
		close(resume)
		conn.Close()
		fx.expectEqual(<-received >= sent, true)
	})
}

func TestTheSocketLimit(t *testing.T) {
	forEachEngine(t, Options{MaxSockets: 3}, func(fx *fixture) {
		addr := fx.serve(newFrontend(netutil.TCP, fx.startTCPBackend("a")))
		conn := fx.dial(netutil.TCP, addr)
		fx.expectEqual(fx.request(conn), "a")
		fx.expectReset(net.Dial("tcp", addr.String()))
		conn.Close()
		fx.waitUntil(func(s Stats) bool { return s.OpenConnections == 0 && s.Overloads == 1 })
		fx.expectEqual(fx.requestMany(netutil.TCP, addr, 1), "a")
	})
}

func TestShutdownDrains(t *testing.T) {
	forEachEngine(t, Options{}, func(fx *fixture) {
		addr := fx.serve(newFrontend(netutil.TCP, fx.startTCPBackend("a")))
		conn := fx.dial(netutil.TCP, addr)
		fx.expectEqual(fx.request(conn), "a")
		ctx, cancel := context.WithCancel(fx.t.Context())
		var done sync.WaitGroup
		done.Go(func() { fx.Shutdown(ctx) })
		fx.waitUntil(func(Stats) bool { return fx.sockets.Load() == 2 })
		fx.expectReset(net.Dial("tcp", addr.String()))
		fx.expectEqual(fx.request(conn), "a")
		cancel()
		done.Wait()
		fx.expectReset(conn, nil)
	})
}

// On Linux these make a loop busy, and last long enough to be rebalanced.
func TestManyLongLivedConnections(t *testing.T) {
	forEachEngine(t, Options{}, func(fx *fixture) {
		addr := fx.serve(newFrontend(netutil.TCP, fx.startTCPServer(func(conn *net.TCPConn) { _, _ = io.Copy(conn, conn) })))
		var clients sync.WaitGroup
		for client := range 64 {
			conn := fx.dial(netutil.TCP, addr)
			clients.Go(func() {
				for round := range 40 {
					sent, got := []byte{byte(client), byte(round)}, make([]byte, 2)
					must(conn.Write(sent))
					if _, err := io.ReadFull(conn, got); !bytes.Equal(got, sent) {
						fx.t.Errorf("got %v, expected %v: %v", got, sent, err)
						return
					}
				}
			})
		}
		clients.Wait()
	})
}
