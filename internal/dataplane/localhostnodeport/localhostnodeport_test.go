//go:build linux

package localhostnodeport

import (
	"net/netip"
	"testing"

	"sluice/internal/linux/xtables"
	"sluice/internal/linux/xtables/xtablestest"
	"sluice/internal/model"
	"sluice/internal/netutil"
	"sluice/test/framework/sandbox"
)

func TestNFTReadsTheTablesBackAndDriftIsReported(t *testing.T) {
	xtablestest.Isolate(t)
	tool := xtables.Tool{Backend: xtables.NFT}
	d, p := New(Options{Families: [...]bool{true, true}}), &model.Plan{Families: []netutil.IPFamily{netutil.IPv4, netutil.IPv6}}
	p.NodeAddrs.Added = []netip.Addr{netip.MustParseAddr("192.0.2.1"), netip.MustParseAddr("192.0.2.2"), netip.MustParseAddr("2001:db8::1")}
	sandbox.Must(d.FullSync(t.Context(), p))
	sandbox.RequireNoError(t, d.PartialSync(t.Context(), &model.Change{NodeAddrs: model.Delta[netip.Addr]{Removed: p.NodeAddrs.Added[:1]}}))
	sandbox.RequireNoError(t, d.DetectDrift(t.Context()))
	xtablestest.Expect(t, tool, "nft list ruleset | grep -oE 'saddr set [0-9][0-9a-f.:]+'", "saddr set 192.0.2.2", "saddr set 2001:db8::1")
	xtablestest.Shell(t, tool, "{ echo flush ruleset; nft list ruleset; } | nft --check -f -")

	xtablestest.Shell(t, tool, "nft flush table ip6 "+tableName)
	if d.DetectDrift(t.Context()) == nil {
		t.Error("DetectDrift missed the flush")
	}
	sandbox.RequireNoError(t, d.Remove(t.Context()))
	xtablestest.Expect(t, tool, "nft list tables")
}

func TestRouteLocalnetIsOnlyOnBehindItsGuard(t *testing.T) {
	xtablestest.EachBackend(t, func(t *testing.T, tool xtables.Tool) {
		const showState = "cat " + routeLocalnetPath + "; ipt -S INPUT | sed /^-P/d"
		xtablestest.Shell(t, tool, "ipt -t mangle -N KUBE-IPTABLES-HINT")
		var fallback routeLocalnet
		sandbox.RequireNoError(t, fallback.enable(t.Context()))
		sandbox.RequireNoError(t, fallback.check(t.Context()))
		xtablestest.Expect(t, tool, showState, "1", "-A INPUT -d 127.0.0.0/8 ! -i lo -j SLUICE-LOCALNET")
		sandbox.RequireNoError(t, disableRouteLocalnet(t.Context()))
		xtablestest.Expect(t, tool, showState, "0")
	})
}
