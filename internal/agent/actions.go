package agent

import (
	"context"
	"errors"
	"log/slog"
	"time"

	"sluice/internal/agent/sysctl"
	"sluice/internal/async"
	"sluice/internal/config"
	"sluice/internal/dataplane/registry"
)

var errDryRun = errors.New("this command changes the node, so it excludes --dry-run")

// Initialize does, for --init-only, what needs more privileges than the proxy has. Beside another proxy there is nothing to do.
func Initialize(cfg *config.Config) error {
	if !cfg.OwnsNode() {
		return nil
	}
	return errors.Join(sysctl.Apply(cfg, registry.GetSpec(cfg.Mode).Sysctls), registry.Prepare(cfg))
}

// Uninstall removes Sluice's state from the kernel, and leaves kube-proxy's. With a ProxyName it removes only that proxy's.
func Uninstall(ctx context.Context, cfg *config.Config) error {
	if cfg.OwnsNode() {
		waitForKubeProxySync(ctx, cfg)
	}
	return removeOwnState(ctx, cfg)
}

// waitForKubeProxySync waits for a kube-proxy that is starting. It takes Sluice's jumps to KUBE-SERVICES for
// its own, and if they went just before its first write, it would serve nothing until its next full sync.
func waitForKubeProxySync(ctx context.Context, cfg *config.Config) {
	const timeout = time.Minute
	node := newNodeOwnership(cfg)
	defer node.close()
	if liveProxies, _ := node.tryAcquire(ctx); len(liveProxies) == 0 || liveProxies[0] == otherSluice || !registry.HasUnclaimedJumps(ctx) {
		return
	}
	slog.Info("Waiting for kube-proxy's first sync", "timeout", timeout)
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	for ctx.Err() == nil && registry.HasUnclaimedJumps(ctx) {
		_ = async.Sleep(ctx, ownerPollInterval)
	}
}

func removeOwnState(ctx context.Context, cfg *config.Config) error {
	switch {
	case cfg.DryRun:
		return errDryRun
	case cfg.ProxyName != "":
		return registry.RemoveNamedProxies(cfg)
	}
	return errors.Join(registry.Remove(ctx, registry.All(cfg)), registry.RemoveObserver(cfg), registry.RemoveNamedProxies(cfg))
}

// Cleanup is Uninstall, and also removes kube-proxy's state unless the process is to run beside it.
func Cleanup(ctx context.Context, cfg *config.Config) error {
	if !cfg.OwnsNode() {
		return removeOwnState(ctx, cfg)
	}
	return errors.Join(registry.RemoveKubeProxy(ctx, cfg), removeOwnState(ctx, cfg))
}
