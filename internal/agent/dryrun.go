package agent

import (
	"context"
	"errors"

	"sluice/internal/admin/api"
	"sluice/internal/agent/dryrun"
)

// prepareDryRun replaces the selected data planes by one that writes nothing.
func (a *agent) prepareDryRun() {
	a.dryRun = dryrun.New(a.cfg, a.selection.Mode, a.selection.Main.GetFeatures().Capabilities)
	a.metrics.AddDryRun(a.dryRun.CountConnections)
	a.selection.Reason = "this is a dry run, which changes nothing; " + a.selection.Reason
	a.selection.ReplaceDataPlanes(a.dryRun)
}

func (h *adminHandler) Compare(ctx context.Context) (*api.Comparison, error) {
	if h.agent.dryRun == nil {
		return nil, errors.New("this agent does not run with --dry-run; sluice verify compares its own rules with the plan")
	}
	return h.agent.dryRun.BuildReport(ctx, h.agent.reconciler.ReadPlanner)
}
