// Package agent wires the process together: it connects the source, the reconciler and the servers, and takes the node over from other proxies.
package agent

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"sync"
	"time"

	"sluice/internal/agent/dryrun"
	"sluice/internal/agent/healthcheck"
	"sluice/internal/agent/reconciler"
	"sluice/internal/async"
	"sluice/internal/config"
	"sluice/internal/dataplane/registry"
	"sluice/internal/failover"
	"sluice/internal/model"
	"sluice/internal/observability/metrics"
	"sluice/internal/observability/servicestats"
	"sluice/internal/observability/tracing"
	"sluice/internal/planner"
	"sluice/internal/source"
	"sluice/internal/source/apiserver"
	"sluice/internal/source/manifest"
	"sluice/internal/source/nodeaddress"
)

// minHandoverPeriod allows for a slow sync of kube-proxy. The sync period bounds how long that waits to start one.
const minHandoverPeriod = 10 * time.Second

// agent is what the parts of a running proxy share. It lasts until the process stops, or yields the node to another proxy.
type agent struct {
	cfg       *config.Config
	ownership *nodeOwnership
	selection *registry.Selection
	metrics   *metrics.Metrics
	health    *healthcheck.Tracker
	postEvent func(apiserver.Event)
	source    source.Source
	status    reconciler.Status
	tracer    *tracing.Tracer // nil while tracing is off

	reconciler   *reconciler.Reconciler
	migrator     *migrator
	serviceStats *servicestats.Collector
	tables       *tableMonitor
	failover     *failover.Monitor
	dryRun       *dryrun.DataPlane // nil without --dry-run

	tasks sync.WaitGroup // they end before the data planes close
	stop  context.CancelCauseFunc
}

// Run serves until ctx ends, and leaves the kernel serving. While another proxy is alive on the node, it changes nothing.
func Run(ctx context.Context, cfg *config.Config) error {
	ownership := newNodeOwnership(cfg)
	defer ownership.close()
	for {
		a := &agent{cfg: cfg, ownership: ownership, metrics: metrics.New()}
		if err := a.run(ctx); !errors.Is(err, errYielded) {
			return err
		}
	}
}

func (a *agent) run(parent context.Context) error {
	setGCPercent()
	ctx, stop := context.WithCancelCause(parent)
	defer stop(nil)
	a.stop = stop
	defer a.startTracing(ctx)()

	// The first lists load while the kernel is probed.
	var sourceErr error
	a.source, sourceErr = a.openSource(ctx)
	received, driftDetected := make(chan *model.Update, reconciler.MaxQueuedUpdates), async.NewSignal()
	if sourceErr == nil {
		if a.cfg.ProxyName != "" {
			a.source = source.WithHandover(a.source, max(a.cfg.SyncPeriod, minHandoverPeriod))
		}
		a.startTask(func() error { return a.source.Run(ctx, received) })
	}
	if err := errors.Join(a.selectMode(ctx, driftDetected), sourceErr); err != nil {
		return err
	}
	send := func(update model.Update) { source.Send(ctx, received, update) }
	a.createComponents(send, driftDetected)
	hostWatcher := nodeaddress.NewWatcher()
	a.startTask(func() error { return hostWatcher.Run(ctx, send) })
	a.startTask(func() error { return a.acquireNode(ctx) })
	a.startAfterFirstSync(ctx, a.serviceStats.Run, a.tables.run)
	if a.cfg.DryRun {
		a.startAfterFirstSync(ctx, a.dryRun.Run)
	} else {
		a.startAfterFirstSync(ctx, a.failover.Run)
	}
	a.postEvent(apiserver.Event{Reason: "Starting", Action: actionStart})

	a.reconciler.Run(ctx, received, a.buildHooks(hostWatcher))
	a.tasks.Wait()
	closeErr := a.closeDataPlanes()
	if cause := context.Cause(ctx); parent.Err() == nil {
		return errors.Join(cause, closeErr)
	}
	return closeErr
}

