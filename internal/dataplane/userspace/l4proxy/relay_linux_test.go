package l4proxy

import (
	"errors"
	"net"
	"net/netip"
	"os"
	"runtime"
	"testing"

	"golang.org/x/sys/unix"

	"sluice/internal/model"
	"sluice/internal/netutil"
)

func TestRepliesComeFromTheRequestedAddress(t *testing.T) {
	fx := newFixture(t, Options{})
	f := newFrontend(netutil.UDP, fx.startUDPBackend("a"))
	fx.Set(f)
	port := findFreeAddr(netutil.UDP, "127.0.0.1").Port()
	must(fx.Listen(netutil.UDP, netip.AddrPortFrom(netip.IPv4Unspecified(), port), To(f.Key, model.FromNode)))
	for _, ip := range []string{"127.0.0.2", "127.0.0.3"} {
		fx.expectEqual(fx.request(fx.dial(netutil.UDP, netip.AddrPortFrom(netip.MustParseAddr(ip), port))), "a")
	}
}

func TestIdleSocketsHoldNoGoroutineOrBuffer(t *testing.T) {
	const count = 300
	fx := newFixture(t, Options{})
	backend := must(net.Listen("tcp", "127.0.0.1:0"))
	defer backend.Close()
	addr := fx.serve(newFrontend(netutil.TCP, addrOf(backend.Addr())))
	heap := func() int64 {
		var stats runtime.MemStats
		runtime.GC()
		runtime.ReadMemStats(&stats)
		return int64(stats.HeapAlloc)
	}
	goroutines, before, data := runtime.NumGoroutine(), heap(), make([]byte, 1)
	for range count {
		must(fx.dial(netutil.TCP, addr).Write(data))
		server := must(backend.Accept())
		t.Cleanup(func() { server.Close() })
		must(server.Read(data))
	}
	if each, more := (heap()-before)/count, runtime.NumGoroutine()-goroutines; each > 4096 || more > 5 {
		t.Errorf("%d bytes for each connection, the test's ends included, and %d goroutines in all", each, more)
	}
}

func TestItRecoversFromRunningOutOfDescriptors(t *testing.T) {
	forEachEngine(t, Options{}, func(fx *fixture) {
		addr := fx.serve(newFrontend(netutil.TCP, fx.startTCPBackend("a")))
		var limit unix.Rlimit
		fx.expectEqual(unix.Getrlimit(unix.RLIMIT_NOFILE, &limit), nil)
		client := must(unix.Socket(unix.AF_INET, unix.SOCK_STREAM, 0))
		defer unix.Close(client)
		fx.expectEqual(unix.Setrlimit(unix.RLIMIT_NOFILE, &unix.Rlimit{Max: limit.Max}), nil)
		restore := func() { fx.expectEqual(unix.Setrlimit(unix.RLIMIT_NOFILE, &limit), nil) }
		defer restore()
		_, err := os.Open(os.DevNull)
		fx.expectEqual(errors.Is(err, unix.EMFILE), true)
		fx.expectEqual(unix.Connect(client, toSockaddr(addr)), nil)
		fx.waitUntil(func(s Stats) bool { return s.Overloads > 0 })
		restore()
		fx.waitUntil(func(s Stats) bool { return s.Connections == 1 })
		fx.expectEqual(fx.request(fx.dial(netutil.TCP, addr)), "a")
	})
}
