package agent

import (
	"context"
	"log/slog"

	"sluice/internal/agent/reconciler"
	"sluice/internal/async"
	"sluice/internal/dataplane/registry"
)

// kubeProxyName stands for kube-proxy's state where metrics and status name a data plane.
const kubeProxyName = "kube-proxy"

// cleanupPreviousProxies removes the state of Sluice's other modes and of kube-proxy.
//
// Removals that need no drain come first, since the host rules' removal and kube-proxy's both delete
// KUBE-POSTROUTING. The others run in parallel, since each may last as long as a connection does.
func (m *migrator) cleanupPreviousProxies(ctx context.Context) {
	for i, plane := range m.selection.Inactive {
		if plane.NeedsDrain() || registry.DrainAndCleanup(ctx, plane) != nil {
			m.modeCleanups[i].Raise()
		}
		m.tasks.Go(func() {
			for m.modeCleanups[i].Wait(ctx) {
				m.retryCleanup(ctx, plane.Name, func() error { return registry.DrainAndCleanup(ctx, plane) })
			}
		})
	}
	m.kubeProxyCleanup.start(ctx)
}

// recheckOtherModes follows a repair. What caused the drift, such as a restored
// iptables snapshot, may also have brought back the rules of an earlier mode.
func (m *migrator) recheckOtherModes() {
	for _, cleanup := range m.modeCleanups {
		cleanup.Raise()
	}
}

func (m *migrator) cleanupKubeProxy(ctx context.Context) error {
	m.retryCleanup(ctx, kubeProxyName, func() error { return registry.TakeOver(ctx, m.cfg) })
	if ctx.Err() == nil {
		m.mu.Lock()
		defer m.mu.Unlock()
		m.knownRules = nil
	}
	return nil
}

func (m *migrator) retryCleanup(ctx context.Context, owner string, cleanup func() error) {
	retry := reconciler.NewRetryBackoff(m.cfg.SyncPeriod)
	for err := cleanup(); ctx.Err() == nil; err = cleanup() {
		m.status.RecordCleanup(owner, err)
		if err == nil {
			return
		}
		slog.Error("Could not remove an earlier proxy's rules; will try again", "owner", owner, "err", err)
		m.metrics.CountCleanupFailure()
		_ = async.Sleep(ctx, retry.NextDelay())
		for !m.mayRewrite(ctx) {
			if ctx.Err() != nil {
				return
			}
			_ = async.Sleep(ctx, ownerPollInterval)
		}
	}
}
