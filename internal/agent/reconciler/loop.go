package reconciler

import (
	"cmp"
	"context"
	"log/slog"
	"sync"
	"time"

	"golang.org/x/time/rate"

	"sluice/internal/dataplane/staleconntrack"
	"sluice/internal/model"
	"sluice/internal/observability/tracing"
	"sluice/internal/planner"
)

// A sync has a fixed cost of about ten changes. So once a burst of updates has used up
// maxSyncBurst, they are synced together, at most once in stormSyncInterval.
const (
	maxSyncBurst      = 32
	stormSyncInterval = 15 * time.Millisecond
)

// enqueueUpdates marks each update as queued on its own goroutine, so that health fails if the loop hangs.
func (r *Reconciler) enqueueUpdates(ctx context.Context, received <-chan *model.Update) {
	for {
		select {
		case <-ctx.Done():
			return
		case update := <-received:
			r.options.Metrics.MarkQueued()
			select {
			case <-ctx.Done():
			case r.updates <- update:
				// An earlier mark could be cleared by a sync that lacks the update. A late one lasts one sync period at most.
				r.options.Health.MarkQueued()
			}
		}
	}
}

func (r *Reconciler) runLoop(ctx context.Context) {
	period := time.NewTicker(r.options.SyncPeriod)
	defer period.Stop()
	var portRetry <-chan time.Time
	syncLimiter := rate.NewLimiter(rate.Every(stormSyncInterval), maxSyncBurst)
	for ctx.Err() == nil {
		var update *model.Update
		isFullSync := false
		select {
		case <-ctx.Done():
			continue
		case update = <-r.updates:
			time.Sleep(syncLimiter.Reserve().Delay())
		case <-r.writesAllowed:
			r.mayWrite = true
		case <-period.C:
			r.options.Health.MarkSyncStarted()
			r.main.checkDrift(ctx)
		case <-portRetry:
			portRetry = nil
			r.healthPorts.Retry()
		case <-r.options.DriftDetected:
			r.options.Health.MarkSyncStarted()
			for _, auxiliary := range r.auxiliaries {
				auxiliary.checkRequested.Raise()
			}
			r.main.checkDrift(ctx)
		case <-r.main.fullSyncTimer.C:
			isFullSync = true
		case <-r.fullSyncRequested:
		case request := <-r.requests:
			request()
			continue
		}
		if step, ready := r.planStep(update); ready {
			r.syncStep(ctx, &step, isFullSync || step.FullSync)
		}
		if portRetry == nil && r.healthPorts.HasUnbound() {
			portRetry = time.After(portRetryInterval)
		}
	}
}

// planStep takes the update, which may be nil, and those queued behind it. It
// computes a step once the source has synced and writes are allowed.
func (r *Reconciler) planStep(update *model.Update) (step planner.Result, ready bool) {
	r.options.Health.MarkSyncStarted()
	r.plannerMu.Lock()
	defer r.plannerMu.Unlock()
	r.syncTrace.DequeuedAt = time.Now()
	if update != nil {
		r.handleUpdate(*update)
	}
	for range len(r.updates) {
		r.handleUpdate(*<-r.updates)
	}
	r.hooks.OnUpdates(r.planner)
	if !r.planner.HasSynced() {
		return step, false
	}
	if !r.mayWrite {
		r.syncTrace = tracing.SyncTrace{} // the wait for another proxy is not latency
		return step, false
	}
	r.hasPlan = true
	return r.planner.ComputeDelta(), true
}

func (r *Reconciler) handleUpdate(update model.Update) {
	r.syncTrace.ReceivedAt = cmp.Or(r.syncTrace.ReceivedAt, update.ReceivedAt)
	if r.options.Tracer != nil {
		r.syncTrace.RecordUpdate(update)
	}
	r.options.Metrics.RecordUpdate(update)
	r.planner.HandleUpdate(update)
	if update.Services.IsSnapshot || update.Slices.IsSnapshot || update.NodeAddrs.IsSnapshot {
		r.hooks.OnFullPlan()
	}
	if update.Node != nil {
		r.options.Health.SetNodeIneligible(update.Node.Ineligible)
	}
}

