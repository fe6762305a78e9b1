package reconciler

import (
	"log/slog"

	"sluice/internal/admin/api"
	"sluice/internal/dataplane/staleconntrack"
	"sluice/internal/model"
	"sluice/internal/observability/tracing"
	"sluice/internal/planner"
	"sluice/internal/source/apiserver"
)

// recordSync reports a sync in the log, the metrics and any trace. The observer is for the trace.
func (r *Reconciler) recordSync(trace *tracing.SyncTrace) (cleanupObserver staleconntrack.Observer) {
	if r.options.Tracer != nil {
		cleanupObserver = r.options.Tracer.RecordSync(trace)
	}
	if trace.Err != nil || !trace.FullSync && trace.Result.Change.Empty() {
		return cleanupObserver
	}
	took, frontends := trace.AppliedAt.Sub(trace.DequeuedAt), len(trace.Result.Change.Frontends)
	r.options.Metrics.RecordSync(took, trace.FullSync)
	if trace.FullSync {
		frontends = r.planner.CountFrontends()
		slog.Info("Full sync complete", "frontends", frontends, "took", took)
	} else {
		slog.Debug("Partial sync complete", "frontends", frontends, "took", took)
	}
	r.options.Status.update(func(p *api.Progress) {
		p.LastChange = api.Change{Time: trace.AppliedAt, LatencySeconds: trace.AppliedAt.Sub(trace.ReceivedAt).Seconds(), Frontends: frontends}
	})
	return cleanupObserver
}

func (r *Reconciler) reportWarnings(step *planner.Result) {
	for _, conflict := range step.Conflicts {
		slog.Warn("Two Services claim one frontend", "frontend", conflict.Key, "served", conflict.Winner, "skipped", conflict.Loser)
		r.postWarning(conflict.Loser.Service, "FrontendConflict", "Serve", conflict.String())
	}
	for _, warning := range step.Warnings {
		slog.Warn("Ignoring Service field", "service", warning.Service, "reason", warning.Message)
		r.postWarning(warning.Service, warning.Reason, "Serve", warning.Message)
	}
}

func (r *Reconciler) reportHealthPort(check planner.HealthCheck, err error) {
	slog.Error("Could not open a health check node port; will try again", "service", check.Service, "err", err)
	r.postWarning(check.Service, "FailedToStartServiceHealthcheck", "Listen", err.Error())
}

// postWarning needs the planner's lock, or the loop's goroutine.
func (r *Reconciler) postWarning(service model.Name, reason, action, note string) {
	r.options.PostEvent(apiserver.Event{Service: r.planner.GetService(service), Warning: true, Reason: reason, Action: action, Note: note})
}

// PostWarning posts an event about a Service.
func (r *Reconciler) PostWarning(service model.Name, reason, action, note string) {
	_ = r.ReadPlanner(func(*planner.Planner) { r.postWarning(service, reason, action, note) }) // without a plan there is no Service
}
