// Package plannertest draws random histories of a small cluster, for property tests
// of the planner and of data planes. Its names and addresses are few, so that they collide.
package plannertest

import (
	"flag"
	"fmt"
	"net/netip"
	"strconv"
	"testing"
	"time"

	"pgregory.net/rapid"

	"sluice/internal/model"
	"sluice/internal/netutil"
	"sluice/internal/planner"
)

// Check runs a property on a fixed seed, for a number of rounds. -rapid.seed and -rapid.checks override both.
func Check(t *testing.T, rounds int, property func(*rapid.T)) {
	t.Helper()
	for name, value := range map[string]string{"rapid.seed": "1", "rapid.checks": strconv.Itoa(rounds), "rapid.nofailfile": "true"} {
		if setting := flag.Lookup(name); setting.Value.String() == setting.DefValue {
			if err := setting.Value.Set(value); err != nil {
				t.Fatal(err)
			}
			defer func() { _ = setting.Value.Set(setting.DefValue) }()
		}
	}
	rapid.Check(t, property)
}

// Policy is a dual-stack node's, with a pod detector.
func Policy() planner.Config {
	return planner.Config{
		NodeName: "here", Families: []netutil.IPFamily{netutil.IPv4, netutil.IPv6},
		Capabilities: model.Capabilities{HasConsistentHash: true},
		LocalTraffic: model.LocalTrafficDetector{CIDRs: [netutil.NumFamilies]netip.Prefix{
			netip.MustParsePrefix("10.244.0.0/16"), netip.MustParsePrefix("fd00:244::/32"),
		}},
	}
}

// Start is the update that makes a planner ready, with an empty cluster.
func Start() model.Update {
	return model.Update{
		Services: model.Batch[model.Service]{IsSnapshot: true}, Slices: model.Batch[model.EndpointSlice]{IsSnapshot: true},
		ServiceCIDRs: model.Batch[model.ServiceCIDR]{IsSnapshot: true}, NodeAddrs: model.Batch[model.NodeAddrs]{IsSnapshot: true},
		Node: &model.Node{}, Host: &model.Host{},
	}
}

// Update draws an update of any kind.
func Update(t *rapid.T) model.Update {
	u := model.Update{Services: drawBatch(t, "s", drawService), Slices: drawBatch(t, "slice", drawSlice)}
	if drawRareBool(t) {
		u.ServiceCIDRs = drawBatch(t, "cidr", func(t *rapid.T, name model.Name) *model.ServiceCIDR {
			return &model.ServiceCIDR{Name: name, Prefixes: drawList(t, 2, newPrefixGenerator("10.96.0.0/12", "10.96.0.0/24", "fd00:96::/112"))}
		})
	}
	if drawRareBool(t) {
		u.Node = &model.Node{Zone: drawOneOf(t, "", "east", "west"), IPs: drawList(t, 1, newAddrGenerator("192.0.2.%d", "2001:db8::%d"))}
	}
	if drawRareBool(t) {
		u.Host = &model.Host{Addrs: drawList(t, 3, newAddrGenerator("192.0.2.%d", "2001:db8::%d"))}
	}
	if drawRareBool(t) {
		u.NodeAddrs = drawBatch(t, "node", func(t *rapid.T, name model.Name) *model.NodeAddrs {
			return &model.NodeAddrs{Name: name, Addrs: drawList(t, 2, newAddrGenerator("203.0.113.%d"))}
		})
	}
	return u
}

func drawBatch[T any](t *rapid.T, prefix string, draw func(*rapid.T, model.Name) *T) (b model.Batch[T]) {
	b.IsSnapshot = rapid.IntRange(0, 30).Draw(t, "whole") == 17
	for _, n := range rapid.SliceOfNDistinct(rapid.IntRange(1, 4), 0, 3, rapid.ID).Draw(t, prefix) {
		if name := newName(prefix, n); drawRareBool(t) {
			b.Deleted = append(b.Deleted, name)
		} else {
			b.Set = append(b.Set, draw(t, name))
		}
	}
	return b
}

func newName(prefix string, n int) model.Name {
	return model.Name{Namespace: "ns", Name: fmt.Sprint(prefix, n)}
}

