package planner_test

import (
	"net/netip"
	"slices"
	"testing"

	"pgregory.net/rapid"

	"sluice/internal/model"
	"sluice/internal/netutil"
	"sluice/internal/planner"
	"sluice/internal/planner/plannertest"
)

func TestEjectionKeepsItsLimits(t *testing.T) {
	plannertest.Check(t, 300, func(t *rapid.T) {
		config := plannertest.Policy()
		config.Failover = true
		with, without := planner.New(config), planner.New(config)
		for _, update := range rapid.SliceOfN(rapid.Custom(plannertest.Update), 5, 15).Draw(t, "history") {
			for _, p := range []*planner.Planner{with, without} {
				p.HandleUpdate(update)
				p.ComputeDelta()
			}
		}
		var dead []model.DeadBackend
		for _, backend := range listAllMembers(without) {
			if rapid.Bool().Draw(t, "dead") {
				dead = append(dead, model.DeadBackend{AddrPort: backend, PolicyExcluded: rapid.IntRange(0, 3).Draw(t, "doubt") > 0})
			}
		}
		with.HandleUpdate(model.Update{Dead: dead, DeadOwners: with.ListServiceNames()})
		with.ComputeDelta()
		for _, initial := range without.BuildPlan().Frontends {
			checkEjection(t, initial.New, with.GetFrontend(initial.Key()), dead)
		}
		with.HandleUpdate(model.Update{Dead: []model.DeadBackend{}})
		with.ComputeDelta()
		for _, initial := range without.BuildPlan().Frontends {
			if f := with.GetFrontend(initial.Key()); f.Ejected != nil || !slices.Equal(f.ListBackends(), initial.New.ListBackends()) {
				t.Fatalf("%s is not restored: %v", f.Key, f.ListBackends())
			}
		}
	})
}

func listAllMembers(p *planner.Planner) (all []netip.AddrPort) {
	for _, t := range p.BuildPlan().Frontends {
		all = append(all, t.New.ListBackends()...)
	}
	slices.SortFunc(all, netip.AddrPort.Compare)
	return slices.Compact(all)
}

func checkEjection(t *rapid.T, before, after *model.Frontend, dead []model.DeadBackend) {
	for client, action := range after.Actions {
		was := before.Actions[client]
		if action.Verdict != was.Verdict || action.Masquerade != was.Masquerade {
			t.Fatalf("%s: the route became %v from %v", after.Key, action, was)
		}
		for _, backend := range action.Backends.ListAddrs() {
			if !was.Backends.Contains(backend) {
				t.Fatalf("%s gained %s, against its traffic policy", after.Key, backend)
			}
		}
		for _, backend := range was.Backends.ListAddrs() {
			isConfirmed := slices.ContainsFunc(dead, func(d model.DeadBackend) bool {
				return d.PolicyExcluded && (d.AddrPort == backend || !after.Failover && d.Addr() == backend.Addr())
			})
			if !action.Backends.Contains(backend) && !isConfirmed {
				t.Fatalf("%s lost %s", after.Key, backend)
			}
		}
	}
}

func TestAtMostHalfAreEjectedAndNoneIfAllLookDead(t *testing.T) {
	for _, c := range []struct{ backends, confirmed, unconfirmed, expected int }{
		{1, 1, 0, 1}, {2, 1, 0, 1}, {2, 1, 1, 2}, {3, 1, 0, 2}, {3, 2, 0, 2}, {3, 3, 0, 3}, {4, 3, 0, 2}, {4, 0, 2, 4}, {5, 1, 3, 4},
	} {
		name, key := model.Name{Namespace: "ns", Name: "web"}, netutil.Key{Addr: netip.MustParseAddr("10.96.0.1"), Port: 80, Protocol: netutil.TCP}
		slice := &model.EndpointSlice{Name: name, Service: name.Name, Ports: []model.SlicePort{{Protocol: netutil.TCP, Port: 8080}}}
		update := plannertest.Start()
		for i := range c.backends {
			addr := netip.AddrFrom4([4]byte{10, 244, 1, byte(i + 1)})
			slice.Endpoints = append(slice.Endpoints, model.Endpoint{Addr: addr, EndpointAttributes: &model.EndpointAttributes{Ready: true}})
			if i < c.confirmed+c.unconfirmed {
				update.Dead = append(update.Dead, model.DeadBackend{AddrPort: netip.AddrPortFrom(addr, 8080), PolicyExcluded: i < c.confirmed})
			}
		}
		update.Slices.Set = []*model.EndpointSlice{slice}
		update.Services.Set = []*model.Service{{
			Name: name, ClusterIPs: []netip.Addr{key.Addr}, Ports: []model.ServicePort{{Protocol: netutil.TCP, Port: 80}},
			Annotations: &model.Annotations{Present: []string{model.FailoverAnnotation}, Failover: true},
		}}
		p := planner.New(plannertest.Policy())
		p.HandleUpdate(update)
		p.ComputeDelta()
		if got := len(p.GetFrontend(key).Actions[model.FromPod].Backends); got != c.expected {
			t.Errorf("%+v: %d backends are left", c, got)
		}
	}
}