func (a *agent) createComponents(send func(model.Update), driftDetected async.Signal) {
	policy := a.cfg.Policy
	policy.Families, policy.Capabilities = a.selection.Families, a.selection.Main.GetFeatures().Capabilities
	a.reconciler = reconciler.New(reconciler.Options{
		Policy: policy, Main: a.selection.Main, Auxiliaries: a.selection.Auxiliaries, SyncPeriod: a.cfg.SyncPeriod, DriftDetected: driftDetected,
		SkipHealthPorts: a.cfg.DryRun,
		Status:          &a.status, Health: a.health, Metrics: a.metrics, Tracer: a.tracer, PostEvent: a.postEvent,
	})
	a.migrator, a.tables = newMigrator(a), newTableMonitor(a.selection.ActivePlanes(), a.cfg.SyncPeriod, a.metrics)
	a.serviceStats = servicestats.NewCollector(a.selection.Inspector(), a.reconciler.ReadPlanner, a.cfg.ServiceMetrics)
	a.metrics.Registry.MustRegister(a.serviceStats)
	a.failover = failover.New(failover.Options{
		Observer: a.selection.Observe(a.tracer.Connections()), Relayed: a.selection.IsRelayed(),
		Planner: a.reconciler.ReadPlanner, Send: send, Report: a.newEjectionReporter(),
	})
}

func (a *agent) buildHooks(hostWatcher *nodeaddress.Watcher) reconciler.Hooks {
	return reconciler.Hooks{
		OnUpdates: func(p *planner.Planner) {
			hostWatcher.SetServiceCIDRs(p.ServiceCIDRs())
			if p.NeedsNodeAddrs() {
				a.source.RequestNodeAddrs()
			}
		},
		OnChange: func(p *planner.Planner, change *model.Change) {
			if !a.cfg.DryRun {
				a.failover.OnChange(change, p.HasFailover())
			}
		},
		OnFullPlan: newMemoryReleaser(),
		MayRepair:  a.migrator.mayRewrite,
		OnRepaired: a.migrator.recheckOtherModes,
	}
}

// closeDataPlanes releases the node as soon as this process has freed its ports and made its last write.
func (a *agent) closeDataPlanes() (err error) {
	for _, auxiliary := range a.selection.Auxiliaries {
		err = errors.Join(err, auxiliary.Close())
	}
	defer a.ownership.release()
	if releaser := a.selection.Main.GetFeatures().Releaser; releaser != nil {
		err = errors.Join(err, releaser.Release())
		a.ownership.release()
	}
	return errors.Join(err, a.selection.Main.Close())
}

// startTracing returns a function that exports the last traces. A node serves without tracing.
func (a *agent) startTracing(ctx context.Context) (stop func()) {
	var err error
	if a.tracer, err = tracing.New(ctx, a.cfg.Policy.NodeName); err != nil {
		slog.Error("Could not start tracing", "err", err)
	}
	if a.tracer == nil {
		return func() {}
	}
	return a.tracer.Close
}

func (a *agent) selectMode(ctx context.Context, driftDetected async.Signal) (err error) {
	if a.selection, err = registry.Select(ctx, a.cfg, driftDetected.Raise); err != nil {
		return err
	}
	if a.cfg.DryRun {
		a.prepareDryRun()
	} else if a.cfg.ProxyName != "" {
		a.selection.Reason = fmt.Sprintf("it serves only the Services with the service-proxy-name %s; %s", a.cfg.ProxyName, a.selection.Reason)
	}
	slog.Info("Selected the proxy mode", "mode", a.selection.Mode, "reason", a.selection.Reason)
	if a.selection.NoIPv6 != nil {
		slog.Warn("IPv6 Services will not be served", "err", a.selection.NoIPv6)
	}
	a.metrics.SetMainDataPlane(a.selection.Main.Name, a.selection.Spec.FailureMetric, a.selection.Families)
	a.metrics.AddSource(a.source.DataAge)
	if main := a.selection.Main; main.Relay != nil {
		a.metrics.AddRelay(main.Name, main.Relay.Stats)
	}
	a.addIPTablesMetrics()
	a.health = healthcheck.NewTracker(a.selection.Families, 2*a.cfg.SyncPeriod)
	return nil
}

func (a *agent) openSource(ctx context.Context) (source.Source, error) {
	a.postEvent = func(apiserver.Event) {}
	if a.cfg.Manifests != "" {
		return manifest.New(a.cfg.Manifests, a.cfg.Policy.NodeName, a.cfg.ProxyName), nil
	}
	a.metrics.CountAPIRequests()
	client, err := apiserver.NewClient(a.cfg.Client, a.cfg.Policy.NodeName, a.cfg.ProxyName)
	if err != nil {
		return nil, err
	}
	if !a.cfg.DryRun {
		a.postEvent = client.Events(ctx)
	}
	return client, nil
}
