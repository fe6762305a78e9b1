package metrics

import (
	"github.com/prometheus/client_golang/prometheus"

	"sluice/internal/dataplane"
)

// IPTables is where the metrics of iptables mode come from.
type IPTables struct {
	Rules          func() dataplane.RuleStats
	InvalidDropped func() uint64
	LocalhostFlows func() uint64
}

// AddIPTables exports the metrics that kube-proxy has in iptables mode alone.
func (m *Metrics) AddIPTables(from IPTables) {
	describe := func(name, help string, labels ...string) *prometheus.Desc {
		return prometheus.NewDesc(name, help, labels, nil)
	}
	total := describe(syncRules+"iptables_total", "Rules in the data plane's chains.", "table", ipFamily)
	last := describe(syncRules+"iptables_last", "Rules in the chains that the latest write touched.", "table", ipFamily)
	failures := describe(syncRules+"iptables_partial_restore_failures_total", "Changes that could not be written.", ipFamily)
	invalid := describe(kubeProxy+"iptables_ct_state_invalid_dropped_packets_total", "Forwarded resets that were dropped as invalid.")
	localhost := describe(kubeProxy+"iptables_localhost_nodeports_accepted_packets_total", "Connections and flows to NodePorts on localhost.")
	m.Registry.MustRegister(prometheus.CollectorFunc(func(out chan<- prometheus.Metric) {
		stats := from.Rules()
		for _, count := range stats.Tables {
			out <- prometheus.MustNewConstMetric(total, prometheus.GaugeValue, float64(count.Total), count.Table, count.Family.String())
			out <- prometheus.MustNewConstMetric(last, prometheus.GaugeValue, float64(count.Last), count.Table, count.Family.String())
		}
		for _, family := range m.families {
			out <- prometheus.MustNewConstMetric(failures, prometheus.CounterValue, float64(stats.FailedChanges[family]), family.String())
		}
		out <- prometheus.MustNewConstMetric(invalid, prometheus.CounterValue, float64(from.InvalidDropped()))
		out <- prometheus.MustNewConstMetric(localhost, prometheus.CounterValue, float64(from.LocalhostFlows()))
	}))
}
