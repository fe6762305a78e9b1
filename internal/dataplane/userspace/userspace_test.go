package userspace

import (
	"bytes"
	"context"
	"errors"
	"io"
	"log/slog"
	"maps"
	"net"
	"net/netip"
	"slices"
	"strings"
	"testing"

	"sluice/internal/model"
	"sluice/internal/netutil"
)

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func addrOf(listener net.Listener) netip.AddrPort {
	return netip.MustParseAddrPort(listener.Addr().String())
}

func findFreeAddr() netip.AddrPort {
	listener := must(net.Listen("tcp", "127.0.0.1:0"))
	defer listener.Close()
	return addrOf(listener)
}

func startBackend(t *testing.T, name string) netip.AddrPort {
	listener := must(net.Listen("tcp", "127.0.0.1:0"))
	t.Cleanup(func() { listener.Close() })
	go func() {
		for conn, err := listener.Accept(); err == nil; conn, err = listener.Accept() {
			_, _ = io.WriteString(conn, name)
			conn.Close()
		}
	}()
	return addrOf(listener)
}

// request returns nothing if the connection is refused or reset.
func request(addr netip.AddrPort) string {
	conn, err := net.Dial("tcp", addr.String())
	if err != nil {
		return ""
	}
	defer conn.Close()
	answer, _ := io.ReadAll(conn)
	return string(answer)
}

func newFrontend(addr netip.AddrPort, backends ...netip.AddrPort) *model.Frontend {
	f := &model.Frontend{Key: netutil.Key{Addr: addr.Addr(), Port: addr.Port(), Protocol: netutil.TCP}, ForwardingRule: &model.ForwardingRule{}}
	for client := range f.Actions {
		f.Actions[client].Verdict = model.Reject
		if len(backends) > 0 {
			f.Actions[client] = model.ForwardingAction{Verdict: model.Forward, Backends: model.NewBackendSet(backends...)}
		}
	}
	return f
}

func newPlan(frontends ...*model.Frontend) *model.Plan {
	p := &model.Plan{}
	for _, f := range frontends {
		p.Frontends = append(p.Frontends, model.FrontendChange{New: f})
	}
	return p
}

func startDataPlane(t *testing.T, options Options, frontends ...*model.Frontend) *DataPlane {
	d := New(options)
	t.Cleanup(func() { d.Close() })
	must(d.FullSync(t.Context(), newPlan(frontends...)))
	return d
}

func applyChange(t *testing.T, d *DataPlane, before, after *model.Frontend) {
	t.Helper()
	expectEqual(t, d.PartialSync(t.Context(), &model.Change{Frontends: []model.FrontendChange{{Old: before, New: after}}}), nil)
}

func expectEqual[T comparable](t *testing.T, got, expected T) {
	t.Helper()
	if got != expected {
		t.Fatalf("got %v, expected %v", got, expected)
	}
}

func captureLog(t *testing.T) *bytes.Buffer {
	var log bytes.Buffer
	before := slog.Default()
	t.Cleanup(func() { slog.SetDefault(before) })
	slog.SetDefault(slog.New(slog.NewTextHandler(&log, nil)))
	return &log
}

func TestAnAddressComesBeforeANodePort(t *testing.T) {
	addr := findFreeAddr()
	nodePort := newFrontend(netip.AddrPortFrom(netip.IPv4Unspecified(), addr.Port()), startBackend(t, "a"))
	serving, empty := newFrontend(addr, startBackend(t, "b")), newFrontend(addr)
	d := startDataPlane(t, Options{Localhost: true}, nodePort)
	expectEqual(t, request(addr), "a")
	applyChange(t, d, nil, serving)
	expectEqual(t, request(addr), "b")
	applyChange(t, d, serving, empty)
	expectEqual(t, request(addr), "")
	applyChange(t, d, empty, nil)
	expectEqual(t, request(addr), "a")
}

func TestSourceRangesHoldWithoutTheKernel(t *testing.T) {
	addr := findFreeAddr()
	open := newFrontend(addr, startBackend(t, "a"))
	closed := *open.Clone()
	open.HasSourceRanges, open.SourceRanges = true, []netip.Prefix{netip.MustParsePrefix("127.0.0.0/8")}
	closed.HasSourceRanges, closed.SourceRanges = true, []netip.Prefix{netip.MustParsePrefix("192.0.2.0/24")}
	d := startDataPlane(t, Options{}, open)
	expectEqual(t, request(addr), "a")
	applyChange(t, d, open, &closed)
	expectEqual(t, request(addr), "")
}

func TestSCTPIsReportedOnce(t *testing.T) {
	log, addr := captureLog(t), findFreeAddr()
	tcp := newFrontend(addr, startBackend(t, "a"))
	sctp := *tcp
	sctp.Protocol = netutil.SCTP
	nodePort, moved := sctp, *sctp.Clone()
	nodePort.Addr, moved.Actions = netip.IPv4Unspecified(), newFrontend(addr).Actions
	d := startDataPlane(t, Options{Localhost: true}, tcp, &sctp, &nodePort)
	applyChange(t, d, &sctp, &moved)
	must(d.FullSync(t.Context(), newPlan(tcp, &moved, &nodePort)))
	expectEqual(t, request(addr), "a")
	expectEqual(t, strings.Count(log.String(), "\n"), 1)
	expectEqual(t, strings.Contains(log.String(), "SCTP"), true)
}

