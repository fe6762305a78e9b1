package l4proxy

import (
	"context"
	"errors"
	"io"
	"net"
	"net/netip"
	"os"
	"runtime"
	"slices"
	"testing"
	"time"

	"sluice/internal/model"
	"sluice/internal/netutil"
)

const testTimeout = 30 * time.Second

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

// fixture is a relay with backends and clients on loopback.
type fixture struct {
	*Relay
	t  *testing.T
	ip string
}

func newFixture(t *testing.T, options Options) *fixture {
	fx := &fixture{must(New(options)), t, "127.0.0.1"}
	t.Cleanup(func() {
		fx.Shutdown(t.Context())
		fx.expectEqual(fx.sockets.Load(), int64(0))
	})
	return fx
}

func forEachEngine(t *testing.T, options Options, test func(*fixture)) {
	if runtime.GOOS == "linux" {
		t.Run("epoll", func(t *testing.T) { test(newFixture(t, options)) })
	}
	options.engine = newPortable()
	t.Run("portable", func(t *testing.T) { test(newFixture(t, options)) })
}

func (fx *fixture) expectEqual(got, expected any) {
	fx.t.Helper()
	if got != expected {
		fx.t.Fatalf("got %v, expected %v", got, expected)
	}
}

func (fx *fixture) waitUntil(condition func(Stats) bool) {
	fx.t.Helper()
	ctx, cancel := context.WithTimeout(context.Background(), testTimeout)
	defer cancel()
	for !condition(fx.Stats()) {
		time.Sleep(time.Millisecond)
		if ctx.Err() != nil {
			fx.t.Fatalf("still %+v", fx.Stats())
		}
	}
}

func addrOf(addr net.Addr) netip.AddrPort { return netip.MustParseAddrPort(addr.String()) }

func findFreeAddr(protocol netutil.Protocol, ip string) netip.AddrPort {
	if protocol == netutil.UDP {
		conn := must(net.ListenPacket("udp", net.JoinHostPort(ip, "0")))
		defer conn.Close()
		return addrOf(conn.LocalAddr())
	}
	listener := must(net.Listen("tcp", net.JoinHostPort(ip, "0")))
	defer listener.Close()
	return addrOf(listener.Addr())
}

func newFrontend(protocol netutil.Protocol, backends ...netip.AddrPort) *model.Frontend {
	f := &model.Frontend{Key: netutil.Key{Addr: netip.MustParseAddr("10.96.0.1"), Port: 80, Protocol: protocol}, ForwardingRule: &model.ForwardingRule{}}
	f.Actions[model.FromNode] = model.ForwardingAction{Verdict: model.Forward, Backends: model.NewBackendSet(backends...)}
	f.Serving = slices.SortedFunc(slices.Values(backends), netip.AddrPort.Compare)
	return f
}

func (fx *fixture) serve(f *model.Frontend) netip.AddrPort {
	fx.Set(f)
	addr := findFreeAddr(f.Protocol, fx.ip)
	must(fx.Listen(f.Protocol, addr, To(f.Key, model.FromNode)))
	return addr
}

func (fx *fixture) startTCPServer(handle func(*net.TCPConn)) netip.AddrPort {
	listener := must(net.Listen("tcp", net.JoinHostPort(fx.ip, "0")))
	fx.t.Cleanup(func() { listener.Close() })
	go func() {
		for conn, err := listener.Accept(); !errors.Is(err, net.ErrClosed); conn, err = listener.Accept() {
			if err != nil { // a test has taken the descriptors away
				time.Sleep(time.Millisecond)
				continue
			}
			go func() {
				defer conn.Close()
				handle(conn.(*net.TCPConn))
			}()
		}
	}()
	return addrOf(listener.Addr())
}

// startTCPBackend answers each byte with its one-letter name.
func (fx *fixture) startTCPBackend(name string) netip.AddrPort {
	return fx.startTCPServer(func(conn *net.TCPConn) {
		for _, err := conn.Read([]byte{0}); err == nil; _, err = conn.Read([]byte{0}) {
			_, _ = io.WriteString(conn, name)
		}
	})
}

// startUDPBackend answers "?" with its name, and echoes the rest.
func (fx *fixture) startUDPBackend(name string) netip.AddrPort {
	conn := must(net.ListenPacket("udp", net.JoinHostPort(fx.ip, "0")))
	fx.t.Cleanup(func() { conn.Close() })
	_ = conn.(*net.UDPConn).SetWriteBuffer(4 * maxDatagram)
	go func() {
		data := make([]byte, maxDatagram)
		for n, from, err := conn.ReadFrom(data); err == nil; n, from, err = conn.ReadFrom(data) {
			if string(data[:n]) == "?" {
				n = copy(data, name)
			}
			_, _ = conn.WriteTo(data[:n], from)
		}
	}()
	return addrOf(conn.LocalAddr())
}

func (fx *fixture) dial(protocol netutil.Protocol, addr netip.AddrPort) net.Conn {
	conn := must(net.Dial(protocol.String(), addr.String()))
	fx.t.Cleanup(func() { conn.Close() })
	fx.expectEqual(conn.SetDeadline(time.Now().Add(testTimeout)), nil)
	return conn
}

func (fx *fixture) request(conn net.Conn) string {
	fx.t.Helper()
	answer := make([]byte, 1)
	must(conn.Write([]byte("?")))
	_, err := conn.Read(answer)
	fx.expectEqual(err, nil)
	return string(answer)
}

// requestMany sends each request on a new connection.
func (fx *fixture) requestMany(protocol netutil.Protocol, addr netip.AddrPort, times int) (answers string) {
	fx.t.Helper()
	for range times {
		answers += fx.request(fx.dial(protocol, addr))
	}
	return answers
}

func (fx *fixture) expectReset(conn net.Conn, err error) {
	fx.t.Helper()
	if err == nil {
		defer conn.Close()
		fx.expectEqual(conn.SetDeadline(time.Now().Add(testTimeout)), nil)
		_, err = io.ReadAll(conn)
	}
	// Wine gives a reset that came before the read as an orderly end.
	if err == nil && !underWine || os.IsTimeout(err) {
		fx.t.Fatalf("got %v, expected a reset", err)
	}
}
