//go:build linux

package ipvs

import (
	"fmt"
	"net/netip"
	"os"
	"strings"
	"testing"
	"time"

	"sluice/internal/agent/sysctl"
	"sluice/internal/config"
	"sluice/internal/linux/lvs"
	"sluice/internal/linux/testbed"
	"sluice/internal/model"
	"sluice/internal/netutil"
	"sluice/internal/planner"
	"sluice/internal/planner/plannertest"
	"sluice/test/framework/sandbox"
)

func TestMain(m *testing.M) { os.Exit(sandbox.Main(m)) }

const (
	backendPort    = 8080
	requestTimeout = 10 * time.Second
)

var (
	clusterIP        = netip.MustParseAddr("10.96.0.1")
	loadBalancerAddr = netip.MustParseAddr("203.0.113.1")
	web              = testbed.To(testbed.TCP, clusterIP, 80)
	dns              = testbed.To(testbed.UDP, clusterIP, 53)
)

// fixture is a node with two backends and a client, and a data plane that the test drives.
type fixture struct {
	t                     *testing.T
	node                  *testbed.Node
	blue, green, pod, out *testbed.Host
	options               Options
	planner               *planner.Planner
	plane                 *DataPlane
}

func newFixture(t *testing.T) *fixture { return newFixtureWithFamilies(t, netutil.IPv4) }

func newFixtureWithFamilies(t *testing.T, families ...netutil.IPFamily) *fixture {
	sandbox.Require(t, "ipvs", lvs.Load())
	l := sandbox.New(t)
	l.AllowForIPVS()
	fx := &fixture{t: t, node: sandbox.Must(l.AddNode("node", testbed.NodeOptions{}))}
	fx.blue, fx.green, fx.pod = sandbox.Must(fx.node.AddPod("blue")), sandbox.Must(fx.node.AddPod("green")), sandbox.Must(fx.node.AddPod("pod"))
	fx.out = sandbox.Must(l.AddExternalHost("out", fx.node))
	for _, h := range []*testbed.Host{fx.blue, fx.green, fx.node.Host} {
		sandbox.Must(h.Serve(backendPort, testbed.TCP, testbed.UDP))
	}
	fx.runOnNode(func() error {
		return sysctl.Apply(&config.Config{Mode: config.IPVS, IPVS: config.IPVSOptions{StrictARP: true}}, sysctl.Groups{IPVS: true})
	})
	fx.options = Options{Scheduler: "rr", MasqueradeBit: 14, KubeProxyServers: func() ([]netutil.Key, error) { return nil, nil }}
	policy := plannertest.Policy()
	policy.Families, policy.Capabilities.HasLeastConnections = families, true
	fx.planner = planner.New(policy)
	fx.planner.HandleUpdate(plannertest.Start())
	fx.planner.HandleUpdate(model.Update{Host: &model.Host{Addrs: []netip.Addr{fx.node.IP[testbed.IPv4], fx.node.Gateway[testbed.IPv4], fx.node.IP[testbed.IPv6]}}})
	t.Cleanup(fx.stop)
	return fx
}

func (fx *fixture) runOnNode(f func() error) {
	fx.t.Helper()
	sandbox.RequireNoError(fx.t, fx.node.Do(f))
}

func (fx *fixture) stop() {
	if fx.plane != nil {
		sandbox.RequireNoError(fx.t, fx.plane.Close())
	}
}

// start is a new process's.
func (fx *fixture) start() {
	fx.t.Helper()
	fx.stop()
	fx.plane = New(fx.options)
	fx.fullSync()
}

func (fx *fixture) fullSync() {
	fx.t.Helper()
	fx.planner.ComputeDelta()
	fx.runOnNode(func() error {
		_, err := fx.plane.FullSync(fx.t.Context(), fx.planner.BuildPlan())
		return err
	})
}

