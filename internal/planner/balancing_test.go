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

// newMemberSlice returns a slice of a Service. A negative weight stands for no annotation.
func newMemberSlice(service string, weight int, endpoints ...string) *model.EndpointSlice {
	slice := newTestSlice(endpoints...)
	slice.Service, slice.Name.Name = service, fmt.Sprint(service, weight)
	if weight >= 0 {
		slice.Annotations = &model.Annotations{Present: []string{model.WeightAnnotation}, Weight: uint16(weight)}
	}
	return slice
}

func newSplitService(name, clusterIP string, members ...model.SplitMember) *model.Service {
	service := newTestService(name, clusterIP)
	service.Annotations = &model.Annotations{Present: []string{model.SplitAnnotation}, Split: members}
	return service
}

// formatShares gives the last byte of each backend of 10.96.0.1:80 with its percentage.
func formatShares(p *Planner) string {
	backends := p.GetFrontend(netutil.Key{Addr: addr("10.96.0.1"), Port: 80, Protocol: netutil.TCP}).Actions[model.FromPod].Backends
	var words []string
	for _, backend := range backends {
		words = append(words, fmt.Sprintf("%d=%.3g", backend.Addr().As4()[3], 100*float64(backend.Weight)/float64(backends.SumWeights())))
	}
	slices.Sort(words)
	return strings.Join(words, " ")
}

func TestSharesOfSplitsAndWeights(t *testing.T) {
	type slices = []*model.EndpointSlice
	for name, c := range map[string]struct {
		slices   slices
		isLocal  bool
		expected string
	}{
		"counts do not matter":             {slices{newMemberSlice("web", -1, "1"), newMemberSlice("canary", -1, "2", "3")}, false, "1=90 2=5 3=5"},
		"weights divide a member's share":  {slices{newMemberSlice("web", -1, "1"), newMemberSlice("web", 200, "2"), newMemberSlice("canary", 1, "3")}, false, "1=30 2=60 3=10"},
		"an endpoint is in both members":   {slices{newMemberSlice("web", -1, "1", "2"), newMemberSlice("canary", -1, "2")}, false, "1=45 2=55"},
		"an unready member has no share":   {slices{newMemberSlice("web", -1, "1 unready"), newMemberSlice("canary", -1, "2")}, false, "2=100"},
		"ready precedes terminating":       {slices{newMemberSlice("web", -1, "1"), newMemberSlice("canary", -1, "2 draining")}, false, "1=100"},
		"all are terminating":              {slices{newMemberSlice("web", -1, "1 draining"), newMemberSlice("canary", -1, "2 draining")}, false, "1=90 2=10"},
		"weight 0 drains":                  {slices{newMemberSlice("web", 0, "1"), newMemberSlice("canary", -1, "2")}, false, "2=100"},
		"weight 0 serves as a last resort": {slices{newMemberSlice("web", 0, "1", "2"), newMemberSlice("canary", -1, "3 unready")}, false, "1=50 2=50"},
		"a member of weight 0 drains":      {slices{newMemberSlice("web", -1, "1"), newMemberSlice("idle", -1, "2")}, false, "1=100"},
		"hints apply within each member":   {slices{newMemberSlice("web", -1, "1 zone=east", "2 zone=west"), newMemberSlice("canary", -1, "3 zone=west")}, false, "1=90 3=10"},
		"a drained zone is left":           {slices{newMemberSlice("web", 0, "1 zone=east"), newMemberSlice("web", -1, "2 zone=west")}, false, "2=100"},
		"a Local policy comes first":       {slices{newMemberSlice("web", -1, "1"), newMemberSlice("canary", -1, "2 local", "3")}, true, "2=100"},
		"a split is not recursive":         {slices{newMemberSlice("canary", -1, "2"), newMemberSlice("other", -1, "3")}, false, "2=100"},
	} {
		web := newSplitService("web", "10.96.0.1", model.SplitMember{Service: "canary", Weight: 10}, model.SplitMember{Service: "idle"}, model.SplitMember{Service: "web", Weight: 90})
		web.InternalLocal = c.isLocal
		services := []*model.Service{
			web, newSplitService("canary", "10.96.0.2", model.SplitMember{Service: "other", Weight: 1}), newTestService("other", "10.96.0.3"), newTestService("idle", "10.96.0.4"),
		}
		p, _ := newSyncedPlanner(newTestConfig(), services, c.slices...)
		assertEqual(t, name, formatShares(p), c.expected)
	}
}

func listReasons(result Result) string {
	var reasons []string
	for _, warning := range result.Warnings {
		reasons = append(reasons, warning.Reason)
	}
	return strings.Join(reasons, " ")
}

