//go:build linux

package xtables_test

import (
	"net"
	"slices"
	"strings"
	"testing"

	"sluice/internal/linux/xtables"
	"sluice/internal/linux/xtables/xtablestest"
	"sluice/test/framework/sandbox"
)

func TestCountersAndNamesComeFromTheKernel(t *testing.T) {
	for _, tool := range xtables.All() {
		t.Run(tool.String(), func(t *testing.T) {
			xtablestest.Isolate(t)
			xtablestest.Shell(t, tool, `ip link set lo up; ipt -N A; ipt -N B; ipt -N C; ipt -A OUTPUT -p udp -j A; ipt -A B -j DROP
				ipt -A A -p udp --dport 9 -m comment --comment 'to nine'; ipt -A A -p tcp; ipt -A C -m comment --comment last`)
			conn := sandbox.Must(net.ListenPacket("udp", ":9"))
			defer conn.Close()
			for range 3 {
				sandbox.Must(conn.WriteTo(nil, &net.UDPAddr{IP: net.ParseIP([...]string{"127.0.0.1", "::1"}[tool.Family]), Port: 9}))
			}
			expected := []xtables.Counter{{Comment: "to nine", Packets: 3}, {}, {Comment: "last"}}
			if got, err := tool.Counters(xtables.Filter, "A", "ABSENT", "C"); err != nil || !slices.Equal(got, expected) {
				t.Errorf("got %v, %v; expected %v", got, err, expected)
			}
			if got, err := tool.Names(xtables.Filter, func(name string) bool { return name != "B" }); err != nil || !slices.Equal(got, []string{"A", "C"}) {
				t.Errorf("got the names %v, %v", got, err)
			}
			sandbox.RequireNoError(t, tool.CanTranslate())
			if err := tool.Supports("comment", "absent", "DNAT", "MARK", "ABSENT"); err == nil || !strings.HasSuffix(err.Error(), "lacks absent, ABSENT") {
				t.Errorf("Supports: %v", err)
			}
		})
	}
}
