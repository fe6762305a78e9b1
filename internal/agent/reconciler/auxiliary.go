package reconciler

import (
	"context"
	"sync"
	"time"

	"sluice/internal/async"
	"sluice/internal/model"
)

// maxQueuedChanges is how many changes may wait for an auxiliary data plane before it gets a full sync instead.
const maxQueuedChanges = 1024

// auxiliaryDataPlane runs a secondary data plane on its own goroutine, so that a slow
// program or a held lock never delays the main one.
type auxiliaryDataPlane struct {
	*dataPlaneSyncer
	workQueued     async.Signal
	checkRequested async.Signal

	mu            sync.Mutex
	needsFullPlan bool
	fullPlan      *model.Plan // comes before changes
	changes       []*model.Change
}

func newAuxiliaryDataPlane(syncer *dataPlaneSyncer) *auxiliaryDataPlane {
	return &auxiliaryDataPlane{dataPlaneSyncer: syncer, workQueued: async.NewSignal(), checkRequested: async.NewSignal(), needsFullPlan: true}
}

// enqueue queues the change, or the full plan if the data plane needs that.
func (d *auxiliaryDataPlane) enqueue(change *model.Change, isFullSync bool, getPlan func() *model.Plan) {
	d.mu.Lock()
	defer d.mu.Unlock()
	switch {
	case d.needsFullPlan || isFullSync || len(d.changes) >= maxQueuedChanges:
		d.needsFullPlan, d.fullPlan, d.changes = false, getPlan(), nil
	case change.Empty():
		return
	default:
		d.changes = append(d.changes, change)
	}
	d.workQueued.Raise()
}

// run signals fullSyncRequested when the data plane needs a full sync.
func (d *auxiliaryDataPlane) run(ctx context.Context, fullSyncRequested async.Signal) {
	period := time.NewTicker(d.options.SyncPeriod)
	defer period.Stop()
	for {
		select {
		case <-ctx.Done():
			return
		case <-period.C:
			d.checkDrift(ctx)
		case <-d.checkRequested:
			d.checkDrift(ctx)
		case <-d.fullSyncTimer.C:
			d.mu.Lock()
			d.needsFullPlan = true
			d.mu.Unlock()
			fullSyncRequested.Raise()
		case <-d.workQueued:
			d.syncQueued(ctx)
		}
	}
}

func (d *auxiliaryDataPlane) syncQueued(ctx context.Context) {
	d.mu.Lock()
	fullPlan, changes := d.fullPlan, d.changes
	d.fullPlan, d.changes = nil, nil
	d.mu.Unlock()
	if fullPlan != nil && !d.deferFullSync(ctx) {
		d.fullSync(ctx, fullPlan)
	}
	for _, change := range changes {
		d.partialSync(ctx, change)
	}
}
