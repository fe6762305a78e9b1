package query

import (
	"cmp"
	"maps"
	"net/netip"
	"slices"
	"strings"
	"testing"
	"time"

	"pgregory.net/rapid"

	"sluice/internal/admin/api"
	"sluice/internal/model"
	"sluice/internal/netutil"
	"sluice/internal/planner/plannertest"
)

// diagnoseWith returns the verdict on a Service that has one backend for each of backends.
func diagnoseWith(t *testing.T, protocol netutil.Protocol, backends []backendEvidence, frontendProbe api.ProbeResult) api.Finding {
	name, clusterIP := model.Name{Namespace: "ns", Name: "web"}, netip.MustParseAddr("10.96.0.1")
	slice := &model.EndpointSlice{Name: name, Service: name.Name, Ports: []model.SlicePort{{Protocol: protocol, Port: 8080}}}
	found := &evidence{
		backends: map[backendKey]*backendEvidence{}, frontendProbes: map[netutil.Key]api.ProbeResult{{Addr: clusterIP, Port: 80, Protocol: protocol}: frontendProbe},
	}
	for i := range backends {
		addr := netip.AddrFrom4([4]byte{10, 244, 0, byte(1 + i)})
		slice.Endpoints = append(slice.Endpoints, model.Endpoint{Addr: addr, EndpointAttributes: &model.EndpointAttributes{Ready: true, Serving: true}})
		found.backends[backendKey{Address: netip.AddrPortFrom(addr, 8080), Protocol: protocol}] = &backends[i]
	}
	update := plannertest.Start()
	update.Slices.Set = []*model.EndpointSlice{slice}
	update.Services.Set = []*model.Service{{Name: name, ClusterIPs: []netip.Addr{clusterIP}, Ports: []model.ServicePort{{Protocol: protocol, Port: 80}}}}
	q, s := Offline(plannertest.Policy(), update, nil), &explainContext{}
	if err := q.readContext(target{service: api.Filter(name)}, s); err != nil {
		t.Fatal(err)
	}
	frontends := []api.FrontendExplanation{q.explainFrontend(t.Context(), s, s.claims[0])}
	return (&diagnosis{explainContext: s, evidence: found, frontends: frontends}).listFindings()[0]
}

func TestVerdictClaimsNoMoreThanTheEvidence(t *testing.T) {
	var untested backendEvidence
	observed := func(counts api.ObservedConnections) backendEvidence {
		return backendEvidence{ObservedConnections: counts, unansweredIdleTime: time.Second}
	}
	refusing, silent, answered := observed(api.ObservedConnections{Refused: 1}), observed(api.ObservedConnections{Unanswered: 1}), observed(api.ObservedConnections{Answered: 1})
	accepting, rejectsClients, dropsClients := backendEvidence{probe: api.ProbeAnswered}, refusing, silent
	rejectsClients.probe, dropsClients.probe = api.ProbeAnswered, api.ProbeAnswered
	for _, c := range []struct {
		protocol      netutil.Protocol
		backends      []backendEvidence
		frontendProbe api.ProbeResult
		cause         api.Cause
		text          string
	}{
		{netutil.TCP, []backendEvidence{untested, untested}, "", api.CauseNotTested, "no backend was tested"},
		{netutil.TCP, []backendEvidence{answered, untested}, "", api.CauseNotTested, "1 of 2 backends answered earlier ones, but no backend was tested now"},
		{netutil.TCP, []backendEvidence{accepting, untested}, api.ProbeAnswered, api.CauseNotTested, "1 of 2 backends answered a probe"},
		{netutil.TCP, []backendEvidence{accepting, accepting}, api.ProbeAnswered, api.CauseNone, "all 2 backends answered a probe"},
		{netutil.TCP, []backendEvidence{accepting}, api.ProbeTimedOut, api.CauseFrontendFails, "though no backend does"},
		{netutil.TCP, []backendEvidence{refusing, untested}, "", api.CauseAllRefuse, "1 of 2 backends: spec.ports[0].targetPort (8080) is wrong, or the pods do not listen"},
		{netutil.TCP, []backendEvidence{answered, refusing}, "", api.CauseSomeRefuse, "does not listen on 10.244.0.2:8080"},
		{netutil.TCP, []backendEvidence{rejectsClients}, "", api.CauseSomeRefuse, "rejects some clients"},
		{netutil.TCP, []backendEvidence{silent, answered}, "", api.CauseUnanswered, "or the pods or their nodes are down"},
		{netutil.TCP, []backendEvidence{dropsClients}, "", api.CauseUnanswered, "or the pods are overloaded"},
		{netutil.UDP, []backendEvidence{silent}, "", api.CauseNoUDPReply, "the protocol has none"},
		{netutil.UDP, []backendEvidence{{probe: api.ProbeNoReply}}, api.ProbeNoReply, api.CauseNotTested, "no backend was tested"},
		{netutil.UDP, []backendEvidence{{probe: api.ProbeRefused}}, api.ProbeRefused, api.CauseAllRefuse, "targetPort (8080)"},
	} {
		if verdict := diagnoseWith(t, c.protocol, c.backends, c.frontendProbe); verdict.Cause != c.cause || !strings.Contains(verdict.Summary, c.text) {
			t.Errorf("%s with %+v: the verdict is %+v, expected %s with %q", c.protocol, c.backends, verdict, c.cause, c.text)
		}
	}
}

func TestSelectLargestHasTheLargestCounts(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		counts, limit := rapid.MapOf(rapid.Int(), rapid.IntRange(0, 9)).Draw(t, "counts"), rapid.IntRange(1, 5).Draw(t, "limit")
		expected := slices.SortedFunc(maps.Values(counts), func(a, b int) int { return b - a })[:min(limit, len(counts))]
		var actual []int
		for _, key := range selectLargest(counts, limit, cmp.Compare) {
			actual = append(actual, counts[key])
		}
		if !slices.Equal(actual, expected) {
			t.Fatalf("selected the counts %v, expected %v", actual, expected)
		}
	})
}
