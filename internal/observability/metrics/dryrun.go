package metrics

import "github.com/prometheus/client_golang/prometheus"

// AddDryRun exports the outcomes of a dry run's comparisons.
func (m *Metrics) AddDryRun(countConnections func() map[string]int64) {
	description := prometheus.NewDesc("sluice_dry_run_connections_total", "New Service connections that were compared with the plan.", []string{"result"}, nil)
	m.Registry.MustRegister(prometheus.CollectorFunc(func(out chan<- prometheus.Metric) {
		for result, count := range countConnections() {
			out <- prometheus.MustNewConstMetric(description, prometheus.CounterValue, float64(count), result)
		}
	}))
}
