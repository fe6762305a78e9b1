package reconciler

import (
	"context"
	"errors"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"sluice/internal/agent/healthcheck"
	"sluice/internal/dataplane"
	"sluice/internal/dataplane/registry"
	"sluice/internal/linux/testbed"
	"sluice/internal/model"
	"sluice/internal/netutil"
	"sluice/internal/observability/metrics"
	"sluice/internal/planner"
	"sluice/test/framework/sandbox"
)

// fakePlane stands for faults that a real kernel cannot be made to have on demand.
type fakePlane struct {
	dataplane.DataPlane
	checkHangs, fullSyncFails atomic.Bool
}

func (p *fakePlane) FullSync(context.Context, *model.Plan) ([]netutil.Key, error) {
	if p.fullSyncFails.Load() {
		return nil, errors.New("unavailable")
	}
	return nil, nil
}

func (p *fakePlane) DetectDrift(ctx context.Context) error {
	for p.checkHangs.Load() && ctx.Err() == nil {
		time.Sleep(time.Millisecond)
	}
	return nil
}

func (*fakePlane) PartialSync(context.Context, *model.Change) error { return nil }
func (*fakePlane) GetFeatures() dataplane.Features                  { return dataplane.Features{} }
func (*fakePlane) CollectGarbage(context.Context) error             { return nil }

// startReconciler runs a Reconciler that has received empty lists, and returns its input.
func startReconciler(t *testing.T, main *fakePlane, auxiliaries ...registry.Plane) (*Reconciler, chan<- *model.Update) {
	const syncPeriod = 50 * time.Millisecond
	families := []netutil.IPFamily{netutil.IPv4}
	r := New(Options{
		Policy: planner.Config{Families: families}, Main: registry.Plane{DataPlane: main}, Auxiliaries: auxiliaries, SyncPeriod: syncPeriod,
		Status: &Status{}, Health: healthcheck.NewTracker(families, 2*syncPeriod), Metrics: metrics.New(),
	})
	received := make(chan *model.Update, 1)
	received <- &model.Update{
		Services: model.Batch[model.Service]{IsSnapshot: true}, Slices: model.Batch[model.EndpointSlice]{IsSnapshot: true}, Node: &model.Node{}, Host: &model.Host{},
	}
	r.AllowWrites()
	var running sync.WaitGroup
	running.Go(func() {
		r.Run(t.Context(), received, Hooks{
			OnUpdates: func(*planner.Planner) {}, OnChange: func(*planner.Planner, *model.Change) {}, OnFullPlan: func() {},
			MayRepair: func(context.Context) bool { return true }, OnRepaired: func() {},
		})
	})
	t.Cleanup(running.Wait)
	return r, received
}

func waitUntil(t *testing.T, description string, condition func() bool) {
	t.Helper()
	sandbox.RequireNoError(t, testbed.WaitUntil(func() error {
		if !condition() {
			return errors.New("timed out waiting until " + description)
		}
		return nil
	}))
}

func TestHungLoopIsUnhealthy(t *testing.T) {
	sandbox.Isolated(t, func(t *testing.T) {
		main := &fakePlane{}
		r, received := startReconciler(t, main)
		isUnhealthy := func() bool { return !r.options.Health.IsHealthy() }
		waitUntil(t, "the first sync", r.options.Health.IsHealthy)

		main.checkHangs.Store(true)
		waitUntil(t, "a hung check fails health", isUnhealthy)
		main.checkHangs.Store(false)
		waitUntil(t, "health recovers", r.options.Health.IsHealthy)

		r.requests <- func() { <-t.Context().Done() }
		received <- &model.Update{}
		waitUntil(t, "an update behind a hung request fails health", isUnhealthy)
	})
}

func TestFailedAuxiliaryIsReportedAndRetried(t *testing.T) {
	sandbox.Isolated(t, func(t *testing.T) {
		firewall := &fakePlane{}
		firewall.fullSyncFails.Store(true)
		r, _ := startReconciler(t, &fakePlane{}, registry.Plane{Name: "firewall", DataPlane: firewall})
		waitUntil(t, "status has the failure", func() bool { return r.options.Status.GetProgress().Failures["firewall"].Message == "unavailable" })
		firewall.fullSyncFails.Store(false)
		waitUntil(t, "a retry succeeds", func() bool { return len(r.options.Status.GetProgress().Failures) == 0 })
	})
}
