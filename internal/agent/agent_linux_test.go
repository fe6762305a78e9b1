package agent

import (
	"context"
	"errors"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"sluice/internal/agent/healthcheck"
	"sluice/internal/agent/reconciler"
	"sluice/internal/config"
	"sluice/internal/dataplane"
	"sluice/internal/dataplane/registry"
	"sluice/internal/linux/testbed"
	"sluice/internal/model"
	"sluice/internal/netutil"
	"sluice/internal/observability/metrics"
	"sluice/internal/source/manifest"
	"sluice/internal/source/nodeaddress"
	"sluice/test/framework/sandbox"
)

// fakePlane has the faults and delays that a real kernel cannot be made to have on demand.
type fakePlane struct {
	dataplane.DataPlane
	fullSyncErr error
	drained     chan struct{}
	removed     atomic.Bool
}

func (p *fakePlane) GetFeatures() dataplane.Features { return dataplane.Features{Drainer: p} }
func (p *fakePlane) Remove(context.Context) error    { p.removed.Store(true); return nil }
func (*fakePlane) Close() error                      { return nil }

func (p *fakePlane) FullSync(context.Context, *model.Plan) ([]netutil.Key, error) {
	return nil, p.fullSyncErr
}

func (p *fakePlane) Drain(ctx context.Context) error {
	select {
	case <-ctx.Done():
	case <-p.drained:
	}
	return ctx.Err()
}

// startAgent runs the reconciler of an unprivileged agent that has received empty lists.
func startAgent(t *testing.T, selection *registry.Selection) *agent {
	cfg := &config.Config{SyncPeriod: time.Hour, Userspace: config.UserspaceOptions{ListenOnly: true}}
	selection.Main, selection.Families = registry.Plane{DataPlane: &fakePlane{}}, []netutil.IPFamily{netutil.IPv4}
	a := &agent{
		cfg: cfg, selection: selection, ownership: &nodeOwnership{}, metrics: metrics.New(), source: manifest.New("unused", "node", ""),
		health: healthcheck.NewTracker(selection.Families, 2*cfg.SyncPeriod),
	}
	a.createComponents(func(model.Update) {}, nil)
	received := make(chan *model.Update, reconciler.MaxQueuedUpdates)
	received <- &model.Update{
		Services: model.Batch[model.Service]{IsSnapshot: true}, Slices: model.Batch[model.EndpointSlice]{IsSnapshot: true}, Node: &model.Node{}, Host: &model.Host{},
	}
	a.reconciler.AllowWrites()
	a.tasks.Go(func() { a.reconciler.Run(t.Context(), received, a.buildHooks(nodeaddress.NewWatcher())) })
	t.Cleanup(a.tasks.Wait)
	return a
}

func TestFailedAuxiliaryFailsReadiness(t *testing.T) {
	sandbox.Isolated(t, func(t *testing.T) {
		firewall := registry.Plane{Name: "firewall", DataPlane: &fakePlane{fullSyncErr: errors.New("unavailable")}}
		a := startAgent(t, &registry.Selection{Auxiliaries: []registry.Plane{firewall}})
		<-a.reconciler.GetFirstSyncs()[1]
		if err := a.checkReady(); err == nil || !strings.Contains(err.Error(), "writing firewall failed: unavailable") {
			t.Errorf("checkReady() = %v, expected the firewall's failure", err)
		}
	})
}

func TestDrainsRunInParallel(t *testing.T) {
	sandbox.Isolated(t, func(t *testing.T) {
		endless, finished := &fakePlane{}, &fakePlane{drained: make(chan struct{})}
		close(finished.drained)
		a := startAgent(t, &registry.Selection{Inactive: []registry.Plane{{DataPlane: endless}, {DataPlane: finished}}})
		a.migrator.cleanupPreviousProxies(t.Context())
		sandbox.RequireNoError(t, testbed.WaitUntil(func() error {
			if !finished.removed.Load() {
				return errors.New("the second mode has not been removed")
			}
			return nil
		}))
		if endless.removed.Load() {
			t.Error("a mode was removed before its drain had ended")
		}
	})
}
