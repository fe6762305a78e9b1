package query

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"testing"

	"sluice/internal/admin/api"
	"sluice/internal/model"
	"sluice/internal/netutil"
	"sluice/internal/planner/plannertest"
)

func TestExplainOfALargeServiceIsBoundedAndCancellable(t *testing.T) {
	const portCount = 10_000
	name := model.Name{Namespace: "ns", Name: "web"}
	service := &model.Service{Name: name, ClusterIPs: []netip.Addr{netip.MustParseAddr("10.96.0.1")}}
	slice := &model.EndpointSlice{Name: name, Service: name.Name}
	for i := range uint16(portCount) {
		service.Ports = append(service.Ports, model.ServicePort{Name: fmt.Sprint("p", i), Protocol: netutil.TCP, Port: 1 + i})
		slice.Ports = append(slice.Ports, model.SlicePort{Name: fmt.Sprint("other", i), Protocol: netutil.TCP, Port: 1 + i})
	}
	update := plannertest.Start()
	update.Services.Set, update.Slices.Set = []*model.Service{service}, []*model.EndpointSlice{slice}
	node, checkCount := Offline(plannertest.Policy(), update, nil), 0
	node.Check = func(context.Context, netutil.Key) api.Kernel { checkCount++; return api.Kernel{Agrees: true} }

	explanation, err := node.Explain(t.Context(), api.ExplainRequest{Target: "ns/web"})
	if err != nil || len(explanation.Frontends) != portCount || checkCount != maxKernelChecks {
		t.Fatalf("error %v after %d kernel checks", err, checkCount)
	}
	if sentence := explanation.Frontends[0].Treatments[0].Sentences[0]; len(sentence) > 1000 {
		t.Errorf("a sentence has %d bytes", len(sentence))
	}

	ctx, cancel := context.WithCancel(t.Context())
	node.Check = func(context.Context, netutil.Key) api.Kernel { cancel(); return api.Kernel{} }
	if _, err := node.Explain(ctx, api.ExplainRequest{Target: "ns/web"}); !errors.Is(err, context.Canceled) {
		t.Errorf("error is %v, expected a cancellation", err)
	}
}