func drawService(t *rapid.T, name model.Name) *model.Service {
	s := &model.Service{
		Name: name, Created: time.Unix(drawOneOf[int64](t, 1, 2), 0),
		ClusterIPs:      append(drawList(t, 1, newAddrGenerator("fd00:96::%d")), newAddrGenerator("10.96.0.%d").Draw(t, "clusterIP")),
		ExternalIPs:     drawList(t, 2, newAddrGenerator("203.0.113.%d", "2001:db8:1b::%d", "10.96.0.%d")),
		LoadBalancerIPs: drawList(t, 2, newAddrGenerator("203.0.113.%d", "2001:db8:1b::%d")),
		InternalLocal:   drawRareBool(t), ExternalLocal: rapid.Bool().Draw(t, "externalLocal"),
		AffinityTimeout: drawOneOf(t, 0, 0, time.Minute, 3*time.Hour),
		HealthCheckPort: drawOneOf[uint16](t, 0, 31000, 31001),
		SourceRanges:    drawList(t, 3, newPrefixGenerator("192.0.2.0/24", "192.0.2.128/25", "198.51.100.7/32", "0.0.0.0/0", "2001:db8::/61")),
	}
	s.HasSourceRanges = len(s.SourceRanges) > 0
	for _, protocol := range rapid.SliceOfNDistinct(rapid.SampledFrom(protocols), 1, 2, rapid.ID).Draw(t, "protocols") {
		s.Ports = append(s.Ports, model.ServicePort{
			Name: protocol.String(), Protocol: protocol, Port: drawOneOf[uint16](t, 80, 443), NodePort: drawOneOf[uint16](t, 0, 30000, 30001),
		})
	}
	if rapid.Bool().Draw(t, "isAnnotated") {
		s.Annotations = drawServiceAnnotations(t)
	}
	return s
}

func drawServiceAnnotations(t *rapid.T) *model.Annotations {
	a := &model.Annotations{}
	if rapid.Bool().Draw(t, "hasSplit") {
		a.Present = append(a.Present, model.SplitAnnotation)
		a.Split = []model.SplitMember{{Service: "s1", Weight: drawOneOf[uint16](t, 90, 0)}, {Service: drawOneOf(t, "s2", "s3"), Weight: 10}}
	}
	if drawRareBool(t) {
		a.Present = append(a.Present, model.AlgorithmAnnotation, model.HashKeyAnnotation)
		a.Algorithm, a.HashKey = drawOneOf(t, model.ConsistentHash, model.LeastConnections), drawOneOf(t, model.HashSourceIP, model.HashFlow)
	}
	if rapid.Bool().Draw(t, "hasRanges") {
		a.Present, a.PortRanges = append(a.Present, model.PortRangesAnnotation), map[string]netutil.PortRange{}
		for _, protocol := range protocols {
			a.PortRanges[protocol.String()] = netutil.PortRange{First: drawOneOf[uint16](t, 1, 100, 443), Last: drawOneOf[uint16](t, 443, 9000, 65535)}
		}
	}
	return a
}

var protocols = []netutil.Protocol{netutil.TCP, netutil.UDP, netutil.SCTP}

func drawSlice(t *rapid.T, name model.Name) *model.EndpointSlice {
	s := &model.EndpointSlice{Name: name, Service: newName("s", drawOneOf(t, 1, 2, 3)).Name, Family: drawOneOf(t, netutil.IPv4, netutil.IPv6)}
	for _, protocol := range protocols {
		s.Ports = append(s.Ports, model.SlicePort{Name: protocol.String(), Protocol: protocol, Port: drawOneOf[uint16](t, 8080, 9090)})
	}
	if drawRareBool(t) {
		s.Annotations = &model.Annotations{Present: []string{model.WeightAnnotation}, Weight: drawOneOf[uint16](t, 0, 25, 300)}
	}
	pods := [...]*rapid.Generator[netip.Addr]{newAddrGenerator("10.244.1.%d", "10.244.2.%d"), newAddrGenerator("fd00:244:1::%d", "fd00:244:2::%d")}
	for _, addr := range drawList(t, 6, pods[s.Family]) {
		s.Endpoints = append(s.Endpoints, model.Endpoint{Addr: addr, EndpointAttributes: &model.EndpointAttributes{
			Local: rapid.Bool().Draw(t, "local"), Ready: !drawRareBool(t), Serving: !drawRareBool(t), Terminating: drawRareBool(t),
			Hints: drawOneOf(t, &model.Hints{Zones: []string{"east"}}, &model.Hints{Zones: []string{"west"}, Nodes: []string{"here"}}, nil),
		}})
	}
	return s
}

func drawRareBool(t *rapid.T) bool { return rapid.IntRange(0, 4).Draw(t, "rarely") == 3 }

func drawOneOf[T any](t *rapid.T, values ...T) T { return rapid.SampledFrom(values).Draw(t, "choice") }

func drawList[T any](t *rapid.T, maxCount int, values *rapid.Generator[T]) []T {
	return rapid.SliceOfN(values, 0, maxCount).Draw(t, "some")
}

func newAddrGenerator(formats ...string) *rapid.Generator[netip.Addr] {
	return rapid.Custom(func(t *rapid.T) netip.Addr {
		return netip.MustParseAddr(fmt.Sprintf(drawOneOf(t, formats...), drawOneOf(t, 1, 2, 3, 4)))
	})
}

func newPrefixGenerator(texts ...string) *rapid.Generator[netip.Prefix] {
	return rapid.Map(rapid.SampledFrom(texts), netip.MustParsePrefix)
}
