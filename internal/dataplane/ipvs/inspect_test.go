//go:build linux

package ipvs

import (
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"strings"
	"testing"

	"pgregory.net/rapid"

	"sluice/internal/dataplane"
	"sluice/internal/linux/testbed"
	"sluice/internal/model"
	"sluice/internal/netutil"
	"sluice/internal/planner"
	"sluice/internal/planner/plannertest"
	"sluice/test/framework/sandbox"
)

// formatExpectedServers formats the ordinary virtual servers that a plan calls for, as ipvsadm does.
func formatExpectedServers(p *model.Plan) (lines []string) {
	servers := map[netutil.Key]*model.Frontend{}
	for _, t := range p.Frontends {
		if key := t.New.Key; !key.IsNodePort() {
			servers[key] = t.New
			continue
		}
		for _, addr := range p.NodePortAddrs.Added {
			if key := (netutil.Key{Addr: addr, Port: t.New.Port, Protocol: t.New.Protocol}); key.Family() == t.New.Family() && servers[key] == nil {
				servers[key] = t.New
			}
		}
	}
	for key, f := range servers {
		if isAlwaysDedicated(f) {
			continue
		}
		flag := map[netutil.Protocol]string{netutil.TCP: "-t", netutil.UDP: "-u", netutil.SCTP: "--sctp-service"}[key.Protocol]
		server, persistence := fmt.Sprint(flag, " ", netip.AddrPortFrom(key.Addr, key.Port)), ""
		if f.AffinityTimeout > 0 {
			persistence = fmt.Sprint(" -p ", f.AffinityTimeout.Seconds())
		}
		scheduler := "rr"
		if f.Actions[model.FromNode].Backends.IsWeighted() || f.Actions[model.FromOutside].Backends.IsWeighted() {
			scheduler = "wrr"
		}
		lines = append(lines, "-A "+server+" -s "+scheduler+persistence)
		for _, backend := range reduceWeights(f.Actions[model.FromOutside].Backends, scheduler) {
			lines = append(lines, fmt.Sprintf("-a %s -r %s -m -w %d", server, backend.AddrPort, backend.Weight))
		}
	}
	slices.Sort(lines)
	return lines
}

func TestReadingSurvivesAListThatMissesAndRepeats(t *testing.T) {
	fx := newFixture(t)
	fx.runShell("ipvsadm -A -t 10.96.0.1:80; ipvsadm -A -t 10.96.0.2:80")
	d, found := &DataPlane{}, kernelState{servers: map[netutil.Key]*server{}, serversAt: map[netip.Addr]int{}}
	defer d.conn.Close()
	own := keySet{}
	for _, addr := range []string{"10.96.0.1", "10.96.0.2", "10.96.0.3"} {
		own.add(netutil.Key{Addr: netip.MustParseAddr(addr), Port: 80, Protocol: netutil.TCP})
	}
	fx.runOnNode(func() error {
		listed := sandbox.Must(d.conn.Servers())
		listed[1] = listed[0]
		return d.readServers(&found, own, listed)
	})
	if got := fmt.Sprint(len(found.servers), found.serversAt); got != "2 map[10.96.0.1:1 10.96.0.2:1]" {
		t.Errorf("got %s", got)
	}
}

func TestChangesLeaveWhatThePlanSays(t *testing.T) {
	fx := newFixture(t)
	fx.runShell("for n in 1 2 3 4; do ip addr add 192.0.2.$n/32 dev lo; ip addr add 2001:db8::$n/128 dev lo nodad; done")
	plannertest.Check(t, 3, func(t *rapid.T) {
		fx.planner = planner.New(plannertest.Policy())
		fx.planner.HandleUpdate(plannertest.Start())
		fx.planner.HandleUpdate(plannertest.Update(t))
		fx.start() // on what the round before left
		for range 25 {
			fx.update(plannertest.Update(t))
		}
		got := slices.DeleteFunc(strings.Split(fx.runShell("ipvsadm -Sn"), "\n"), func(line string) bool {
			return line == "" || strings.Contains(line, " 169.254.") || strings.Contains(line, "[fd51:1ce:85::")
		})
		slices.Sort(got)
		if !slices.Equal(got, formatExpectedServers(fx.planner.BuildPlan())) {
			t.Fatalf("the kernel has\n%s\nexpected\n%s", strings.Join(got, "\n"), strings.Join(formatExpectedServers(fx.planner.BuildPlan()), "\n"))
		}
		if differences, err := fx.verify(), fx.detectDrift(); len(differences) > 0 || err != nil {
			t.Fatal(differences, err)
		}
	})
}

