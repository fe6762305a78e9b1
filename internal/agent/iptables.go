package agent

import "sluice/internal/observability/metrics"

// addIPTablesMetrics exports kube-proxy's iptables metrics if the main data plane has a RuleReporter.
func (a *agent) addIPTablesMetrics() {
	rules := a.selection.Main.GetFeatures().Rules
	if rules == nil {
		return
	}
	none := func() uint64 { return 0 }
	from := metrics.IPTables{Rules: rules.RuleStats, InvalidDropped: none, LocalhostFlows: none}
	for _, auxiliary := range a.selection.Auxiliaries {
		features := auxiliary.GetFeatures()
		if features.ResetGuard != nil {
			from.InvalidDropped = features.ResetGuard.DroppedResets
		}
		if features.LocalhostFlows != nil {
			from.LocalhostFlows = features.LocalhostFlows.CountConnections
		}
	}
	a.metrics.AddIPTables(from)
}
