package planner

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"testing"

	"sluice/internal/model"
	"sluice/internal/netutil"
)

func generateAddrs(first string, count int) (addrs []netip.Addr) {
	for a := addr(first); len(addrs) < count; a = a.Next() {
		addrs = append(addrs, a)
	}
	return addrs
}

type serviceSize struct{ portCount, externalCount, balancerCount, rangeCount, endpointCount int }

func (size serviceSize) build() (*model.Service, *model.EndpointSlice) {
	service, slice := newTestService("web", "10.96.0.1"), newTestSlice()
	service.Ports, slice.Ports = nil, nil
	for i := range uint16(size.portCount) {
		service.Ports = append(service.Ports, model.ServicePort{Name: fmt.Sprint(i), Protocol: netutil.TCP, Port: 1 + i})
		slice.Ports = append(slice.Ports, model.SlicePort{Name: fmt.Sprint(i), Protocol: netutil.TCP, Port: 8080})
	}
	service.ExternalIPs, service.LoadBalancerIPs = generateAddrs("198.18.0.1", size.externalCount), generateAddrs("100.64.0.1", size.balancerCount)
	for _, a := range generateAddrs("192.0.2.1", size.rangeCount) { // the first is the node's IP
		service.HasSourceRanges, service.SourceRanges = true, append(service.SourceRanges, netutil.HostPrefix(a))
	}
	for _, a := range generateAddrs("10.244.0.1", size.endpointCount) {
		slice.Endpoints = append(slice.Endpoints, model.Endpoint{Addr: a, EndpointAttributes: &model.EndpointAttributes{Ready: true}})
	}
	return service, slice
}

func newLimitedConfig(sharesRules bool) Config {
	config := newTestConfig()
	config.Capabilities = model.Capabilities{SharesBackends: sharesRules, SharesSources: sharesRules, MaxPorts: 1000, MaxFrontends: 1000, MaxEntries: 10_000}
	return config
}

func TestServiceOverALimitIsServedInPart(t *testing.T) {
	for name, c := range map[string]struct {
		size                                     serviceSize
		sharesRules                              bool
		frontendCount, backendCount, sourceCount int
		note                                     string
	}{
		"within the limits":            {serviceSize{10, 0, 1, 100, 100}, false, 20, 100, 101, ""},
		"shared backends":              {serviceSize{1, 500, 0, 0, 1000}, true, 501, 1000, 0, ""},
		"unshared backends":            {serviceSize{1, 499, 0, 0, 1000}, false, 500, 20, 0, "500000 IPv4 backend entries exceed the limit of 10000"},
		"ports times endpoints":        {serviceSize{1000, 0, 0, 0, 5000}, true, 1000, 10, 0, "5000000 IPv4 backend entries"},
		"ports":                        {serviceSize{20_000, 0, 0, 0, 1}, true, 1000, 1, 0, "20000 IPv4 ports exceed the limit of 1000"},
		"ports times addresses":        {serviceSize{100, 30_000, 0, 0, 1}, true, 1000, 1, 0, "3000100 IPv4 frontends"},
		"load-balancer IPs as sources": {serviceSize{1, 0, 500, 1, 1}, false, 501, 1, 20, "250500 IPv4 source range entries"},
	} {
		t.Run(name, func(t *testing.T) {
			service, slice := c.size.build()
			p, result := newSyncedPlanner(newLimitedConfig(c.sharesRules), []*model.Service{service}, slice)
			view, _ := p.GetServiceView(service.Name)
			last := view.Claims[len(view.Claims)-1]
			assertEqual(t, "frontends", p.CountFrontends(), c.frontendCount)
			assertEqual(t, "backends", len(last.Actions[model.FromOutside].Backends), c.backendCount)
			assertEqual(t, "sources", len(last.SourceRanges), c.sourceCount)
			assertEqual(t, "admits the Service's own range", last.AllowsSource(addr("192.0.2.1")), true)
			if len(result.Warnings) != boolToInt(c.note != "") || c.note != "" && !strings.Contains(result.Warnings[0].Message, c.note) {
				t.Errorf("notices are %v, expected one with %q", result.Warnings, c.note)
			}
		})
	}
}

func TestEndpointSubset(t *testing.T) {
	service, slice := serviceSize{portCount: 1000, endpointCount: 100}.build()
	for i := range slice.Endpoints[:50] {
		slice.Endpoints[i].EndpointAttributes = &model.EndpointAttributes{}
	}
	getBackends := func(p *Planner) []netip.AddrPort {
		return p.GetFrontend(netutil.Key{Addr: addr("10.96.0.1"), Port: 1, Protocol: netutil.TCP}).ListBackends()
	}
	var used []netip.AddrPort
	for i := range 40 {
		config := newLimitedConfig(true)
		config.NodeName = fmt.Sprint("node-", i)
		p, _ := newSyncedPlanner(config, []*model.Service{service}, slice)
		assertEqual(t, "ready backends", len(getBackends(p)), 10)
		used = netutil.SortUnique(used, getBackends(p))
	}
	assertEqual(t, "endpoints that some node uses", len(used), 50)

	p, _ := newSyncedPlanner(newLimitedConfig(true), []*model.Service{service}, slice)
	grown := *slice
	grown.Endpoints = append(slices.Clone(slice.Endpoints), model.Endpoint{Addr: addr("10.244.9.9"), EndpointAttributes: &model.EndpointAttributes{}})
	slices.Reverse(grown.Endpoints)
	p.HandleUpdate(model.Update{Slices: model.Batch[model.EndpointSlice]{Set: []*model.EndpointSlice{&grown}}})
	result := p.ComputeDelta()
	assertEqual(t, "frontends changed by an endpoint outside the subset", len(result.Change.Frontends), 0)
	assertEqual(t, "notices for a new count", len(result.Warnings), 0)

	service.InternalLocal, slice.Endpoints[99].EndpointAttributes = true, &model.EndpointAttributes{Ready: true, Local: true}
	p, _ = newSyncedPlanner(newLimitedConfig(true), []*model.Service{service}, slice)
	assertEqual(t, "local backends", listLastBytes(getBackends(p)), "100")
}

func TestRefusedAddressesRaiseFewWarnings(t *testing.T) {
	service := newTestService("web", "10.96.0.1")
	service.LoadBalancerIPs = generateAddrs("127.0.0.1", 1000)
	if p, result := newSyncedPlanner(newTestConfig(), []*model.Service{service}); p.CountFrontends() != 1 || len(result.Warnings) != maxWarnings {
		t.Errorf("%d frontends and %d notices", p.CountFrontends(), len(result.Warnings))
	}
}
