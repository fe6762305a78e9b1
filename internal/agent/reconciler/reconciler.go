// Package reconciler is the sync loop. It passes updates to the planner, writes the resulting
// changes to the data planes, and repairs failures and drift with a full sync.
package reconciler

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"sluice/internal/admin/api"
	"sluice/internal/agent/healthcheck"
	"sluice/internal/async"
	"sluice/internal/dataplane/registry"
	"sluice/internal/dataplane/staleconntrack"
	"sluice/internal/model"
	"sluice/internal/observability/metrics"
	"sluice/internal/observability/tracing"
	"sluice/internal/planner"
	"sluice/internal/source/apiserver"
)

const (
	// MaxQueuedUpdates is how many updates may wait while the kernel is busy. Past it the sources block.
	MaxQueuedUpdates = 4096
	// requestTimeout is how long CompareWithKernel waits for the main data plane to be free.
	requestTimeout = 5 * time.Second
	// portRetryInterval is short, since a proxy that a Service has just left may be about to free its health check node port.
	portRetryInterval = 500 * time.Millisecond
)

// Options holds the dependencies of a Reconciler. The caller closes the data planes after Run has returned.
type Options struct {
	Policy      planner.Config
	Main        registry.Plane
	Auxiliaries []registry.Plane
	SyncPeriod  time.Duration
	// DriftDetected requests an immediate drift check of all data planes.
	DriftDetected async.Signal
	// SkipHealthPorts leaves the health check node ports to another proxy.
	SkipHealthPorts bool

	Status    *Status
	Health    *healthcheck.Tracker
	Metrics   *metrics.Metrics
	Tracer    *tracing.Tracer // nil while tracing is off
	PostEvent func(apiserver.Event)
}

// Hooks connects the components that themselves depend on the Reconciler. All are required.
type Hooks struct {
	// OnUpdates runs on the loop's goroutine, after the planner has received a batch of updates.
	OnUpdates func(*planner.Planner)
	// OnChange runs on the loop's goroutine, after each attempt to write a change to the main data plane.
	OnChange func(*planner.Planner, *model.Change)
	// OnFullPlan runs after a list or a full sync, which leave much garbage. Any goroutine may call it.
	OnFullPlan func()

	// MayRepair is called before a full sync that follows a failure or drift. While it returns
	// false, the sync is deferred. Like OnRepaired, it runs on the goroutine of the data plane.
	MayRepair func(context.Context) bool
	// OnRepaired runs after a full sync that has repaired drift.
	OnRepaired func()
}

// Reconciler owns the planner and the data planes. It applies each update as it arrives, and
// batches only those that arrived during a sync. Any goroutine may call its exported methods.
type Reconciler struct {
	options          Options
	hooks            Hooks
	main             *dataPlaneSyncer
	auxiliaries      []*auxiliaryDataPlane
	firstSyncs       []<-chan struct{}
	conntrackCleaner *staleconntrack.Cleaner // nil in a mode that creates no conntrack entries
	healthPorts      *healthcheck.NodePorts
	workers          sync.WaitGroup

	updates           chan *model.Update
	requests          chan func() // each runs on the loop's goroutine, between two syncs
	writesAllowed     async.Signal
	fullSyncRequested async.Signal // by an auxiliary data plane

	mayWrite  bool
	hasSynced bool // the main data plane has had a plan

	// The loop holds plannerMu while it changes the planner, and not while it waits for the kernel.
	plannerMu sync.RWMutex
	planner   *planner.Planner
	hasPlan   bool
	syncTrace tracing.SyncTrace // of the next step

	// These are published only after the next successful sync.
	healthChecks map[model.Name]planner.HealthCheck
	triggers     []planner.Trigger
}

// New returns a Reconciler that writes nothing until AllowWrites is called.
func New(options Options) *Reconciler {
	r := &Reconciler{
		options: options, planner: planner.New(options.Policy),
		updates: make(chan *model.Update, MaxQueuedUpdates), requests: make(chan func()),
		writesAllowed: async.NewSignal(), fullSyncRequested: async.NewSignal(),
	}
	r.main = newDataPlaneSyncer(&r.options, &r.hooks, options.Main, true)
	r.firstSyncs = append(r.firstSyncs, r.main.addWaiter())
	for _, plane := range options.Auxiliaries {
		auxiliary := newAuxiliaryDataPlane(newDataPlaneSyncer(&r.options, &r.hooks, plane, false))
		r.auxiliaries, r.firstSyncs = append(r.auxiliaries, auxiliary), append(r.firstSyncs, auxiliary.addWaiter())
	}
	r.healthPorts = healthcheck.NewNodePorts(options.Health, options.Policy.NodePorts, r.reportHealthPort)
	if options.Main.GetFeatures().UsesConntrack {
		r.conntrackCleaner = staleconntrack.NewCleaner(r.onConntrackCleanup)
	}
	return r
}

// Run applies the received updates until ctx ends. When it returns, its ports are closed and it calls no data plane.
func (r *Reconciler) Run(ctx context.Context, received <-chan *model.Update, hooks Hooks) {
	r.hooks = hooks
	r.workers.Go(func() { r.enqueueUpdates(ctx, received) })
	r.runLoop(ctx)
	r.healthPorts.Close()
	r.workers.Wait()
}

// AllowWrites starts the syncs, once the process owns the node.
func (r *Reconciler) AllowWrites() { r.writesAllowed.Raise() }

// GetFirstSyncs returns a channel for each data plane, the main one first, which closes after its first full sync.
func (r *Reconciler) GetFirstSyncs() []<-chan struct{} { return r.firstSyncs }

// RequestFullSyncs returns a channel for each data plane, which closes after its full sync.
func (r *Reconciler) RequestFullSyncs() []<-chan struct{} {
	synced := []<-chan struct{}{r.main.requestFullSync()}
	for _, auxiliary := range r.auxiliaries {
		synced = append(synced, auxiliary.requestFullSync())
	}
	return synced
}

// HasSourceSynced reports whether the planner has received the first lists.
func (r *Reconciler) HasSourceSynced() bool {
	r.plannerMu.RLock()
	defer r.plannerMu.RUnlock()
	return r.planner.HasSynced()
}

// ReadPlanner is a planner.Reader.
func (r *Reconciler) ReadPlanner(read func(*planner.Planner)) error {
	r.plannerMu.RLock()
	defer r.plannerMu.RUnlock()
	if !r.hasPlan {
		return api.ErrNotReady
	}
	read(r.planner)
	return nil
}

// CompareWithKernel calls compare between two syncs, when the planner has the same plan as the main data plane.
func (r *Reconciler) CompareWithKernel(ctx context.Context, compare func(*planner.Planner) ([]string, error)) (differences []string, err error) {
	done := make(chan struct{})
	request := func() {
		defer close(done)
		switch {
		case r.main.inSync:
			differences, err = compare(r.planner)
		case r.main.err != nil:
			differences = []string{fmt.Sprint("the kernel lacks the plan, which will be written again: ", r.main.err)}
		default:
			err = api.ErrNotReady
		}
	}
	select {
	case r.requests <- request:
		<-done
		return differences, err
	case <-time.After(requestTimeout):
		return nil, errors.New("the data plane is busy")
	case <-ctx.Done():
		return nil, ctx.Err()
	}
}
