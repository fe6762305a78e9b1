package planner

import (
	"fmt"
	"net/netip"
	"slices"
	"testing"

	"sluice/internal/model"
	"sluice/internal/netutil"
)

func formatPrefixes(prefixes []netip.Prefix) string {
	return fmt.Sprint(slices.SortedFunc(slices.Values(prefixes), netip.Prefix.Compare))
}

func TestRoutesAreSubtractedFromServiceRanges(t *testing.T) {
	p, _ := newSyncedPlanner(newTestConfig(), nil)
	p.HandleUpdate(model.Update{
		ServiceCIDRs: model.Batch[model.ServiceCIDR]{Set: []*model.ServiceCIDR{{Prefixes: parsePrefixes("10.96.0.0/12")}}}, Host: &model.Host{Routes: &model.Routes{}},
	})
	assertEqual(t, "ranges before their routes are known", len(p.ComputeDelta().Change.ServiceRanges.Added), 0)
	setRoutes := func(unicast []netip.Prefix) []netip.Prefix {
		p.HandleUpdate(model.Update{Host: &model.Host{Routes: &model.Routes{Scope: p.ServiceCIDRs(), Unicast: unicast}}})
		p.ComputeDelta()
		return p.BuildPlan().ServiceRanges.Added
	}
	for actions, expected := range map[string]string{
		"":              "[10.96.0.0/12]",
		"10.0.0.0/8":    "[]",
		"10.100.0.0/14": "[10.96.0.0/14 10.104.0.0/13]",
		"10.104.0.0/13 10.104.0.0/16 10.96.0.0/15": "[10.98.0.0/15 10.100.0.0/14]",
	} {
		assertEqual(t, actions, formatPrefixes(setRoutes(parsePrefixes(actions))), expected)
	}
	var hosts []netip.Prefix
	for i := range 1000 {
		hosts = append(hosts, netutil.HostPrefix(netip.AddrFrom4([4]byte{10, 96 + byte(i%16), byte(i), byte(i / 7)})))
	}
	ranges := setRoutes(hosts)
	assertEqual(t, "range count", len(ranges), maxServiceRanges)
	assertEqual(t, "drops a routed host", slices.ContainsFunc(hosts, func(host netip.Prefix) bool { return netutil.ContainsAddr(ranges, host.Addr()) }), false)
}

func TestNodePortsOnLocalRoutes(t *testing.T) {
	actions := &model.Routes{Local: parsePrefixes("203.0.113.21/32 198.51.100.0/24 198.51.100.128/25 126.0.0.0/7")}
	for expected, selection := range map[string]model.NodePortAddresses{
		"[203.0.113.21] [126.0.0.0/8 198.51.100.0/24]": {},
		"[] []":                          {Primary: true},
		"[] [198.51.100.0/26]":           {CIDRs: parsePrefixes("198.51.100.0/26")},
		"[198.51.100.7 203.0.113.21] []": {CIDRs: parsePrefixes("198.51.100.7/32 203.0.0.0/8")},
	} {
		config := newTestConfig()
		config.NodePorts = selection
		p, _ := newSyncedPlanner(config, nil)
		p.HandleUpdate(model.Update{Host: &model.Host{Routes: actions}})
		ranges := p.ComputeDelta().Change.NodePortRanges.Added
		assertEqual(t, "addresses and ranges", fmt.Sprint(p.NodePortAddrs(), " ", formatPrefixes(ranges)), expected)
	}
}
