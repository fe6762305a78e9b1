package agent

import (
	"fmt"
	"log/slog"
	"time"

	"golang.org/x/time/rate"

	"sluice/internal/failover"
	"sluice/internal/model"
)

// Rate-limit ejection events: when a node fails, every other node ejects its pods.
const (
	ejectionEventInterval = time.Minute
	ejectionEventBurst    = 5
)

// newEjectionReporter's function runs on the monitor's goroutine.
func (a *agent) newEjectionReporter() func(failover.Ejection, bool) {
	events := rate.NewLimiter(rate.Every(ejectionEventInterval), ejectionEventBurst)
	return func(e failover.Ejection, ejected bool) {
		a.metrics.RecordEjection(ejected)
		if !ejected {
			slog.Info("A backend is no longer ejected", "backend", e.Backend, "services", formatNames(e.Services))
			return
		}
		slog.Warn("Ejected a backend", "backend", e.Backend, "services", formatNames(e.Services), "evidence", e.Evidence)
		for _, service := range e.Services {
			if events.Allow() {
				note := fmt.Sprintf("Node %s has ejected %s: %s", a.cfg.Policy.NodeName, e.Backend, e.Evidence)
				a.reconciler.PostWarning(service, "BackendEjected", "Failover", note)
			}
		}
	}
}

func formatNames(names []model.Name) []string {
	formatted := make([]string, len(names))
	for i, name := range names {
		formatted[i] = name.String()
	}
	return formatted
}