func TestNonLocalFrontendsAreLogged(t *testing.T) {
	log, a := captureLog(t), startBackend(t, "a")
	var frontends []*model.Frontend
	for port := range uint16(2 * maxWarnings) {
		frontends = append(frontends, newFrontend(netip.AddrPortFrom(netip.MustParseAddr("198.51.100.1"), 2000+port), a))
	}
	d := startDataPlane(t, Options{}, frontends...)
	expectEqual(t, d.CollectGarbage(t.Context()), nil)
	expectEqual(t, strings.Count(log.String(), "\n"), maxWarnings+1)
	expectEqual(t, strings.Contains(log.String(), "198.51.100.1:2000/tcp"), true)
	expectEqual(t, len(d.direct.retrying), 0)
	expectEqual(t, len(must(d.Verify(t.Context(), newPlan(frontends...)))), len(frontends))
}

func TestCountsSurviveTheirBackends(t *testing.T) {
	const rounds = 40
	addr := findFreeAddr()
	current := newFrontend(addr)
	d := startDataPlane(t, Options{}, current)
	for range rounds {
		next := newFrontend(addr, startBackend(t, "a"))
		applyChange(t, d, current, next)
		current = next
		expectEqual(t, request(addr)+request(addr), "aa")
	}
	counts := map[netip.AddrPort]uint64{}
	var total uint64
	for _, count := range must(d.ReadCounters(t.Context())).Counts {
		counts[count.Backend], total = count.Connections, total+count.Connections
	}
	expectEqual(t, total, 2*rounds)
	expectEqual(t, counts[current.Actions[model.FromNode].Backends[0].AddrPort], 2)
	expectEqual(t, len(counts) < rounds, true)
}

// fakeWindows fakes the registry and netsh.
type fakeWindows struct {
	records  map[netip.Addr]string
	commands []string
	netshErr error
}

func (m *fakeWindows) Load() (map[netip.Addr]string, error) { return maps.Clone(m.records), nil }

func (m *fakeWindows) Record(addr netip.Addr, link string) error {
	m.records[addr] = link
	return nil
}

func (m *fakeWindows) Erase(addr netip.Addr) error {
	delete(m.records, addr)
	return nil
}

func (m *fakeWindows) options(link string) Options {
	return Options{Aliases: &Aliases{Interface: link, Store: m, Netsh: func(_ context.Context, args ...string) error {
		m.commands = append(m.commands, strings.Join(args, " "))
		return m.netshErr
	}}}
}

func (m *fakeWindows) expectCommands(t *testing.T, commands ...string) {
	t.Helper()
	if !slices.Equal(m.commands, commands) {
		t.Fatalf("ran %q, expected %q", m.commands, commands)
	}
	m.commands = nil
}

func TestAliases(t *testing.T) {
	const (
		add4    = "interface ipv4 add address name=Ethernet address=198.51.100.1/32 store=active skipassource=true"
		add6    = "interface ipv6 add address interface=Ethernet address=2001:db8:e::1/128 store=active skipassource=true"
		delete4 = "interface ipv4 delete address name=Ethernet address=198.51.100.1 store=active"
		delete6 = "interface ipv6 delete address interface=Ethernet address=2001:db8:e::1 store=active"
	)
	at := func(addr string) *model.Frontend { return newFrontend(netip.MustParseAddrPort(addr)) }
	http, https, six := at("198.51.100.1:80"), at("198.51.100.1:443"), at("[2001:db8:e::1]:80")
	m := &fakeWindows{records: map[netip.Addr]string{}}

	d := startDataPlane(t, m.options("Ethernet"), http, https, six, at("127.0.0.2:80"), at("0.0.0.0:30000"))
	m.expectCommands(t, add4, add6)
	applyChange(t, d, http, nil)
	m.expectCommands(t)
	applyChange(t, d, https, nil)
	m.expectCommands(t, delete4)

	m.netshErr = errors.New("no such interface")
	applyChange(t, d, nil, http)
	m.expectCommands(t, add4)
	expectEqual(t, len(m.records), 1)
	m.netshErr = nil
	expectEqual(t, d.CollectGarbage(t.Context()), nil)
	m.expectCommands(t, add4)

	vanished := model.Delta[netip.Addr]{Removed: []netip.Addr{six.Addr, netip.MustParseAddr("192.0.2.1")}}
	expectEqual(t, d.PartialSync(t.Context(), &model.Change{NodeAddrs: vanished}), nil)
	m.expectCommands(t, add6)

	// A successor deletes what it does not need, from the interface that has it.
	startDataPlane(t, m.options(""), six)
	m.expectCommands(t, delete4)
	expectEqual(t, New(m.options("Other")).Remove(t.Context()), nil)
	m.expectCommands(t, delete6)
	expectEqual(t, len(m.records), 0)
}