func (r *Reconciler) syncStep(ctx context.Context, step *planner.Result, isFullSync bool) {
	getPlan := sync.OnceValue(r.planner.BuildPlan)
	r.prepareSync(step)
	trace := r.syncTrace
	trace.PlannedAt, r.syncTrace = time.Now(), tracing.SyncTrace{}

	isFullSync = isFullSync && !r.main.deferFullSync(ctx)
	if isFullSync {
		orphans := r.main.fullSync(ctx, getPlan())
		if r.conntrackCleaner != nil {
			r.conntrackCleaner.OnChange(&getPlan().Change) // any frontend may have been missing
			r.conntrackCleaner.MarkDirty(orphans)
		}
	} else if !step.Change.Empty() {
		r.main.partialSync(ctx, &step.Change)
	}
	trace.ReceivedAt, trace.AppliedAt = cmp.Or(trace.ReceivedAt, trace.DequeuedAt), time.Now()
	trace.Mode, trace.Result, trace.FullSync, trace.Err = r.main.plane.Name, step, isFullSync, r.main.err
	cleanupObserver := r.recordSync(&trace)

	r.hooks.OnChange(r.planner, &step.Change)
	if r.main.inSync {
		r.onSyncSuccess(ctx, cleanupObserver)
	}
	if r.hasSynced {
		r.syncAuxiliaries(step, getPlan)
	}
}

// prepareSync does what need not wait for the kernel, and records what must.
func (r *Reconciler) prepareSync(step *planner.Result) {
	if r.conntrackCleaner != nil {
		r.conntrackCleaner.OnChange(&step.Change)
	}
	r.healthPorts.SetAddrs(step.Change.NodePortAddrs)
	for _, check := range step.HealthChecks {
		if r.healthChecks == nil {
			r.healthChecks = map[model.Name]planner.HealthCheck{}
		}
		r.healthChecks[check.Service] = check
	}
	if len(r.triggers) < MaxQueuedUpdates { // a long failure must not fill the memory
		r.triggers = append(r.triggers, step.Triggers...)
	}
	r.reportWarnings(step)
}

// onSyncSuccess does what follows from the kernel being current.
func (r *Reconciler) onSyncSuccess(ctx context.Context, cleanupObserver staleconntrack.Observer) {
	if !r.hasSynced {
		r.hasSynced = true
		r.startWorkers(ctx)
	}
	if r.conntrackCleaner != nil {
		r.conntrackCleaner.OnSyncSuccess(cleanupObserver)
	}
	r.options.Health.MarkSynced()
	if !r.options.SkipHealthPorts {
		r.healthPorts.Set(r.healthChecks)
	}
	for _, trigger := range r.triggers {
		r.options.Metrics.RecordProgrammingLatency(trigger)
	}
	r.healthChecks, r.triggers = nil, nil
	r.options.Metrics.RecordPlanState(r.planner.CountNoLocalEndpoints(), r.planner.CountConflicts())
}

func (r *Reconciler) startWorkers(ctx context.Context) {
	for _, auxiliary := range r.auxiliaries {
		r.workers.Go(func() { auxiliary.run(ctx, r.fullSyncRequested) })
	}
	if r.conntrackCleaner != nil {
		r.workers.Go(func() { r.conntrackCleaner.Run(ctx) })
	}
}

// syncAuxiliaries replaces the planned health check ports by the bound ones: to open
// any other in the host firewall would expose the program that holds it.
func (r *Reconciler) syncAuxiliaries(step *planner.Result, getPlan func() *model.Plan) {
	change := step.Change
	change.HealthPorts = r.healthPorts.TakeBoundDelta()
	for _, auxiliary := range r.auxiliaries {
		auxiliary.enqueue(&change, step.FullSync, func() *model.Plan {
			fullPlan := *getPlan()
			fullPlan.HealthPorts = model.Delta[uint16]{Added: r.healthPorts.BoundPorts()}
			return &fullPlan
		})
	}
}

// onConntrackCleanup keeps a flow cache from forwarding the UDP flows whose conntrack entries have just been deleted.
func (r *Reconciler) onConntrackCleanup(cleanup staleconntrack.Result) {
	if cache := r.options.Main.GetFeatures().FlowCache; cache != nil && cleanup.Deleted > 0 {
		if err := cache.InvalidateUDPFlows(); err != nil {
			slog.Error("Could not invalidate the flow cache", "err", err)
		}
	}
	r.options.Metrics.RecordConntrackCleanup(cleanup)
}
