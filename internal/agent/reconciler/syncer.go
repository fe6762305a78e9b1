package reconciler

import (
	"context"
	"log/slog"
	"sync"
	"time"

	"sluice/internal/async"
	"sluice/internal/dataplane/registry"
	"sluice/internal/model"
	"sluice/internal/netutil"
)

// deferredRepairInterval is how often Hooks.MayRepair is called while it returns false.
const deferredRepairInterval = 100 * time.Millisecond

// dataPlaneSyncer tracks whether a data plane has the plan. It handles every failure and all drift with a full sync.
type dataPlaneSyncer struct {
	options *Options
	hooks   *Hooks
	plane   registry.Plane
	isMain  bool

	inSync        bool
	err           error // why inSync is false; nil before the first sync
	drifted       bool  // a check has failed since the last successful full sync
	retry         async.Backoff
	repairs       repairLimiter
	fullSyncTimer *time.Timer

	waitersMu sync.Mutex
	waiters   []chan struct{} // for the next full sync
}

func newDataPlaneSyncer(options *Options, hooks *Hooks, plane registry.Plane, isMain bool) *dataPlaneSyncer {
	s := &dataPlaneSyncer{
		options: options, hooks: hooks, plane: plane, isMain: isMain,
		retry: NewRetryBackoff(options.SyncPeriod), fullSyncTimer: time.NewTimer(time.Hour),
	}
	s.fullSyncTimer.Stop()
	return s
}

// addWaiter returns a channel that closes after the next full sync. For the main
// data plane that sync must succeed. Any goroutine may call it.
func (s *dataPlaneSyncer) addWaiter() <-chan struct{} {
	s.waitersMu.Lock()
	defer s.waitersMu.Unlock()
	s.waiters = append(s.waiters, make(chan struct{}))
	return s.waiters[len(s.waiters)-1]
}

// requestFullSync schedules one, and returns addWaiter's channel. Any goroutine may call it.
func (s *dataPlaneSyncer) requestFullSync() <-chan struct{} {
	defer s.fullSyncTimer.Reset(0)
	return s.addWaiter()
}

func (s *dataPlaneSyncer) countWaiters() int {
	s.waitersMu.Lock()
	defer s.waitersMu.Unlock()
	return len(s.waiters)
}

func (s *dataPlaneSyncer) releaseWaiters(waiterCount int) {
	s.waitersMu.Lock()
	defer s.waitersMu.Unlock()
	for _, waiter := range s.waiters[:waiterCount] {
		close(waiter)
	}
	s.waiters = s.waiters[waiterCount:]
}

// deferFullSync reports whether a repair must wait, since it might undo a live proxy's writes.
func (s *dataPlaneSyncer) deferFullSync(ctx context.Context) bool {
	if s.err == nil || s.hooks.MayRepair(ctx) {
		return false
	}
	s.fullSyncTimer.Reset(deferredRepairInterval)
	return true
}

func (s *dataPlaneSyncer) fullSync(ctx context.Context, p *model.Plan) (orphans []netutil.Key) {
	s.fullSyncTimer.Stop()
	waiterCount, start := s.countWaiters(), time.Now()
	orphans, err := s.plane.FullSync(ctx, p)
	s.repairs.cost = time.Since(start)
	s.hooks.OnFullPlan()
	s.recordResult(ctx, err)
	if err == nil || !s.isMain {
		s.releaseWaiters(waiterCount)
	}
	if err != nil {
		s.fullSyncTimer.Reset(max(s.retry.NextDelay(), s.repairs.nextDelay()))
		return orphans
	}
	s.retry.Reset()
	if s.drifted {
		s.drifted = false
		s.hooks.OnRepaired()
	}
	return orphans
}

func (s *dataPlaneSyncer) partialSync(ctx context.Context, c *model.Change) {
	if !s.inSync {
		return
	}
	s.recordResult(ctx, s.plane.PartialSync(ctx, c))
	if !s.inSync {
		s.fullSyncTimer.Reset(s.repairs.nextDelay())
	}
}

func (s *dataPlaneSyncer) recordResult(ctx context.Context, err error) {
	if err != nil || !s.inSync {
		s.options.Status.recordWrite(s.plane.Name, err)
	}
	s.inSync, s.err = err == nil, err
	if !s.inSync && ctx.Err() == nil {
		slog.Error("Could not write the plan; will try again", "dataplane", s.plane.Name, "err", err)
		s.options.Metrics.CountSyncFailure(s.plane.Name, s.isMain)
	}
}

// checkDrift collects garbage if there is no drift. It handles an error from either step as drift.
func (s *dataPlaneSyncer) checkDrift(ctx context.Context) {
	if !s.inSync {
		return
	}
	err := s.plane.DetectDrift(ctx)
	if err == nil {
		err = s.plane.CollectGarbage(ctx)
	}
	if err == nil || ctx.Err() != nil {
		return
	}
	slog.Warn("Drift detected; running full sync", "dataplane", s.plane.Name, "err", err)
	s.options.Metrics.CountRepair(s.plane.Name)
	s.options.Status.RecordRepair(s.plane.Name, err)
	s.inSync, s.drifted, s.err = false, true, err
	s.fullSyncTimer.Reset(s.repairs.nextDelay())
}
