package dryrun

import (
	"net/netip"
	"slices"
	"strings"
	"testing"

	"sluice/internal/config"
	"sluice/internal/linux/conntrack"
	"sluice/internal/model"
	"sluice/internal/netutil"
	"sluice/internal/planner"
)

var (
	addr   = netip.MustParseAddr
	prefix = netip.MustParsePrefix
)

// newTestPlanner plans for the node 192.0.2.1, which has the pod 10.244.1.5. The pod 10.244.2.5 is on another node.
func newTestPlanner(pods model.LocalTrafficDetector) *planner.Planner {
	p := planner.New(planner.Config{
		Families: []netutil.IPFamily{netutil.IPv4}, LocalTraffic: pods, NodePorts: model.NodePortAddresses{CIDRs: []netip.Prefix{prefix("192.0.2.0/24")}},
	})
	update := model.Update{
		Node: &model.Node{}, Host: &model.Host{Addrs: []netip.Addr{addr("192.0.2.1"), addr("172.16.0.1")}},
		ServiceCIDRs: model.Batch[model.ServiceCIDR]{Set: []*model.ServiceCIDR{{Prefixes: []netip.Prefix{prefix("10.96.0.0/16")}}}},
	}
	addService := func(name, clusterIP string, nodePort uint16, backends ...string) *model.Service {
		service := &model.Service{
			Name: model.Name{Namespace: "default", Name: name}, ClusterIPs: []netip.Addr{addr(clusterIP)},
			Ports: []model.ServicePort{{Protocol: netutil.TCP, Port: 80, NodePort: nodePort}},
		}
		slice := &model.EndpointSlice{Name: service.Name, Service: name, Ports: []model.SlicePort{{Protocol: netutil.TCP, Port: 8080}}}
		for _, backend := range backends {
			slice.Endpoints = append(slice.Endpoints, model.Endpoint{Addr: addr(backend), EndpointAttributes: &model.EndpointAttributes{Ready: true, Serving: true}})
		}
		update.Services.Set, update.Slices.Set = append(update.Services.Set, service), append(update.Slices.Set, slice)
		return service
	}
	web := addService("web", "10.96.0.1", 30001, "10.244.1.5", "10.244.2.5", "192.0.2.1", "192.0.2.9")
	web.LoadBalancerIPs, web.HasSourceRanges, web.SourceRanges = []netip.Addr{addr("203.0.113.1")}, true, []netip.Prefix{prefix("fd00::/8")}
	addService("empty", "10.96.0.2", 0).ExternalIPs = []netip.Addr{addr("169.254.169.254")}
	addService("remote", "10.96.0.3", 30003, "10.244.2.5").ExternalLocal = true
	p.HandleUpdate(update)
	p.ComputeDelta()
	return p
}

// parseEntry takes the client, the destination, the reply's source and the reply's destination.
func parseEntry(text string) *conntrack.Entry {
	fields := strings.Fields(text)
	return &conntrack.Entry{
		Protocol: netutil.TCP, Client: netip.AddrPortFrom(addr(fields[0]), 50000), Destination: netip.MustParseAddrPort(fields[1]),
		ReplySource: netip.MustParseAddrPort(fields[2]), ReplyDestination: netip.AddrPortFrom(addr(fields[3]), 50000),
	}
}

var podsByCIDR = model.LocalTrafficDetector{CIDRs: [netutil.NumFamilies]netip.Prefix{prefix("10.244.0.0/16")}}

