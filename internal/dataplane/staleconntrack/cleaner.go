package staleconntrack

import (
	"context"
	"log/slog"
	"maps"
	"slices"
	"sync"
	"time"

	"sluice/internal/async"
	"sluice/internal/linux/conntrack"
	"sluice/internal/model"
	"sluice/internal/netutil"
)

const (
	// cleanupTimeShare limits cleanups, each of which dumps the whole conntrack table, to one part in this many of the time.
	cleanupTimeShare = 5
	retryInterval    = 5 * time.Second
)

// Result describes one cleanup in one family.
type Result struct {
	Family   netutil.IPFamily
	Start    time.Time
	Duration time.Duration
	Deleted  int
	Err      error
}

// Observer receives the result of each cleanup.
type Observer func(Result)

// Cleaner deletes stale conntrack entries in the background, so that no change waits for it.
type Cleaner struct {
	observe Observer
	wake    async.Signal

	mu               sync.Mutex
	view             planView
	unsynced         dirtyFrontends // the kernel does not have their change yet
	dirty            dirtyFrontends
	pendingObservers []Observer // for the next cleanup of dirty
}

// NewCleaner returns a Cleaner that knows no frontend.
func NewCleaner(observe Observer) *Cleaner {
	return &Cleaner{observe: observe, wake: async.NewSignal(), view: newPlanView(), unsynced: dirtyFrontends{}, dirty: dirtyFrontends{}}
}

// OnChange must be called before the kernel gets change, so that a running cleanup
// does not delete the entries of a new backend.
func (c *Cleaner) OnChange(change *model.Change) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.view.applyChange(change, c.unsynced)
}

// MarkDirty makes the next cleanup cover frontends that the kernel had and no change has named.
func (c *Cleaner) MarkDirty(keys []netutil.Key) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, key := range keys {
		c.unsynced[key] = nil
	}
}

// OnSyncSuccess records that the kernel has every change so far, and starts a cleanup if one is needed.
// observer, unless nil, receives the results of that cleanup.
func (c *Cleaner) OnSyncSuccess(observer Observer) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if len(c.unsynced) > 0 {
		c.scheduleCleanup(c.unsynced)
		c.unsynced = dirtyFrontends{}
		if observer != nil {
			c.pendingObservers = append(c.pendingObservers, observer)
		}
	}
}

func (c *Cleaner) scheduleCleanup(keys dirtyFrontends) {
	maps.Copy(c.dirty, keys)
	c.wake.Raise()
}

// Run deletes stale entries until ctx is done.
func (c *Cleaner) Run(ctx context.Context) {
	var kernel conntrack.Table
	defer kernel.Close()
	for c.wake.Wait(ctx) {
		if async.Sleep(ctx, c.cleanDirtyFrontends(&kernel)) != nil {
			return
		}
	}
}

// CleanStaleEntries replaces OnSyncSuccess after Run has returned. It runs one cleanup synchronously.
func (c *Cleaner) CleanStaleEntries() {
	var kernel conntrack.Table
	defer kernel.Close()
	c.OnSyncSuccess(nil)
	c.cleanDirtyFrontends(&kernel)
}

func (c *Cleaner) cleanDirtyFrontends(kernel *conntrack.Table) (delay time.Duration) {
	c.mu.Lock()
	dirty, observers := c.dirty, slices.Concat(c.pendingObservers, []Observer{c.observe})
	c.dirty, c.pendingObservers = dirtyFrontends{}, nil
	c.mu.Unlock()

	throttle, dirtyRanges := async.Throttle{TimeShare: cleanupTimeShare}, dirty.indexRanges()
	for scope, port := range dirty.groupByScope() {
		start := time.Now()
		deleted, err := kernel.DeleteFlows(scope, port, func(f conntrack.Flow) bool {
			c.mu.Lock()
			defer c.mu.Unlock()
			return c.view.isStale(f, dirty, dirtyRanges)
		})
		result := Result{scope.Family, start, time.Since(start), deleted, err}
		for _, observe := range observers {
			observe(result)
		}
		throttle.RecordRun(start, result.Duration)
		if err != nil {
			slog.Error("Failed to delete stale conntrack entries; will retry", "family", scope.Family, "err", err)
			c.mu.Lock()
			c.scheduleCleanup(dirty)
			c.mu.Unlock()
			delay = retryInterval
		}
	}
	return max(delay, throttle.GetDelay(time.Now()))
}

// groupByScope returns the scopes that have dirty frontends, each with the port that all of those share, or 0.
func (d dirtyFrontends) groupByScope() map[conntrack.Scope]uint16 {
	ports := map[conntrack.Scope]uint16{}
	for key := range d {
		scope := conntrack.Scope{Family: key.Family(), Protocol: key.Protocol}
		if port, seen := ports[scope]; seen && port != key.Port || key.IsRange() {
			ports[scope] = 0
		} else {
			ports[scope] = key.Port
		}
	}
	return ports
}
