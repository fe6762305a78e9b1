package planner

import (
	"net/netip"
	"strings"
	"testing"

	"sluice/internal/model"
	"sluice/internal/netutil"
)

func parsePrefixes(text string) (prefixes []netip.Prefix) {
	for field := range strings.FieldsSeq(text) {
		prefixes = append(prefixes, prefix(field))
	}
	return prefixes
}

// infrastructureUpdates describes a cluster in which this node is 192.0.2.1, another 192.0.2.2, and the API server 192.0.2.3.
func infrastructureUpdates() []model.Update {
	apiSlice := &model.EndpointSlice{
		Name: apiServerService, Service: apiServerService.Name,
		Ports: []model.SlicePort{{Name: "https", Protocol: netutil.TCP, Port: 6443}}, Endpoints: []model.Endpoint{{Addr: addr("192.0.2.3"), EndpointAttributes: &model.EndpointAttributes{Ready: true}}},
	}
	balancer := newTestService("balancer", "10.96.0.9")
	balancer.HealthCheckPort = 31000
	return []model.Update{
		{Slices: model.Batch[model.EndpointSlice]{Set: []*model.EndpointSlice{apiSlice}}},
		{Services: model.Batch[model.Service]{Set: []*model.Service{balancer}}},
		{APIServer: netip.MustParseAddrPort("192.0.2.4:443")},
		{ServiceCIDRs: model.Batch[model.ServiceCIDR]{Set: []*model.ServiceCIDR{{Prefixes: parsePrefixes("10.96.0.0/12")}}}},
		{Node: &model.Node{IPs: []netip.Addr{addr("192.0.2.1")}, PodCIDRs: parsePrefixes("10.200.1.0/24")}},
		{Host: &model.Host{Addrs: []netip.Addr{addr("192.0.2.1"), addr("172.16.0.1")}}},
		{NodeAddrs: model.Batch[model.NodeAddrs]{Set: []*model.NodeAddrs{{Name: model.Name{Name: "there"}, Addrs: []netip.Addr{addr("192.0.2.2"), addr("2001:db8::2")}}}}},
	}
}

// planExternalIP applies the infrastructure after the Service, so that each part must cause a refresh.
func planExternalIP(config Config, target netip.AddrPort) (served bool, warnings []Warning) {
	service := newTestService("web", "10.96.0.1")
	service.ClusterIPs = append(service.ClusterIPs, addr("fd00:96::1"))
	service.ExternalIPs, service.Ports[0].Port = []netip.Addr{target.Addr()}, target.Port()
	config.ClusterCIDRs, config.ProxyPorts = parsePrefixes("10.244.0.0/16"), []uint16{9256}
	p, result := newSyncedPlanner(config, []*model.Service{service})
	warnings = result.Warnings
	for _, update := range infrastructureUpdates() {
		p.HandleUpdate(update)
		warnings = append(warnings, p.ComputeDelta().Warnings...)
	}
	return p.GetFrontend(netutil.Key{Addr: target.Addr(), Port: target.Port(), Protocol: netutil.TCP}) != nil, warnings
}

func TestExternalIPsDoNotCaptureInfrastructure(t *testing.T) {
	for text, expectedNote := range map[string]string{
		"10.244.3.4:80": "pod CIDR", "10.200.1.4:80": "pod CIDR", "10.96.7.7:80": "ServiceCIDR",
		"192.0.2.3:6443": "API server", "192.0.2.4:443": "API server",
		"[fd00:ec2::254]:80": "metadata", "[fd20:ce::254]:80": "metadata", "100.100.100.200:80": "metadata", "168.63.129.16:80": "metadata",
		"192.0.2.1:22": "SSH", "172.16.0.1:22": "SSH", "192.0.2.2:22": "SSH", "[2001:db8::2]:10250": "kubelet", "192.0.2.2:2379": "etcd",
		"192.0.2.2:10256": "health", "192.0.2.2:9256": "health", "192.0.2.2:31000": "health",
		"192.0.2.1:80": "", "192.0.2.2:80": "", "192.0.2.2:31001": "", "192.0.2.3:80": "", "198.51.100.1:22": "",
	} {
		target := netip.MustParseAddrPort(text)
		for allowed, isException := range map[string]bool{"": false, "0.0.0.0/0 ::/0": false, netutil.HostPrefix(target.Addr()).String(): true} {
			config := newTestConfig()
			config.ExternalIPs = parsePrefixes(allowed)
			served, warnings := planExternalIP(config, target)
			if expected := expectedNote == "" || isException; served != expected || len(warnings) != boolToInt(!expected) {
				t.Errorf("%s with allowed %q: served is %t, notices are %v", target, allowed, served, warnings)
			} else if !expected && (warnings[0].Reason != "ExternalIPRefused" || !strings.Contains(warnings[0].Message, expectedNote)) {
				t.Errorf("%s: notice is %v, expected %q", target, warnings[0], expectedNote)
			}
		}
	}
}

func TestDataPlaneWithLocalAddressesRefusesOtherMachines(t *testing.T) {
	config := newTestConfig()
	config.Capabilities.MakesAddressesLocal = true
	for text, expected := range map[string]bool{"192.0.2.1:80": true, "198.51.100.1:80": true, "192.0.2.2:80": false, "192.0.2.3:80": false} {
		if served, warnings := planExternalIP(config, netip.MustParseAddrPort(text)); served != expected || len(warnings) != boolToInt(!expected) {
			t.Errorf("%s: served is %t, notices are %v", text, served, warnings)
		}
	}
}

func TestNodeAddrsAreNeededOnlyForSystemPorts(t *testing.T) {
	for port, expected := range map[uint16]bool{80: false, 22: true} {
		service := newTestService("web", "10.96.0.1")
		service.ExternalIPs, service.Ports[0].Port = []netip.Addr{addr("198.51.100.1")}, port
		p := New(newTestConfig())
		p.HandleUpdate(model.Update{Services: model.Batch[model.Service]{Set: []*model.Service{service}, IsSnapshot: true}, Slices: model.Batch[model.EndpointSlice]{IsSnapshot: true}, Node: &model.Node{}, Host: &model.Host{}})
		assertEqual(t, "needs the Nodes", p.NeedsNodeAddrs(), expected)
		assertEqual(t, "ready without the Nodes", p.HasSynced(), !expected)
		p.HandleUpdate(model.Update{NodeAddrs: model.Batch[model.NodeAddrs]{IsSnapshot: true}})
		assertEqual(t, "ready", p.HasSynced(), true)
		assertEqual(t, "frontends", len(p.ComputeDelta().Change.Frontends), 2)
	}
}
