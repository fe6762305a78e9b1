package planner

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"testing"
	"time"

	"sluice/internal/model"
	"sluice/internal/netutil"
)

var (
	addr   = netip.MustParseAddr
	prefix = netip.MustParsePrefix
)

func newTestConfig() Config {
	return Config{NodeName: "here", Families: []netutil.IPFamily{netutil.IPv4, netutil.IPv6}, LocalTraffic: model.LocalTrafficDetector{CIDRs: [2]netip.Prefix{prefix("10.244.0.0/16")}}}
}

func newTestService(name, clusterIP string) *model.Service {
	return &model.Service{
		Name: model.Name{Namespace: "ns", Name: name}, ClusterIPs: []netip.Addr{addr(clusterIP)},
		Ports: []model.ServicePort{{Protocol: netutil.TCP, Port: 80}},
	}
}

// newTestSlice reads endpoints such as "1 local zone=east", for 10.244.0.1.
func newTestSlice(endpoints ...string) *model.EndpointSlice {
	slice := &model.EndpointSlice{Name: model.Name{Namespace: "ns", Name: "web-1"}, Service: "web", Ports: []model.SlicePort{{Protocol: netutil.TCP, Port: 8080}, {Protocol: netutil.UDP, Port: 8080}}}
	for _, text := range endpoints {
		words := strings.Fields(text)
		e := model.Endpoint{Addr: addr("10.244.0." + words[0]), EndpointAttributes: &model.EndpointAttributes{Ready: true, Serving: true, Hints: &model.Hints{}}}
		for _, word := range words[1:] {
			switch word, value, _ := strings.Cut(word, "="); word {
			case "local":
				e.Local = true
			case "unready":
				e.Ready, e.Serving = false, false
			case "published":
				e.Serving = false
			case "draining":
				e.Ready, e.Terminating = false, true
			case "zone":
				e.Hints.Zones = append(e.Hints.Zones, value)
			case "node":
				e.Hints.Nodes = append(e.Hints.Nodes, value)
			default:
				panic(word)
			}
		}
		slice.Endpoints = append(slice.Endpoints, e)
	}
	return slice
}

func newSyncedPlanner(config Config, services []*model.Service, from ...*model.EndpointSlice) (*Planner, Result) {
	p := New(config)
	p.HandleUpdate(model.Update{
		Services: model.Batch[model.Service]{Set: services, IsSnapshot: true}, Slices: model.Batch[model.EndpointSlice]{Set: from, IsSnapshot: true},
		Node: &model.Node{Zone: "east", IPs: []netip.Addr{addr("192.0.2.1")}}, Host: &model.Host{}, NodeAddrs: model.Batch[model.NodeAddrs]{IsSnapshot: true},
	})
	return p, p.ComputeDelta()
}

func findFrontend(t *testing.T, p *Planner, kind model.Kind) *model.Frontend {
	t.Helper()
	for _, change := range p.BuildPlan().Frontends {
		if change.New.Kind == kind {
			return change.New
		}
	}
	t.Fatalf("no %s frontend", kind)
	return nil
}

// formatAction gives a route as "drop", "reject", or the last bytes of its backends, with "masq" if so.
func formatAction(r model.ForwardingAction) string {
	if r.Verdict != model.Forward {
		return r.Verdict.String()
	}
	words := listLastBytes(r.Backends.ListAddrs())
	if r.Masquerade {
		words += " masq"
	}
	return words
}

func listLastBytes(backends []netip.AddrPort) string {
	var words []string
	for _, backend := range backends {
		words = append(words, fmt.Sprint(backend.Addr().As4()[3]))
	}
	return strings.Join(words, " ")
}

func assertEqual[T comparable](t *testing.T, what string, got, expected T) {
	t.Helper()
	if got != expected {
		t.Errorf("%s: got %v, expected %v", what, got, expected)
	}
}

func TestEndpointChoice(t *testing.T) {
	for name, c := range map[string]struct {
		endpoints      []string
		cluster, local string
	}{
		"none":                         {nil, "reject", "reject"},
		"none usable":                  {[]string{"1 unready local"}, "reject", "reject"},
		"ready before draining":        {[]string{"1 draining local", "2"}, "2", "1"},
		"draining as a last resort":    {[]string{"1 draining", "2 unready"}, "1", "drop"},
		"draining ignores hints":       {[]string{"1 draining zone=east", "2 draining zone=west"}, "1 2", "drop"},
		"zone hints":                   {[]string{"1 zone=east", "2 zone=west local"}, "1", "2"},
		"a ready one lacks hints":      {[]string{"1 zone=east", "2"}, "1 2", "drop"},
		"an unready one lacks hints":   {[]string{"1 zone=east", "2 zone=west", "3 unready"}, "1", "drop"},
		"no hint for this zone":        {[]string{"1 zone=north", "2 zone=west", "3 unready zone=east"}, "1 2", "drop"},
		"node hints before zone hints": {[]string{"1 zone=east node=there", "2 zone=west node=here"}, "2", "drop"},
		"no hint for this node":        {[]string{"1 zone=east node=there", "2 zone=west node=there"}, "1", "drop"},
		"a live copy wins":             {[]string{"1 draining local", "1"}, "1", "drop"},
	} {
		t.Run(name, func(t *testing.T) {
			for local, expected := range map[bool]string{false: c.cluster, true: c.local} {
				service := newTestService("web", "10.96.0.1")
				service.InternalLocal = local
				p, _ := newSyncedPlanner(newTestConfig(), []*model.Service{service}, newTestSlice(c.endpoints...))
				assertEqual(t, fmt.Sprint("local policy ", local), formatAction(findFrontend(t, p, model.ClusterIP).Actions[model.FromPod]), expected)
			}
		})
	}
}

