package metrics

import (
	"github.com/prometheus/client_golang/prometheus"

	"sluice/internal/dataplane"
)

type tableMetrics struct {
	entries, limit *prometheus.GaugeVec
	full           *prometheus.CounterVec
}

func (m *Metrics) newTableMetrics() tableMetrics {
	labels := []string{"dataplane", "table"}
	return tableMetrics{
		entries: m.newGauge("sluice_table_entries", "Entries in a bounded table, read every sync period.", labels...),
		limit:   m.newGauge("sluice_table_limit", "The size of a bounded table.", labels...),
		full:    m.newCounter("sluice_table_full_total", "Readings that found a table full, or that it had overflowed.", labels...),
	}
}

// RecordTableUsage records one reading of a bounded table.
func (m *Metrics) RecordTableUsage(dataPlane string, usage dataplane.TableUsage, full bool) {
	m.tables.entries.WithLabelValues(dataPlane, usage.Name).Set(float64(usage.Used))
	m.tables.limit.WithLabelValues(dataPlane, usage.Name).Set(float64(usage.Limit))
	if counter := m.tables.full.WithLabelValues(dataPlane, usage.Name); full {
		counter.Inc()
	}
}