func TestIgnoredAnnotationsAreReported(t *testing.T) {
	web := newSplitService("web", "10.96.0.1", model.SplitMember{Service: "missing", Weight: 1})
	web.Annotations.Present, web.Annotations.Algorithm = append(web.Annotations.Present, model.AlgorithmAnnotation), model.LeastConnections
	from := []*model.EndpointSlice{newMemberSlice("web", 0, "1"), newMemberSlice("web", -1, "2")}
	p, result := newSyncedPlanner(newTestConfig(), []*model.Service{web}, from...)
	assertEqual(t, "reasons", listReasons(result), "UnsupportedAlgorithm SplitMemberNotFound")
	assertEqual(t, "algorithm", findFrontend(t, p, model.ClusterIP).Algorithm, model.Random)

	config := newTestConfig()
	config.AllowedAnnotations = []string{}
	p, result = newSyncedPlanner(config, []*model.Service{web}, from...)
	assertEqual(t, "reasons", listReasons(result), "AnnotationNotAllowed AnnotationNotAllowed AnnotationNotAllowed")
	assertEqual(t, "shares", formatShares(p), "1=50 2=50")
}

func newRangeService(name, clusterIP string, first, last uint16) *model.Service {
	service := newTestService(name, clusterIP)
	service.Annotations = &model.Annotations{Present: []string{model.PortRangesAnnotation}, PortRanges: map[string]netutil.PortRange{"": {First: first, Last: last}}}
	return service
}

// listOwners names the Service that has each TCP port of an address.
func listOwners(p *Planner, address string, ports ...uint16) string {
	var words []string
	for _, port := range ports {
		words = append(words, "-")
		if f, _ := p.LookupFrontend(netutil.Key{Addr: addr(address), Port: port, Protocol: netutil.TCP}); f != nil {
			words[len(words)-1] = f.Owner.Service.Name
		}
	}
	return strings.Join(words, " ")
}

func TestOverlappingRangesGoToTheOlderService(t *testing.T) {
	services := []*model.Service{newRangeService("older", "10.96.0.1", 50, 100), newRangeService("newer", "10.96.0.2", 1, 200), newTestService("exact", "10.96.0.3")}
	for i, service := range services {
		service.Created, service.ExternalIPs = time.Unix(int64(i+1), 0), []netip.Addr{addr("198.51.100.1")}
	}
	p, result := newSyncedPlanner(newTestConfig(), services)
	assertEqual(t, "owners", listOwners(p, "198.51.100.1", 49, 50, 80, 100, 101, 200, 201), "newer older exact older newer newer -")
	assertEqual(t, "conflicts", fmt.Sprint(result.Conflicts), "[198.51.100.1:1-200/tcp of Service ns/newer is not served where it overlaps a range of Service ns/older]")

	p.HandleUpdate(model.Update{Services: model.Batch[model.Service]{Deleted: []model.Name{services[0].Name}}})
	p.ComputeDelta()
	assertEqual(t, "owners", listOwners(p, "198.51.100.1", 49, 50, 80, 100), "newer newer exact newer")
	assertEqual(t, "conflict count", p.CountConflicts(), 0)
}

func TestRangeLeavesANodesOwnPorts(t *testing.T) {
	config := newTestConfig()
	config.ProxyPorts = []uint16{9999}
	for _, isLoadBalancer := range []bool{false, true} {
		all, checked := newRangeService("all", "10.96.0.1", 1, 65535), newTestService("checked", "10.96.0.2")
		if all.ExternalIPs = []netip.Addr{addr("192.0.2.1"), addr("198.51.100.1")}; isLoadBalancer {
			all.ExternalIPs, all.LoadBalancerIPs = nil, all.ExternalIPs
		}
		checked.HealthCheckPort, checked.Ports[0].NodePort = 31000, 30000
		p, _ := newSyncedPlanner(config, []*model.Service{all})
		p.HandleUpdate(model.Update{Services: model.Batch[model.Service]{Set: []*model.Service{checked}}, Host: &model.Host{Addrs: []netip.Addr{addr("192.0.2.1")}}})
		p.ComputeDelta()
		ports := []uint16{1, 22, 23, 179, 9999, 10250, 30000, 31000, 65535}
		assertEqual(t, "the node's address", listOwners(p, "192.0.2.1", ports...), "all - all - - - checked - all")
		assertEqual(t, "another address", listOwners(p, "198.51.100.1", ports...), strings.TrimSpace(strings.Repeat("all ", len(ports))))
	}
}

func TestSlotsAreWithinTheLimit(t *testing.T) {
	config := newTestConfig()
	config.Capabilities = model.Capabilities{StoresSlots: true, MaxEntries: 255}
	p, result := newSyncedPlanner(config, []*model.Service{newTestService("web", "10.96.0.1")}, newMemberSlice("web", 1, "1"), newMemberSlice("web", 3, "2"))
	assertEqual(t, "reasons", listReasons(result), tooLargeReason)
	assertEqual(t, "shares", formatShares(p), "1=50 2=50")
}
