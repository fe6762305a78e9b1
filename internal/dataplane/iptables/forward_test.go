//go:build linux

package iptables

import (
	"net/netip"
	"testing"
	"time"

	"sluice/internal/linux/xtables"
	"sluice/internal/model"
	"sluice/internal/netutil"
	"sluice/internal/planner/plannertest"
)

// shareRule returns frontends at addressCount external IPs with the forwarding rule of f.
func shareRule(f *model.Frontend, addressCount int) (frontends []*model.Frontend) {
	for addr := netip.MustParseAddr("198.51.0.1"); len(frontends) < addressCount; addr = addr.Next() {
		sharing := *f
		sharing.Kind, sharing.Addr = model.ExternalIP, addr
		frontends = append(frontends, &sharing)
	}
	return frontends
}

func countRules(edits []*tableEdit) (ruleCount int) {
	for _, e := range edits {
		ruleCount += e.buildCommands(xtables.NFT).rulesWritten
	}
	return ruleCount
}

func TestSourceRangesAreWrittenOnceForAllFrontendsOfARule(t *testing.T) {
	const addressCount, rangeCount = 400, 200
	f := newFrontend("10.96.0.1", 53, 1)
	f.HasSourceRanges = true
	for i := range byte(rangeCount) {
		f.SourceRanges = append(f.SourceRanges, netip.PrefixFrom(netip.AddrFrom4([4]byte{172, 16, i, 0}), 24))
	}
	l := newLayout(newRuleOptions(netutil.IPv4, plannertest.Policy().LocalTraffic, Options{MasqueradeBit: 14}))
	if ruleCount := countRules(l.buildFullSync(newPlan(shareRule(f, addressCount)...))); ruleCount > 8*(addressCount+rangeCount) {
		t.Errorf("a full sync writes %d rules", ruleCount)
	}
}

func TestBackendsAreWrittenOnceForAllFrontendsOfARule(t *testing.T) {
	const addressCount, backendCount = 400, 20
	before, after := newFrontend("10.96.0.1", 53, backendCount), newFrontend("10.96.0.1", 53, backendCount+1)
	before.AffinityTimeout, after.AffinityTimeout = time.Hour, time.Hour
	l := newLayout(newRuleOptions(netutil.IPv4, plannertest.Policy().LocalTraffic, Options{MasqueradeBit: 14}))
	frontends := shareRule(before, addressCount)
	if ruleCount := countRules(l.buildFullSync(newPlan(frontends...))); ruleCount > 2*(addressCount+backendCount) {
		t.Errorf("a full sync writes %d rules", ruleCount)
	}
	var c model.Change
	for i, f := range shareRule(after, addressCount) {
		c.Frontends = append(c.Frontends, model.FrontendChange{Old: frontends[i], New: f})
	}
	if ruleCount := countRules(l.buildPartialSync(&c)); ruleCount != 2*(backendCount+1) {
		t.Errorf("one more backend writes %d rules, expected two for each backend", ruleCount)
	}
}