func TestCompareEntry(t *testing.T) {
	view := newPlanView(newTestPlanner(podsByCIDR).BuildPlan(), [netutil.NumFamilies]bool{true})
	for name, test := range map[string]struct {
		entry    string
		expected outcome
	}{
		"pod":                        {"10.244.1.7 10.96.0.1:80 10.244.2.5:8080 10.244.1.7", agreed},
		"hairpin":                    {"10.244.1.5 10.96.0.1:80 10.244.1.5:8080 192.0.2.1", agreed},
		"NodePort":                   {"192.0.2.7 192.0.2.1:30001 10.244.2.5:8080 192.0.2.1", agreed},
		"localhost NodePort":         {"127.0.0.1 127.0.0.1:30001 10.244.2.5:8080 192.0.2.1", agreed},
		"node keeps its address":     {"192.0.2.1 10.96.0.1:80 10.244.2.5:8080 192.0.2.1", agreed},
		"node under IPVS":            {"10.96.0.1 10.96.0.1:80 10.244.2.5:8080 192.0.2.1", agreed},
		"backend on the node":        {"192.0.2.7 192.0.2.1:30001 192.0.2.1:8080 192.0.2.7", agreed},
		"CNI masquerade":             {"10.244.1.7 10.96.0.1:80 192.0.2.9:8080 192.0.2.1", agreed},
		"pod to pod":                 {"10.244.1.7 10.244.2.5:8080 10.244.2.5:8080 10.244.1.7", unrelated},
		"hostPort":                   {"192.0.2.7 192.0.2.1:443 10.244.1.9:443 192.0.2.7", unrelated},
		"another proxy's Service":    {"10.244.1.7 10.96.0.9:80 10.244.2.9:80 10.244.1.7", unrelated},
		"relayed localhost NodePort": {"127.0.0.1 127.0.0.1:30001 127.0.0.1:30001 127.0.0.1", unrelated},
		"other address":              {"10.244.1.7 10.96.0.1:80 10.244.2.6:8080 10.244.1.7", otherBackend},
		"other port":                 {"10.244.1.7 10.96.0.1:80 10.244.2.5:8081 10.244.1.7", otherBackend},
		"missing rule":               {"10.244.1.7 10.96.0.1:80 10.96.0.1:80 10.244.1.7", notTranslated},
		"no endpoints":               {"10.244.1.7 10.96.0.2:80 10.244.2.5:8080 10.244.1.7", wouldReject},
		"unknown port":               {"10.244.1.7 10.96.0.1:81 10.96.0.1:81 10.244.1.7", wouldReject},
		"unassigned ClusterIP":       {"10.244.1.7 10.96.0.9:80 10.96.0.9:80 10.244.1.7", wouldDrop},
		"source range":               {"192.0.2.7 203.0.113.1:80 10.244.2.5:8080 192.0.2.1", wouldDrop},
		"no local endpoint":          {"192.0.2.7 192.0.2.1:30003 10.244.2.5:8080 192.0.2.1", wouldDrop},
		"removed port":               {"10.244.1.7 10.96.0.1:81 10.244.2.5:8080 10.244.1.7", wouldNotServe},
		"unselected node address":    {"172.16.0.7 172.16.0.1:30001 10.244.2.5:8080 192.0.2.1", wouldNotServe},
		"no masquerade":              {"192.0.2.7 192.0.2.1:30001 10.244.2.5:8080 192.0.2.7", wouldMasquerade},
		"hairpin without masquerade": {"10.244.1.5 10.96.0.1:80 10.244.1.5:8080 10.244.1.5", wouldMasquerade},
		"masqueradeAll":              {"10.244.1.7 10.96.0.1:80 10.244.2.5:8080 192.0.2.1", wouldNotMasquerade},
	} {
		if got, _ := view.compareEntry(parseEntry(test.entry), nil); got != test.expected {
			t.Errorf("%s: got %q, expected %q", name, outcomeTexts[got].name, outcomeTexts[test.expected].name)
		}
	}
}

func TestPodsAreDetectedByTheirInterface(t *testing.T) {
	view := newPlanView(newTestPlanner(model.LocalTrafficDetector{InterfacePrefix: "cali"}).BuildPlan(), [netutil.NumFamilies]bool{})
	entry := parseEntry("10.244.1.7 10.96.0.1:80 10.244.2.5:8080 10.244.1.7")
	for interfaceName, expected := range map[string]outcome{"cali1": agreed, "eth0": wouldMasquerade} {
		if got, _ := view.compareEntry(entry, func(netip.Addr) string { return interfaceName }); got != expected {
			t.Errorf("from %s: got %q, expected %q", interfaceName, outcomeTexts[got].name, outcomeTexts[expected].name)
		}
	}
}

func TestFullBatchIsRefused(t *testing.T) {
	d, entry := New(&config.Config{}, config.NFTables, model.Capabilities{}), parseEntry("10.244.1.7 10.96.0.1:80 10.244.2.5:8080 10.244.1.7")
	if _, err := d.FullSync(t.Context(), newTestPlanner(podsByCIDR).BuildPlan()); err != nil {
		t.Fatal(err)
	}
	for range 2 * maxBatchSize {
		d.enqueueEntry(entry)
	}
	for i, expected := range []int64{0, maxBatchSize, maxBatchSize} {
		d.compareBatch()
		if got := d.CountConnections()["Agreed"]; got != expected {
			t.Errorf("after %d intervals %d connections agree, expected %d", i+1, got, expected)
		}
	}
}

func TestKnownDifferences(t *testing.T) {
	p := newTestPlanner(podsByCIDR)
	const ofServices = "IgnoredFields:default/empty SourceRangesOfOneFamily:default/web ResetWithoutEndpoints:default/empty "
	for _, test := range []struct {
		mode     config.Mode
		found    neighbours
		expected string
	}{
		{config.NFTables, neighbours{kubeProxyMode: config.NFTables, hasCalico: true}, "IPTablesRules"},
		{config.IPVS, neighbours{kubeProxyMode: config.IPVS, hasFlannel: true}, "FlannelMark"},
		{config.NFTables, neighbours{kubeProxyMode: config.IPVS, hasCalico: true}, "IPVSDrain IPVSScheduler CalicoIPVS"},
		{config.NFTables, neighbours{kubeProxyMode: config.IPTables, hasLiberalTCP: true, earlyMarkRules: []string{"rule"}}, "UnknownClusterIPs ServiceChains EarlyMasqueradeMark:rule"},
	} {
		env := environment{cfg: &config.Config{IPVS: config.IPVSOptions{Scheduler: "lc"}}, mode: test.mode, kubeProxyMode: test.found.kubeProxyMode, neighbours: test.found}
		differences, err := env.listServiceDifferences(func(read func(*planner.Planner)) error { read(p); return nil })
		var got []string
		for _, difference := range slices.Concat(differences, env.listNodeDifferences()) {
			words := []string{difference.Name}
			for _, affected := range difference.Affected {
				words = append(words, strings.Split(affected, ":")[0])
			}
			got = append(got, strings.Join(words, ":"))
		}
		if expected := ofServices + test.expected; err != nil || strings.Join(got, " ") != expected {
			t.Errorf("mode %s beside %+v: got %q, %v; expected %q", test.mode, test.found, got, err, expected)
		}
	}
}
