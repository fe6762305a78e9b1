//go:build linux

package iptables

import (
	"net"
	"net/netip"
	"slices"
	"testing"

	"sluice/internal/dataplane"
	"sluice/internal/linux/xtables"
	"sluice/internal/linux/xtables/xtablestest"
	"sluice/internal/model"
	"sluice/internal/netutil"
	"sluice/test/framework/sandbox"
)

// sendFlows begins flows. The sockets stay open, so that each has a port of its own.
func sendFlows(t *testing.T, to netutil.Key, flows int) {
	for range flows {
		conn := sandbox.Must(net.DialUDP("udp", nil, net.UDPAddrFromAddrPort(netip.AddrPortFrom(to.Addr, to.Port))))
		t.Cleanup(func() { conn.Close() })
		_, _ = conn.Write([]byte("hello")) // a refusal is an error
	}
}

func TestCountersEqualTheConnectionsMade(t *testing.T) {
	forEachBackend(t, func(t *testing.T, d *DataPlane, tool xtables.Tool) {
		xtablestest.Shell(t, tool, "ip link set lo up; ip address add 192.0.2.1/32 dev lo; ip route add default dev lo src 192.0.2.1")
		f := newFrontend("10.96.200.1", 53, 1)
		sandbox.Must(d.FullSync(t.Context(), newPlan(f)))
		expected := dataplane.Count{Key: f.Key}
		step := func(c *model.Change, connections, rejections uint64) {
			t.Helper()
			sandbox.RequireNoError(t, d.PartialSync(t.Context(), c))
			sendFlows(t, f.Key, 3)
			expected.Connections, expected.Rejections = expected.Connections+connections, expected.Rejections+rejections
			if got := sandbox.Must(d.ReadCounters(t.Context())).Counts; !slices.Equal(got, []dataplane.Count{expected}) {
				t.Fatalf("got %v, expected %v", got, expected)
			}
		}
		changeTo := func(backends int, sources ...netip.Prefix) *model.Change {
			before := f
			f = newFrontend("10.96.200.1", 53, backends)
			f.HasSourceRanges, f.SourceRanges = sources != nil, sources
			return newChange(before, f)
		}
		step(&model.Change{}, 3, 0)
		sandbox.Must(d.FullSync(t.Context(), newPlan(f))) // which finds nothing to write
		step(changeTo(40), 3, 0)
		step(newChange(nil, newFrontend("10.96.200.2", 53, 1)), 3, 0)
		step(&newPlan(newFrontends(300)...).Change, 3, 0) // which splits its chain
		step(changeTo(0), 0, 3)
		step(changeTo(2), 3, 0)
		step(changeTo(2, netip.MustParsePrefix("192.0.2.0/24")), 3, 0)
		expected.Drops = 3
		step(changeTo(2, netip.MustParsePrefix("198.51.100.0/24")), 0, 0)
		step(changeTo(0, netip.MustParsePrefix("192.0.2.0/24")), 0, 3)
	})
}

func TestTreesLeadEveryPacketToItsFrontend(t *testing.T) {
	forEachBackend(t, func(t *testing.T, d *DataPlane, tool xtables.Tool) {
		xtablestest.Shell(t, tool, "ip link set lo up; ip address add 192.0.2.1/32 dev lo; ip route add default dev lo src 192.0.2.1")
		frontends := newFrontends(300)
		for i := range uint16(150) {
			frontends = append(frontends, newFrontend("10.96.0.1", 100+i*i*2, 1), newFrontend("0.0.0.0", 30000+i, 1))
		}
		p := newPlan(frontends...)
		p.NodePortAddrs.Added = []netip.Addr{netip.MustParseAddr("192.0.2.1")}
		sandbox.Must(d.FullSync(t.Context(), p))
		for _, f := range frontends {
			to := f.Key
			if to.IsNodePort() {
				to.Addr = p.NodePortAddrs.Added[0]
			}
			sendFlows(t, to, 1)
		}
		counts := sandbox.Must(d.ReadCounters(t.Context())).Counts
		if len(counts) != len(frontends) || slices.ContainsFunc(counts, func(c dataplane.Count) bool { return c.Connections != 1 }) {
			t.Errorf("of %d frontends, %d were reached: %v", len(frontends), len(counts), counts)
		}
	})
}
