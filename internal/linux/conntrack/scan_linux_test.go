package conntrack_test

import (
	"context"
	"errors"
	"net"
	"net/netip"
	"os/exec"
	"slices"
	"testing"
	"time"

	"sluice/internal/linux/conntrack"
	"sluice/internal/netutil"
	"sluice/test/framework/sandbox"
)

// Port 80 leads to a listener, port 81 to a closed port, and port 82 to one whose packets are dropped.
const ruleset = `add table inet test
add chain inet test translate { type nat hook output priority -100; }
add rule inet test translate tcp dport 80 redirect to 8080
add rule inet test translate tcp dport 81 redirect to 8081
add rule inet test translate tcp dport 82 redirect to 8082
add chain inet test deny { type filter hook input priority 0; }
add rule inet test deny tcp dport 8082 drop`

func TestScanAndEventsSeeEachOutcome(t *testing.T) {
	sandbox.Isolated(t, func(t *testing.T) {
		sandbox.RequireNoError(t, errors.Join(exec.Command("ip", "link", "set", "lo", "up").Run(), exec.Command("nft", ruleset).Run()))
		defer sandbox.Must(net.Listen("tcp", ":8080")).Close()
		for _, addr := range []netip.Addr{netip.MustParseAddr("127.0.0.1"), netip.IPv6Loopback()} {
			checkOutcomes(t, addr)
		}
	})
}

func checkOutcomes(t *testing.T, addr netip.Addr) {
	subscription := sandbox.Must(conntrack.Subscribe(true))
	defer subscription.Close()
	for port := range uint16(3) {
		if conn, err := net.DialTimeout("tcp", netip.AddrPortFrom(addr, 80+port).String(), 200*time.Millisecond); err == nil {
			defer conn.Close()
		}
	}
	ended, cancel := context.WithCancel(t.Context())
	cancel()
	ports := map[conntrack.Event][]uint16{}
	isComplete, err := subscription.Receive(ended, func(event conntrack.Event, e *conntrack.Entry) {
		ports[event] = append(ports[event], e.ReplySource.Port())
	})
	if err != nil || !isComplete || !slices.Equal(ports[conntrack.Created], []uint16{8080, 8081, 8082}) || !slices.Equal(ports[conntrack.Refused], []uint16{8081}) {
		t.Errorf("%s: events for ports %v, complete %t, error %v", addr, ports, isComplete, err)
	}

	family := netutil.GetIPFamily(addr)
	for filter, expected := range map[conntrack.Filter][]string{
		{Family: family}:                                               {"ESTABLISHED", "SYN_SENT"},
		{Family: family, OnlyUnreplied: true}:                          {"SYN_SENT"},
		{Family: family, Protocol: netutil.UDP}:                        nil,
		{Family: family, Protocol: netutil.TCP, DestinationPort: 80}:   {"ESTABLISHED"},
		{Family: family, Protocol: netutil.TCP, ReplySourcePort: 8082}: {"SYN_SENT"},
	} {
		var states []string
		err := conntrack.Scan(t.Context(), filter, func(e *conntrack.Entry) {
			if states = append(states, e.DescribeState()); e.IdleTime > time.Minute || e.Client.Addr() != addr {
				t.Errorf("%+v: entry %+v", filter, e)
			}
		})
		if slices.Sort(states); err != nil || !slices.Equal(states, expected) {
			t.Errorf("%+v: states %v, error %v; expected %v", filter, states, err, expected)
		}
	}
	if err := conntrack.Scan(ended, conntrack.Filter{Family: family}, func(*conntrack.Entry) {}); !errors.Is(err, context.Canceled) {
		t.Errorf("a cancelled scan returned %v", err)
	}
}