func TestPolicyAndMasquerade(t *testing.T) {
	for name, c := range map[string]struct {
		edit                func(*Config, *model.Service)
		clusterIP, nodePort string // for pod, node and outside clients
	}{
		"defaults":    {func(*Config, *model.Service) {}, "1 2, 1 2 masq, 1 2 masq", "1 2 masq, 1 2 masq, 1 2 masq"},
		"no detector": {func(p *Config, _ *model.Service) { p.LocalTraffic = model.LocalTrafficDetector{} }, "1 2, 1 2, 1 2", "1 2 masq, 1 2 masq, 1 2 masq"},
		"internal Local": {
			func(_ *Config, s *model.Service) { s.InternalLocal = true }, "1, 1 masq, 1 masq", "1 2 masq, 1 2 masq, 1 2 masq",
		},
		"masqueradeAll with external Local": {
			func(p *Config, s *model.Service) { p.MasqueradeAll, s.ExternalLocal = true, true }, "1 2 masq, 1 2 masq, 1 2 masq", "1 2, 1 2 masq, 1",
		},
	} {
		t.Run(name, func(t *testing.T) {
			config, service := newTestConfig(), newTestService("web", "10.96.0.1")
			service.Ports[0].NodePort = 30080
			c.edit(&config, service)
			p, _ := newSyncedPlanner(config, []*model.Service{service}, newTestSlice("1 local", "2"))
			for kind, expected := range map[model.Kind]string{model.ClusterIP: c.clusterIP, model.NodePort: c.nodePort} {
				r := findFrontend(t, p, kind).Actions
				assertEqual(t, kind.String(), formatAction(r[model.FromPod])+", "+formatAction(r[model.FromNode])+", "+formatAction(r[model.FromOutside]), expected)
			}
		})
	}
}

func TestFlowsMayStayOnAnyEndpointThatGetsTraffic(t *testing.T) {
	service := newTestService("web", "10.96.0.1")
	service.Ports[0].Protocol = netutil.UDP
	p, _ := newSyncedPlanner(newTestConfig(), []*model.Service{service}, newTestSlice("1", "2 draining", "3 unready", "4 published"))
	assertEqual(t, "serving", listLastBytes(findFrontend(t, p, model.ClusterIP).Serving), "1 2 4")
}

func TestSourceRanges(t *testing.T) {
	for ranges, expected := range map[string]string{
		"10.1.0.0/16 10.1.2.0/24 10.0.0.9/24": "true [10.0.0.0/24 10.1.0.0/16]",
		"2001:db8::/32":                       "true []",
		"":                                    "true []",
		"10.0.0.0/8 0.0.0.0/0":                "false []",
		"192.0.2.0/24":                        "true [192.0.2.0/24 203.0.113.1/32]",
	} {
		service := newTestService("web", "10.96.0.1")
		service.LoadBalancerIPs, service.HasSourceRanges = []netip.Addr{addr("203.0.113.1")}, true
		service.ExternalIPs = service.LoadBalancerIPs // which must not be a way around the ranges
		for text := range strings.FieldsSeq(ranges) {
			service.SourceRanges = append(service.SourceRanges, prefix(text))
		}
		p, result := newSyncedPlanner(newTestConfig(), []*model.Service{service})
		f := findFrontend(t, p, model.LoadBalancerIP)
		assertEqual(t, ranges, fmt.Sprint(f.HasSourceRanges, f.SourceRanges), expected)
		assertEqual(t, "conflicts with itself", len(result.Conflicts), 0)
	}
}

func TestSpecialAddressesAreNotCaptured(t *testing.T) {
	service := newTestService("web", "10.96.0.1")
	for _, text := range []string{"0.0.0.0", "127.0.0.1", "169.254.169.254", "224.0.0.1"} {
		service.LoadBalancerIPs = append(service.LoadBalancerIPs, addr(text))
	}
	service.ExternalIPs = service.LoadBalancerIPs
	p, _ := newSyncedPlanner(newTestConfig(), []*model.Service{service})
	assertEqual(t, "frontends", p.CountFrontends(), 1)
}

