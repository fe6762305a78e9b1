package admin

import (
	"context"
	"net/http"
	"net/http/httptest"
	"net/netip"
	"path/filepath"
	"reflect"
	"testing"

	"sluice/internal/admin/api"
)

// fakeAgent returns fixed responses, and records the last ExplainRequest.
type fakeAgent struct {
	Agent
	ports   []api.Port
	request api.ExplainRequest
}

func (a *fakeAgent) Endpoints(context.Context, api.Filter) ([]api.Port, error) { return a.ports, nil }

func (a *fakeAgent) Explain(_ context.Context, request api.ExplainRequest) (*api.Explanation, error) {
	a.request = request
	return &api.Explanation{}, nil
}

func TestAddressesSurviveTheSocket(t *testing.T) {
	agent := &fakeAgent{ports: []api.Port{
		{Name: "web", Endpoints: []api.Endpoint{{Address: netip.MustParseAddrPort("[fd00::1]:80"), Local: true}}},
		{Name: "empty", Endpoints: []api.Endpoint{}},
	}}
	path := filepath.Join(t.TempDir(), "s")
	listener, err := Listen(path)
	if err != nil {
		t.Fatal(err)
	}
	server := &httptest.Server{Listener: listener, Config: &http.Server{Handler: Handler(agent)}}
	server.Start()
	defer server.Close()

	client := NewClient(path)
	if ports, err := client.Endpoints(t.Context(), api.Filter{}); err != nil || !reflect.DeepEqual(ports, agent.ports) {
		t.Errorf("Endpoints returned %+v, %v; expected %+v", ports, err, agent.ports)
	}
	for _, request := range []api.ExplainRequest{{Target: "a/b", From: netip.MustParseAddr("10.0.0.1")}, {Target: "a/b"}} {
		if _, err := client.Explain(t.Context(), request); err != nil || agent.request != request {
			t.Errorf("the agent received %+v, %v; expected %+v", agent.request, err, request)
		}
	}
}
