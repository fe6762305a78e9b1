//go:build linux

package commands

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"regexp"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"

	"sluice/internal/admin/api"
	"sluice/test/framework/sandbox"
)

const (
	nodeCount   = 500
	concurrency = 10
)

// newSimulatedAgent returns a pod whose status and explain commands print fixed responses.
func (e *testEnv) newSimulatedAgent(status api.Status, verdict api.Finding) podHandler {
	return func(_ context.Context, request execRequest) (int, error) {
		e.kubelet.addActive(1)
		defer e.kubelet.addActive(-1)
		time.Sleep(20 * time.Millisecond) // so that commands overlap
		if request.command[1] == "explain" {
			return 0, json.NewEncoder(request.stdout).Encode(api.Explanation{Findings: []api.Finding{verdict}})
		}
		return map[bool]int{true: 0, false: 1}[status.IsHealthy()], json.NewEncoder(request.stdout).Encode(status)
	}
}

// addFleet adds nodeCount nodes. The last 12 have a fault each. Those that do not hang form the pool "mixed", with 7 healthy ones.
func (e *testEnv) addFleet(t *testing.T) {
	healthy, forwarded := api.Status{Version: "v1.2.3", Mode: "nftables", Ready: true}, api.Finding{Cause: api.CauseNotTested, Summary: "Forwarded."}
	stale := healthy
	stale.Freshness = api.Freshness{DataAgeSeconds: 600, SourceFaults: []api.ErrorStatus{{Message: "connection refused\x1b[2J"}}}
	stale.LastRepair.Time, stale.Ejections = time.Now().Add(-3*time.Hour), make([]api.Ejection, 2)
	hangs := func(ctx context.Context, _ execRequest) (int, error) { <-ctx.Done(); return 0, nil }
	special := map[int]podHandler{
		488: e.newSimulatedAgent(stale, api.Finding{Cause: api.CauseNoLocalEndpoints, Summary: "Dropped."}),
		489: nil, 490: nil, 491: nil, 492: hangs, 493: hangs, 494: hangs,
		495: func(context.Context, execRequest) (int, error) {
			return 0, errors.New(`exec: "sluice": executable file not found in $PATH`)
		},
		496: func(_ context.Context, request execRequest) (int, error) {
			_, err := fmt.Fprintln(request.stderr, "sluice: no agent answers")
			return 2, err
		},
		497: func(_ context.Context, request execRequest) (int, error) {
			_, err := fmt.Fprintln(request.stdout, "garbage")
			return 0, err
		},
	}
	var creations errgroup.Group
	creations.SetLimit(16)
	for i := range nodeCount {
		name, pool, phase := fmt.Sprintf("node-%03d", i), "plain", "Running"
		if i > 480 && (i < 489 || i > 494) {
			pool = "mixed"
		}
		if otherPhase, found := map[int]string{498: "Pending", 499: ""}[i]; found {
			phase = otherPhase
		}
		handler, isSpecial := special[i]
		if !isSpecial {
			handler = e.newSimulatedAgent(healthy, forwarded)
		}
		e.kubelet.setHandler("sluice-"+name, handler)
		creations.Go(func() error { return e.addNode(name, pool, phase) })
	}
	sandbox.RequireNoError(t, creations.Wait())
}

func (e *testEnv) testFleet(t *testing.T) {
	e.addFleet(t)
	output := e.checkPlugin(t, fmt.Sprint("status --node-timeout=8s --concurrency=", concurrency), 1, `^NODE STATUS .*
node-488 Unhealthy nftables v1.2.3 10m 3h\w* ago 2 0 the source is failing: connection refused[^\x1b]*?
(node-4(89|9[0-4]) Unknown .* no response within 8s
){6}node-495 Unknown .* has no sluice program
node-496 Unknown .* no agent answers
node-497 Unknown .* is not JSON
node-498 Unknown .* is Pending
node-499 Unknown .* has no agent pod
node-000 Healthy `)
	if count := len(regexp.MustCompile(` Healthy `).FindAllString(output, -1)); count != 489 {
		t.Errorf("%d nodes are healthy, expected 488 simulated ones and the real one", count)
	}
	if peak := e.kubelet.addActive(0); peak < 2 || peak > concurrency {
		t.Errorf("%d commands ran at once, expected from 2 to %d", peak, concurrency)
	}
	e.checkPlugin(t, "explain web -l pool=mixed", 1, `^Dropped.
 On 1 of 13 nodes: node-488
(No verdict: .*
 On 1 of 13 nodes: node-49[5-9]
){5}Forwarded.
 On 7 of 13 nodes: node-481, .* and 2 more
$`)
}
