package agent

import (
	"context"
	"errors"
	"log/slog"
	"math/rand/v2"
	"slices"
	"strings"
	"time"

	"sluice/internal/admin"
	"sluice/internal/agent/ownership"
	"sluice/internal/agent/sysctl"
	"sluice/internal/async"
	"sluice/internal/config"
	"sluice/internal/dataplane/registry"
)

// ownerPollInterval is the mean delay between two searches for a live proxy, and so about the length of a handover.
const ownerPollInterval = 100 * time.Millisecond

// otherSluice describes the process that has the node lock.
const otherSluice = "another Sluice process"

// nodeOwnership is the process's right to program the node.
type nodeOwnership struct {
	lock     *ownership.Lock     // nil where the system has none
	detector *ownership.Detector // nil unless the process replaces the node's proxy
	isDryRun bool                // the process takes no lock, but has it open so as not to be taken for a proxy
}

func newNodeOwnership(cfg *config.Config) *nodeOwnership {
	if registry.Unprivileged(cfg) {
		return &nodeOwnership{}
	}
	lock, err := ownership.OpenLock(cfg.ProxyName)
	if err != nil && !errors.Is(err, errors.ErrUnsupported) {
		slog.Warn("Running without the node lock: a second Sluice process would not wait for this one", "err", err)
	}
	o := &nodeOwnership{lock: lock, isDryRun: cfg.DryRun}
	if cfg.OwnsNode() {
		o.detector = ownership.NewDetector(cfg.AdminSocket, cfg.HealthzAddress, cfg.MetricsAddress)
	}
	return o
}

// replacesProxy is false for a process that is unprivileged or runs beside the node's proxy. It changes nothing that this proxy uses.
func (o *nodeOwnership) replacesProxy() bool { return o.detector != nil }

// tryAcquire describes the proxies that are alive on the node. If there is none, this process owns it.
func (o *nodeOwnership) tryAcquire(ctx context.Context) (liveProxies []string, _ error) {
	if o.lock != nil && !o.isDryRun {
		if locked, err := o.lock.TryLock(); !locked {
			return []string{otherSluice}, err
		}
	}
	if !o.replacesProxy() {
		return nil, nil
	}
	return o.detector.FindProxies(ctx).Descriptions, nil
}

func (o *nodeOwnership) release() {
	if o.lock != nil {
		o.lock.Unlock()
	}
}

func (o *nodeOwnership) close() {
	if o.lock != nil {
		o.lock.Close()
	}
}

// acquireNode waits until no other proxy is alive. Everything that changes the node starts here.
func (a *agent) acquireNode(ctx context.Context) error {
	handler := newAdminHandler(a)
	// An agent that looks for live proxies would take a second listener on the default path for one.
	usesStandbySocket := !a.cfg.OwnsNode() && a.cfg.AdminSocket == config.DefaultAdminSocket()
	serveWhileWaiting := func(ctx context.Context) { a.serveStandbyAdmin(ctx, handler) }
	if usesStandbySocket {
		a.tasks.Go(func() { a.serveAdmin(ctx, handler, admin.ListenStandby) })
		serveWhileWaiting = func(context.Context) {}
	}
	if err := a.waitForOtherProxies(ctx, serveWhileWaiting); err != nil || ctx.Err() != nil {
		return err
	}
	if a.ownership.replacesProxy() {
		if err := sysctl.Apply(a.cfg, a.selection.Spec.Sysctls); err != nil {
			return err
		}
		if err := registry.PrepareTakeOver(ctx, a.cfg); err != nil {
			slog.Warn("Could not prepare the drain of kube-proxy's IPVS mode; retrying after the first sync", "err", err)
		}
	}
	a.startTask(func() error { return a.serveHealth(ctx, a.checkReady) })
	a.migrator.metricsServer.start(ctx)
	if !usesStandbySocket {
		a.tasks.Go(func() { a.serveAdmin(ctx, handler, admin.Listen) })
	}
	a.tasks.Go(func() { a.migrator.run(ctx) })
	a.reconciler.AllowWrites()
	return nil
}

func (a *agent) waitForOtherProxies(ctx context.Context, serveWhileWaiting func(context.Context)) error {
	standbyCtx, stopStandby := context.WithCancel(ctx)
	defer stopStandby()
	var reported []string
	for ctx.Err() == nil {
		liveProxies, err := a.ownership.tryAcquire(ctx)
		if err != nil {
			return err
		}
		a.status.SetWaitingFor(liveProxies)
		if len(liveProxies) == 0 {
			if reported != nil {
				slog.Info("The other proxy has exited; taking over the node")
			}
			break
		}
		if reported == nil {
			a.tasks.Go(func() { serveWhileWaiting(standbyCtx) })
		}
		if !slices.Contains(reported, liveProxies[0]) {
			reported = liveProxies
			slog.Info("Waiting for another proxy to exit; changing nothing until then", "proxy", strings.Join(liveProxies, ", "))
		}
		_ = async.Sleep(ctx, ownerPollInterval/2+rand.N(ownerPollInterval))
	}
	return nil
}