func TestVerifyFindsEachDrift(t *testing.T) {
	fx := newFixture(t)
	fx.setWebService(model.Service{ExternalLocal: true, HasSourceRanges: true, SourceRanges: []netip.Prefix{netip.MustParsePrefix("192.0.2.96/27")}})
	fx.setEndpoints(fx.blue)
	fx.start()
	frontend := fx.plane.desired.findFrontend(netutil.Key{Addr: loadBalancerAddr, Port: 80, Protocol: netutil.TCP})
	// Each is one difference, and each of the first kind concerns the frontend.
	for _, group := range []struct {
		local   bool
		scripts []string
	}{{true, []string{
		"ipvsadm -D -t 203.0.113.1:80",
		"ipvsadm -E -t 203.0.113.1:80 -s rr -p 5",
		"ipvsadm -d -t 203.0.113.1:80 -r 10.244.1.2:8080",
		"ipvsadm -e -t 203.0.113.1:80 -r 10.244.1.2:8080 -m -w 0",
		"ipvsadm -a -t 203.0.113.1:80 -r 10.244.1.9:8080 -m -w 3",
		"ipset del SLUICE-SOURCES 203.0.113.1,tcp:80,192.0.2.96/27",
		"ipset add SLUICE-MASQ-POD 203.0.113.1,tcp:80",
		"ip route del local 203.0.113.1 table local",
	}}, {false, []string{
		"ipset del SLUICE-CLUSTER-IPS 10.96.0.1",
		"ipset add SLUICE-RANGES 10.0.0.0/8",
		"iptables -t nat -D SLUICE-IPVS-DETOURS 1",
		"iptables -D SLUICE-IPVS-GUARD 3",
		"iptables -t nat -D OUTPUT -j SLUICE-IPVS",
	}}} {
		for _, script := range group.scripts {
			fx.runShell(script)
			if differences := fx.verify(); len(differences) != 1 {
				t.Errorf("after %s, Verify finds %q", script, differences)
			}
			fx.runOnNode(func() error {
				differences, err := fx.plane.VerifyFrontend(t.Context(), frontend)
				if group.local && len(differences) != 1 {
					t.Errorf("after %s, VerifyFrontend finds %q", script, differences)
				}
				return err
			})
			if fx.detectDrift() == nil {
				t.Errorf("after %s, DetectDrift finds nothing", script)
			}
			fx.fullSync()
		}
	}
	if differences := fx.verify(); len(differences) > 0 {
		t.Errorf("after the repairs, Verify finds %q", differences)
	}
}

func TestCountersCountEachConnectionOnce(t *testing.T) {
	fx := newFixture(t)
	fx.setWebService(model.Service{ExternalLocal: true})
	fx.start()
	outer, nodePort := testbed.To(testbed.TCP, loadBalancerAddr, 80), testbed.To(testbed.TCP, fx.node.IP[testbed.IPv4], 30000)
	clients := []*testbed.Host{fx.pod, fx.node.Host, fx.out}
	for _, client := range clients {
		if _, err := client.Request(outer, requestTimeout); !errors.Is(err, testbed.ErrRefused) {
			t.Fatalf("%s: got %v", client.Name, err)
		}
	}
	for _, backend := range []*testbed.Host{fx.blue, fx.green} {
		fx.setEndpoints(backend)
		for _, client := range clients {
			fx.expectBackend(client, outer, backend)
			fx.expectBackend(client, nodePort, backend)
		}
		fx.expectBackend(fx.pod, dns, backend)
	}
	fx.setEndpoints()
	expected := map[string]string{"203.0.113.1:80/tcp": "6 3", "0.0.0.0:30000/tcp": "6 0", "10.96.0.1:53/udp": "2 0"}
	sandbox.RequireNoError(t, testbed.WaitUntil(func() error {
		var traffic dataplane.Counters
		fx.runOnNode(func() (err error) {
			traffic, err = fx.plane.ReadCounters(t.Context())
			return err
		})
		got := map[string]string{}
		for _, c := range traffic.Counts {
			got[c.Key.String()] = fmt.Sprint(c.Connections, c.Rejections)
		}
		if !maps.Equal(got, expected) {
			return fmt.Errorf("connections and rejections are %v, expected %v", got, expected)
		}
		return nil
	}))
}
