//go:build linux

package ipvs

import (
	"net/netip"
	"testing"
	"time"

	"sluice/internal/linux/testbed"
	"sluice/internal/model"
	"sluice/internal/netutil"
	"sluice/test/framework/sandbox"
)

const listRouteLinks = `{ ip route show table local proto 85; ip -6 route show table local proto 85; } | awk '{print $4}' | sort | uniq -c | xargs`

var webIPv6 = testbed.To(testbed.TCP, netip.MustParseAddr("fd00:96::1"), 80)

func newDualStackFixture(t *testing.T) *fixture {
	fx := newFixtureWithFamilies(t, netutil.IPv4, netutil.IPv6)
	service := &model.Service{Name: name, ClusterIPs: []netip.Addr{clusterIP, webIPv6.Addr.Addr()}, Ports: []model.ServicePort{{Protocol: netutil.TCP, Port: 80}}}
	fx.update(model.Update{Services: model.Batch[model.Service]{Set: []*model.Service{service}}, Slices: model.Batch[model.EndpointSlice]{Set: []*model.EndpointSlice{{
		Name: model.Name{Namespace: "ns", Name: "web-6"}, Service: name.Name, Family: netutil.IPv6, Ports: []model.SlicePort{{Protocol: netutil.TCP, Port: backendPort}},
		Endpoints: []model.Endpoint{{Addr: fx.blue.IP[testbed.IPv6], EndpointAttributes: &model.EndpointAttributes{Ready: true, Serving: true}}},
	}}}})
	fx.setEndpoints(fx.blue)
	return fx
}

// Calico takes the destination of a local route on lo for a host address, and applies no workload policy to it.
func TestRoutesMoveFromLoopbackUnderTraffic(t *testing.T) {
	fx := newDualStackFixture(t)
	fx.start()
	fx.expectOutput(listRouteLinks, "8 kube-ipvs0")
	fx.runShell(`for ip in "ip -4" "ip -6"; do
			$ip route show table local proto 85 | sed 's/kube-ipvs0/lo/' | while read -r route; do $ip route replace $route proto 85 table local; done
		done
		ip link set kube-ipvs0 down`)
	fx.expectOutput(listRouteLinks, "8 lo")

	requestIPv4, requestIPv6 := fx.openConnection(web, fx.blue), fx.openConnection(webIPv6, fx.blue)
	load := fx.pod.StartLoad(20*time.Millisecond, web, webIPv6)
	fx.start()
	if counts := load.Stop(); len(counts.Failures) > 0 || counts.Total() == 0 {
		t.Errorf("%d requests, with the failures %v", counts.Total(), counts.Failures)
	}
	fx.expectOutput(listRouteLinks, "8 kube-ipvs0")
	requestIPv4()
	requestIPv6()

	for _, drift := range []string{"ip link set kube-ipvs0 down", "ip link del kube-ipvs0"} {
		fx.runShell(drift)
		fx.expectDriftRepaired()
		fx.expectBackend(fx.node.Host, web, fx.blue)
		fx.expectBackend(fx.node.Host, webIPv6, fx.blue)
	}
}

func TestIPv4IsServedWhenIPv6IsDisabledLater(t *testing.T) {
	fx := newDualStackFixture(t)
	fx.start()
	fx.runShell("echo 1 >/proc/sys/net/ipv6/conf/all/disable_ipv6")
	fx.expectDriftRepaired()
	fx.start()
	sandbox.RequireNoError(t, fx.detectDrift())
	fx.expectBackend(fx.pod, web, fx.blue)
}
