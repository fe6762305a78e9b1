package agent

import (
	"context"
	"errors"
	"log/slog"
	"slices"
	"strings"
	"sync"
	"time"

	"sluice/internal/async"
	"sluice/internal/dataplane/registry"
)

// portProbeTimeout outlasts the 5 s after which kube-proxy tries again to bind its metrics port.
const portProbeTimeout = 7 * time.Second

// errYielded stops the agent, so that a new one waits for the other proxy to exit.
var errYielded = errors.New("another proxy has started on the node")

// migrator deals with other proxies while this process owns the node. It removes the
// rules of those that have exited, and yields the node to one that is alive and writes.
type migrator struct {
	*agent
	metricsServer    restartableTask
	kubeProxyCleanup restartableTask
	rulesFound       async.Signal
	modeCleanups     []async.Signal // each restarts the removal of one other mode's state

	mu         sync.Mutex // also guards the detector
	started    bool       // knownRules is valid
	knownRules []string   // kube-proxy's state that a running cleanup accounts for
}

func newMigrator(a *agent) *migrator {
	m := &migrator{agent: a, rulesFound: async.NewSignal()}
	m.metricsServer = restartableTask{agent: a, run: a.serveMetrics}
	m.kubeProxyCleanup = restartableTask{agent: a, run: m.cleanupKubeProxy}
	for range a.selection.Inactive {
		m.modeCleanups = append(m.modeCleanups, async.NewSignal())
	}
	return m
}

func (m *migrator) run(ctx context.Context) {
	if !m.ownership.replacesProxy() {
		return
	}
	m.acceptCurrentRules(ctx)
	if !m.waitForSyncs(ctx, m.reconciler.GetFirstSyncs()) {
		return
	}
	m.cleanupPreviousProxies(ctx)

	period := time.NewTicker(m.cfg.SyncPeriod)
	defer period.Stop()
	for {
		select {
		case <-ctx.Done():
			return
		case <-period.C:
		case <-m.rulesFound:
		}
		// kube-proxy's sync has disabled Sluice's rules, so they are rewritten before kube-proxy's go.
		if m.handleNewRules(ctx) && m.waitForSyncs(ctx, m.reconciler.RequestFullSyncs()) {
			m.kubeProxyCleanup.start(ctx)
		}
	}
}

// waitForSyncs handles new rules meanwhile, since the syncs may be deferred because of them. It returns false once ctx has ended.
func (m *migrator) waitForSyncs(ctx context.Context, syncs []<-chan struct{}) bool {
	for len(syncs) > 0 && ctx.Err() == nil {
		select {
		case <-ctx.Done():
		case <-syncs[0]:
			syncs = syncs[1:]
		case <-m.rulesFound:
			m.handleNewRules(ctx)
		}
	}
	return ctx.Err() == nil
}

// findNewRules describes kube-proxy's state that was written after this process took the node. It changes nothing.
func (m *migrator) findNewRules(ctx context.Context) []string {
	m.mu.Lock()
	defer m.mu.Unlock()
	if !m.started {
		return nil
	}
	found, err := registry.FindKubeProxy(ctx)
	if err == nil {
		m.knownRules = slices.DeleteFunc(m.knownRules, func(rules string) bool { return !slices.Contains(found, rules) })
	}
	return slices.DeleteFunc(found, func(rules string) bool { return slices.Contains(m.knownRules, rules) })
}

// acceptCurrentRules records that the writer of kube-proxy's present state has exited.
func (m *migrator) acceptCurrentRules(ctx context.Context) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.knownRules, _ = registry.FindKubeProxy(ctx) // the cleanup reports the error
	m.started = true
}

// mayRewrite is called before a write that would undo another program's. It
// returns false while that program is, or may be, a live proxy.
func (m *migrator) mayRewrite(ctx context.Context) bool {
	if !m.ownership.replacesProxy() {
		return true
	}
	if len(m.findNewRules(ctx)) > 0 {
		m.rulesFound.Raise()
		return false
	}
	yielded, _ := m.yieldToLiveProxy(ctx)
	return !yielded
}

func (m *migrator) yieldToLiveProxy(ctx context.Context) (yielded, seesHostProcesses bool) {
	m.mu.Lock()
	defer m.mu.Unlock()
	proxies := m.ownership.detector.FindProxies(ctx)
	if len(proxies.Descriptions) > 0 && ctx.Err() == nil {
		slog.Warn("Another proxy has started; yielding the node to it", "proxy", strings.Join(proxies.Descriptions, ", "))
		m.stop(errYielded)
	}
	return ctx.Err() != nil, proxies.SeesHostProcesses
}

// handleNewRules yields the node if their writer is alive. It reports whether there are rules to clean up.
func (m *migrator) handleNewRules(ctx context.Context) bool {
	newRules := m.findNewRules(ctx)
	if len(newRules) == 0 || ctx.Err() != nil {
		return false
	}
	slog.Warn("Found rules that kube-proxy wrote after the take-over", "found", newRules)
	m.kubeProxyCleanup.stop()
	if m.isWriterAlive(ctx) {
		return false
	}
	m.metrics.CountRepair(kubeProxyName)
	m.status.RecordRepair(kubeProxyName, errors.New("an exited process left "+strings.Join(newRules, ", ")))
	m.acceptCurrentRules(ctx)
	return true
}

// isWriterAlive yields the node if it returns true. A kube-proxy in another container is
// invisible while this process holds its ports, so the metrics port is left free for it to bind.
func (m *migrator) isWriterAlive(ctx context.Context) bool {
	yielded, seesHostProcesses := m.yieldToLiveProxy(ctx)
	if yielded || seesHostProcesses {
		return yielded
	}
	m.metricsServer.stop()
	for deadline := time.Now().Add(portProbeTimeout); time.Now().Before(deadline); {
		_ = async.Sleep(ctx, ownerPollInterval)
		if yielded, _ := m.yieldToLiveProxy(ctx); yielded {
			return true
		}
	}
	m.metricsServer.start(ctx)
	return false
}