func TestConflictGoesToTheStrongerClaimAndIsReportedOnce(t *testing.T) {
	owner, older, newer := newTestService("owner", "10.96.0.1"), newTestService("z-older", "10.96.0.2"), newTestService("a-newer", "10.96.0.3")
	owner.Created, older.Created, newer.Created = time.Unix(3, 0), time.Unix(1, 0), time.Unix(2, 0)
	older.ExternalIPs, newer.ExternalIPs = owner.ClusterIPs, owner.ClusterIPs
	key := netutil.Key{Addr: addr("10.96.0.1"), Port: 80, Protocol: netutil.TCP}

	p, result := newSyncedPlanner(newTestConfig(), []*model.Service{newer, older, owner})
	assertEqual(t, "holder", p.claims.getHolder(key).Owner.String(), "ns/owner")
	assertEqual(t, "conflicts", len(result.Conflicts), 2)

	p.HandleUpdate(model.Update{Services: model.Batch[model.Service]{Set: []*model.Service{new(*older)}}})
	assertEqual(t, "conflicts reported again", len(p.ComputeDelta().Conflicts), 0)

	p.HandleUpdate(model.Update{Services: model.Batch[model.Service]{Deleted: []model.Name{owner.Name}}})
	result = p.ComputeDelta()
	assertEqual(t, "next holder", p.claims.getHolder(key).Owner.String(), "ns/z-older")
	assertEqual(t, "conflicts reported for another winner", len(result.Conflicts), 0)
	assertEqual(t, "contested keys", p.CountConflicts(), 1)
}

func TestConflictsAreReportedOncePerService(t *testing.T) {
	var services []*model.Service
	for i, clusterIP := range generateAddrs("10.96.0.1", 50) {
		service := newTestService(fmt.Sprintf("s%02d", i), clusterIP.String())
		service.ExternalIPs = generateAddrs("198.18.0.1", 100)
		services = append(services, service)
	}
	_, result := newSyncedPlanner(newTestConfig(), services)
	assertEqual(t, "conflicts", len(result.Conflicts), 49)
	first := slices.MinFunc(result.Conflicts, func(a, b Conflict) int { return a.Loser.Service.Compare(b.Loser.Service) })
	assertEqual(t, "text", first.String(),
		"198.18.0.1:80/tcp of Service ns/s01 is not served: Service ns/s00 holds it (100 of its frontends conflict with other Services)")
}

func TestBackendsKeepTheirIndices(t *testing.T) {
	p, _ := newSyncedPlanner(newTestConfig(), []*model.Service{newTestService("web", "10.96.0.1")}, newTestSlice("2", "3", "4", "5"))
	for _, c := range [][2]string{{"3 4 5", "5 3 4"}, {"1 3 4 5", "5 3 4 1"}, {"1 4 5 9", "5 9 4 1"}} {
		p.HandleUpdate(model.Update{Slices: model.Batch[model.EndpointSlice]{Set: []*model.EndpointSlice{newTestSlice(strings.Fields(c[0])...)}}})
		p.ComputeDelta()
		assertEqual(t, c[0], formatAction(findFrontend(t, p, model.ClusterIP).Actions[model.FromPod]), c[1])
	}
}

func TestNotSyncedBeforeAllInitialLists(t *testing.T) {
	updates := []model.Update{{Services: model.Batch[model.Service]{IsSnapshot: true}}, {Slices: model.Batch[model.EndpointSlice]{IsSnapshot: true}}, {Node: &model.Node{}}, {Host: &model.Host{}}}
	for missing := range updates {
		p := New(newTestConfig())
		for _, u := range slices.Delete(slices.Clone(updates), missing, missing+1) {
			p.HandleUpdate(u)
		}
		assertEqual(t, "ready with one missing", p.HasSynced(), false)
		p.HandleUpdate(updates[missing])
		assertEqual(t, "ready", p.HasSynced(), true)
	}
}

func TestNodePortAddresses(t *testing.T) {
	host := &model.Host{}
	for _, text := range []string{"127.0.0.1", "192.0.2.1", "198.51.100.1", "::1", "2001:db8::1", "fe80::1"} {
		host.Addrs = append(host.Addrs, addr(text))
	}
	for expected, selection := range map[string]model.NodePortAddresses{
		"[192.0.2.1 198.51.100.1 2001:db8::1]": {},
		"[192.0.2.1]":                          {Primary: true},
		"[198.51.100.1 2001:db8::1]":           {CIDRs: []netip.Prefix{prefix("198.51.100.0/24")}},
	} {
		config := newTestConfig()
		config.NodePorts = selection
		p, _ := newSyncedPlanner(config, nil)
		p.HandleUpdate(model.Update{Host: host})
		got := p.ComputeDelta().Change.NodePortAddrs.Added
		slices.SortFunc(got, netip.Addr.Compare)
		assertEqual(t, "addresses", fmt.Sprint(got), expected)
	}
}

func TestNewPodCIDRNeedsFullSync(t *testing.T) {
	config := newTestConfig()
	config.PodsFromNode = true
	p, _ := newSyncedPlanner(config, nil)
	for _, expected := range []bool{true, false} {
		p.HandleUpdate(model.Update{Node: &model.Node{PodCIDRs: []netip.Prefix{prefix("10.244.7.0/24")}}})
		assertEqual(t, "whole", p.ComputeDelta().FullSync, expected)
	}
	assertEqual(t, "detector", p.BuildPlan().LocalTraffic.CIDRs[netutil.IPv4], prefix("10.244.7.0/24"))
}
