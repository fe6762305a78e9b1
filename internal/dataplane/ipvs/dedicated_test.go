//go:build linux

package ipvs

import (
	"errors"
	"slices"
	"strings"
	"testing"
	"time"

	"sluice/internal/dataplane"
	"sluice/internal/linux/testbed"
	"sluice/internal/model"
	"sluice/internal/netutil"
)

const listDedicatedState = `ipvsadm -Sn | sed -n '/169\.254\.96/p'; ip route show table local root 169.254.96.0/20; ` +
	`iptables -t nat -S | sed -n '/IPVS-[ESVB]-/p'; ipset save SLUICE-DEDICATED | sed 1d`

func withAlgorithm(algorithm model.Algorithm) model.Service {
	return model.Service{Annotations: &model.Annotations{Present: []string{model.AlgorithmAnnotation}, Algorithm: algorithm}}
}

func withDNSRange(s model.Service) model.Service {
	s.Annotations = &model.Annotations{Present: []string{model.PortRangesAnnotation}, PortRanges: map[string]netutil.PortRange{"dns": {First: 53, Last: 50052}}}
	return s
}

func (fx *fixture) expectVerified() {
	fx.t.Helper()
	if differences, err := fx.verify(), fx.detectDrift(); len(differences) > 0 || err != nil {
		fx.t.Errorf("Verify finds %q, and DetectDrift %v", differences, err)
	}
}

// The table of mh is a function of the list of real servers, so equal lists show equal choices for all clients.
func TestDedicatedHashIsIndependentOfHistory(t *testing.T) {
	const listTables = `ipvsadm -Ln --nosort | awk '$1 == "->" && $2 ~ /:0$/ {print $2, $4}'`
	fx := newFixture(t)
	fx.setWebService(model.Service{})
	fx.setEndpoints(fx.green)
	fx.start()
	requests := []func(){fx.openConnection(web, fx.green)}
	fx.setWebService(withAlgorithm(model.ConsistentHash))
	requests = append(requests, fx.openConnection(web, fx.green), fx.openConnection(dns, fx.green))
	fx.setEndpoints(fx.green, fx.pod)
	fx.setEndpoints(fx.green, fx.blue)
	const serverCount = 6 // two ports at two addresses, and a NodePort at two
	fx.expectOutput(listTables, slices.Repeat([]string{"10.244.1.3:0 1", "10.244.1.2:0 1"}, serverCount)...)

	before := fx.runShell(listDedicatedState)
	fx.start()
	fx.expectOutput(listDedicatedState, before)
	fx.expectVerified()

	fx.setWebService(model.Service{})
	fx.expectOutput(listDedicatedState)
	fx.expectVerified()
	for _, request := range requests {
		request()
	}
}

func TestDedicatedRulesBridgeASchedulerChange(t *testing.T) {
	fx := newFixture(t)
	fx.setWebService(model.Service{})
	fx.setEndpoints(fx.blue, fx.green)
	fx.start()
	load := fx.pod.StartLoad(0, web)
	for range 2 {
		fx.setWebService(withAlgorithm(model.LeastConnections))
		fx.setWebService(model.Service{})
	}
	if counts := load.Stop(); len(counts.Failures) > 0 || counts.Total() == 0 {
		t.Errorf("%d requests, with the failures %v", counts.Total(), counts.Failures)
	}
	fx.expectOutput(listDedicatedState)
}

func TestDedicatedRangeIsCountedRepairedAndRemoved(t *testing.T) {
	fx := newFixture(t)
	inRange := testbed.To(testbed.UDP, clusterIP, backendPort)
	clients := []*testbed.Host{fx.pod, fx.node.Host, fx.out}
	fx.setWebService(withDNSRange(model.Service{}))
	fx.start()
	for _, client := range clients {
		if _, err := client.Request(inRange, requestTimeout); !errors.Is(err, testbed.ErrRefused) {
			t.Errorf("%s: got %v; expected a refusal", client.Name, err)
		}
	}
	fx.setEndpoints(fx.blue)
	fx.expectBackend(fx.pod, inRange, fx.blue)
	fx.setWebService(withDNSRange(model.Service{AffinityTimeout: time.Hour}))
	for _, client := range clients {
		fx.expectBackend(client, inRange, fx.blue)
	}
	fx.runOnNode(func() error {
		counters, err := fx.plane.ReadCounters(t.Context())
		expected := dataplane.Count{Key: netutil.Key{Addr: clusterIP, Port: 53, LastPort: 50052, Protocol: netutil.UDP}, Connections: 4, Rejections: 3}
		if !slices.Equal(counters.Counts, []dataplane.Count{expected}) {
			t.Errorf("got the counts %+v; expected %+v", counters.Counts, expected)
		}
		return err
	})

	for _, script := range []string{"iptables -t nat -D " + chainRanges + " 1", "iptables -t nat -F $(iptables -t nat -S | grep -om1 '" + kindBackends + ".*')"} {
		fx.runShell(script)
		fx.expectDriftRepaired()
	}
	fx.expectBackend(fx.pod, inRange, fx.blue)

	// The next process finds the range of a Service that was deleted meanwhile.
	fx.planner.HandleUpdate(model.Update{Services: model.Batch[model.Service]{Deleted: []model.Name{name}}})
	fx.planner.ComputeDelta()
	fx.stop()
	fx.plane = New(fx.options)
	fx.runOnNode(func() error {
		orphans, err := fx.plane.FullSync(t.Context(), fx.planner.BuildPlan())
		if !slices.Contains(orphans, netutil.Key{Addr: clusterIP, Port: 53, LastPort: 50052, Protocol: netutil.UDP}) {
			t.Errorf("got the orphans %v; expected the range", orphans)
		}
		return err
	})
	fx.expectOutput(listDedicatedState)
}

func TestMissingSchedulerFallsBack(t *testing.T) {
	fx := newFixture(t)
	fx.setEndpoints(fx.blue)
	fx.start()
	fx.plane.actual.schedulers["mh"] = false
	fx.setWebService(withAlgorithm(model.ConsistentHash))
	fx.expectBackend(fx.pod, web, fx.blue)
	if servers := fx.runShell("ipvsadm -Sn"); strings.Contains(servers, "-s mh") {
		t.Errorf("got the virtual servers\n%s", servers)
	}
}
