package registry

import (
	"context"

	"sluice/internal/agent/migration"
	"sluice/internal/config"
	"sluice/internal/dataplane/ebpf"
	"sluice/internal/dataplane/hostfirewall"
)

// Prepare does, for --init-only, the part of a take-over that the proxy itself may lack the privileges for.
func Prepare(cfg *config.Config) error {
	if GetSpec(cfg.Mode).usesBPF {
		return nil
	}
	return ebpf.PrepareModeChange()
}

// PrepareTakeOver does the part of TakeOver that must precede the first sync. TakeOver repeats it.
func PrepareTakeOver(ctx context.Context, cfg *config.Config) error {
	if GetSpec(cfg.Mode).adoptsIPVS {
		return nil
	}
	return migration.PrepareDrain(ctx)
}

// TakeOver removes kube-proxy's state from a node on which Sluice serves. It may last as long as connections do.
func TakeOver(ctx context.Context, cfg *config.Config) error {
	if Unprivileged(cfg) {
		return nil
	}
	return migration.Remove(ctx, migration.Options{
		KeepHostRules: true, WaitForAccepts: cfg.NeedsAcceptRules(),
		Drain: true, AdoptIPVS: GetSpec(cfg.Mode).adoptsIPVS, ExcludeCIDRs: cfg.IPVS.ExcludeCIDRs,
	})
}

// RemoveKubeProxy removes kube-proxy's state at once.
func RemoveKubeProxy(ctx context.Context, cfg *config.Config) error {
	return migration.Remove(ctx, migration.Options{ExcludeCIDRs: cfg.IPVS.ExcludeCIDRs})
}

// FindKubeProxy describes the state of kube-proxy that is on the node.
func FindKubeProxy(ctx context.Context) ([]string, error) { return migration.Find(ctx) }

// HasUnclaimedJumps reports whether any jump to KUBE-SERVICES still leads to Sluice's version of that chain.
func HasUnclaimedJumps(ctx context.Context) bool { return hostfirewall.HasUnclaimedJumps(ctx) }