func (fx *fixture) update(u model.Update) {
	fx.t.Helper()
	fx.planner.HandleUpdate(u)
	if fx.plane != nil {
		step := fx.planner.ComputeDelta()
		fx.runOnNode(func() error { return fx.plane.PartialSync(fx.t.Context(), &step.Change) })
	}
}

var name = model.Name{Namespace: "ns", Name: "web"}

// setWebService sets the one Service: TCP on port 80 and NodePort 30000, and UDP on port 53.
func (fx *fixture) setWebService(s model.Service) {
	fx.t.Helper()
	s.Name, s.ClusterIPs, s.LoadBalancerIPs = name, []netip.Addr{clusterIP}, []netip.Addr{loadBalancerAddr}
	s.Ports = []model.ServicePort{{Protocol: netutil.TCP, Port: 80, NodePort: 30000}, {Name: "dns", Protocol: netutil.UDP, Port: 53}}
	fx.update(model.Update{Services: model.Batch[model.Service]{Set: []*model.Service{&s}}})
}

func (fx *fixture) setEndpoints(hosts ...*testbed.Host) {
	fx.t.Helper()
	slice := &model.EndpointSlice{Name: name, Service: name.Name, Ports: []model.SlicePort{
		{Protocol: netutil.TCP, Port: backendPort}, {Name: "dns", Protocol: netutil.UDP, Port: backendPort},
	}}
	for _, h := range hosts {
		slice.Endpoints = append(slice.Endpoints, model.Endpoint{Addr: h.IP[testbed.IPv4], EndpointAttributes: &model.EndpointAttributes{Local: true, Ready: true, Serving: true}})
	}
	fx.update(model.Update{Slices: model.Batch[model.EndpointSlice]{Set: []*model.EndpointSlice{slice}}})
}

func (fx *fixture) runShell(script string) string {
	fx.t.Helper()
	out, err := fx.node.Run("sh", "-ec", script)
	sandbox.RequireNoError(fx.t, err)
	return strings.TrimSpace(out)
}

func (fx *fixture) expectOutput(script string, lines ...string) {
	fx.t.Helper()
	if got, expected := fx.runShell(script), strings.Join(lines, "\n"); got != expected {
		fx.t.Errorf("%s printed\n%s\nexpected\n%s", script, got, expected)
	}
}

func (fx *fixture) expectBackend(from *testbed.Host, to testbed.Target, expected *testbed.Host) {
	fx.t.Helper()
	if reply, err := from.Request(to, requestTimeout); err != nil || reply.Server != expected.Name {
		fx.t.Fatalf("%s to %s: got %v, %v; expected %s", from.Name, to, reply, err, expected.Name)
	}
}

func (fx *fixture) openConnection(to testbed.Target, expected *testbed.Host) (request func()) {
	conn := sandbox.Must(fx.pod.Dial(to, requestTimeout))
	fx.t.Cleanup(func() { _ = conn.Close() })
	request = func() {
		fx.t.Helper()
		if reply, err := conn.Request(requestTimeout); err != nil || reply.Server != expected.Name {
			fx.t.Fatalf("the connection to %s: got %v, %v; expected %s", to, reply, err, expected.Name)
		}
	}
	request()
	return request
}

func (fx *fixture) verify() (differences []string) {
	fx.t.Helper()
	fx.runOnNode(func() (err error) {
		differences, err = fx.plane.Verify(fx.t.Context(), fx.planner.BuildPlan())
		return err
	})
	return differences
}

func (fx *fixture) detectDrift() error {
	return fx.node.Do(func() error {
		if err := fx.plane.DetectDrift(fx.t.Context()); err != nil {
			return err
		}
		return fx.plane.CollectGarbage(fx.t.Context())
	})
}

func buildWeightsCommand(protocol string, to testbed.Target) string {
	return fmt.Sprintf(`ipvsadm -Sn | awk '$1 == "-a" && $2 == "%s" && $3 == "%s" {print $5, $8}' | sort`, protocol, to.Addr)
}
