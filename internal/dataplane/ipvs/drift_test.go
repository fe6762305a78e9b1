//go:build linux

package ipvs

import (
	"errors"
	"net/netip"
	"path/filepath"
	"strings"
	"testing"

	"sluice/internal/linux/testbed"
	"sluice/internal/model"
	"sluice/internal/netutil"
	"sluice/test/framework/sandbox"
)

func (fx *fixture) expectDriftRepaired() {
	fx.t.Helper()
	sandbox.RequireNoError(fx.t, testbed.WaitUntil(func() error {
		if fx.detectDrift() == nil {
			return errors.New("no drift found")
		}
		return nil
	}))
	fx.fullSync()
	if differences, err := fx.verify(), fx.detectDrift(); len(differences) > 0 || err != nil {
		fx.t.Errorf("after the repair: %q, %v", differences, err)
	}
}

func (fx *fixture) setService(name string, clusterIP, loadBalancerIP netip.Addr, portCount int) {
	fx.t.Helper()
	s := &model.Service{Name: model.Name{Namespace: "ns", Name: name}, ClusterIPs: []netip.Addr{clusterIP}, ExternalLocal: true}
	if loadBalancerIP.IsValid() {
		s.LoadBalancerIPs = []netip.Addr{loadBalancerIP}
	}
	for i := range portCount {
		s.Ports = append(s.Ports, model.ServicePort{Name: strings.Repeat("p", i), Protocol: netutil.TCP, Port: uint16(80 + i)})
	}
	fx.update(model.Update{Services: model.Batch[model.Service]{Set: []*model.Service{s}}})
}

// The change moves a load-balancer IP, so the snapshots have as many rules and entries as the kernel.
func TestSnapshotOlderByOneChangeIsRepaired(t *testing.T) {
	fx := newFixture(t)
	snapshot, loadBalancerIP := filepath.Join(t.TempDir(), "snapshot"), loadBalancerAddr
	fx.setService("web", clusterIP, loadBalancerIP, 1)
	fx.update(model.Update{Slices: model.Batch[model.EndpointSlice]{Set: []*model.EndpointSlice{{
		Name: name, Service: name.Name, Ports: []model.SlicePort{{Protocol: netutil.TCP, Port: backendPort}},
		Endpoints: []model.Endpoint{{Addr: fx.blue.IP[testbed.IPv4], EndpointAttributes: &model.EndpointAttributes{Ready: true, Serving: true}}},
	}}}})
	fx.start()
	for save, restore := range map[string]string{"iptables-save": "iptables-restore", "ipset save": "ipset flush; ipset restore -exist"} {
		fx.runShell(save + " >" + snapshot)
		loadBalancerIP = loadBalancerIP.Next()
		fx.setService("web", clusterIP, loadBalancerIP, 1)
		sandbox.RequireNoError(t, fx.detectDrift())
		fx.runShell(restore + " <" + snapshot)
		fx.expectDriftRepaired()
		fx.expectBackend(fx.pod, testbed.To(testbed.TCP, loadBalancerIP, 80), fx.blue)
	}
}

// Servers that come after a flush, as in the rest of a full sync, must not hide it from the sample.
func TestFlushOfFewServersAmongManyIsNoticed(t *testing.T) {
	fx := newFixture(t)
	fx.setService("early", clusterIP, netip.Addr{}, 1)
	fx.start()
	fx.runShell("ipvsadm -C")
	fx.setService("late", clusterIP.Next(), netip.Addr{}, 300)
	if fx.detectDrift() == nil {
		t.Error("the first DetectDrift finds no drift")
	}
	fx.expectDriftRepaired()
}
