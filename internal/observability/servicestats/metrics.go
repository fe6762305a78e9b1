package servicestats

import (
	"context"
	"errors"
	"log/slog"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"sluice/internal/admin/api"
	"sluice/internal/model"
	"sluice/internal/planner"
)

const scrapeTimeout = 5 * time.Second

// Prometheus sets `namespace` and `service` on what it scrapes in a cluster, so the labels have other names.
var (
	serviceLabels = []string{"service_namespace", "service_name"}

	connectionsDesc = prometheus.NewDesc("sluice_service_connections_total",
		"New connections and UDP flows that were forwarded. Empty labels sum the Services past the limit.", serviceLabels, nil)
	rejectionsDesc = prometheus.NewDesc("sluice_service_rejections_total",
		"New connections that were rejected for lack of a backend. Empty labels sum the Services past the limit.", serviceLabels, nil)
	dropsDesc = prometheus.NewDesc("sluice_service_drops_total",
		"First packets of connections that a Local traffic policy or source ranges dropped. Empty labels sum the Services past the limit.", serviceLabels, nil)
	readyDesc = prometheus.NewDesc("sluice_service_ready_backends", "Endpoints that are ready.", serviceLabels, nil)

	flowsDesc     = prometheus.NewDesc("sluice_flows", "Entries in the data plane's own flow table.", nil, nil)
	flowLimitDesc = prometheus.NewDesc("sluice_flows_limit", "The size of the data plane's own flow table.", nil, nil)
)

// Describe is a part of prometheus.Collector.
func (*Collector) Describe(descriptions chan<- *prometheus.Desc) {
	for _, d := range []*prometheus.Desc{connectionsDesc, rejectionsDesc, dropsDesc, readyDesc, flowsDesc, flowLimitDesc} {
		descriptions <- d
	}
}

// Collect reads the counters for a scrape. If that fails, the last totals stand.
func (c *Collector) Collect(metrics chan<- prometheus.Metric) {
	ctx, cancel := context.WithTimeout(context.Background(), scrapeTimeout)
	defer cancel()
	c.mu.Lock()
	defer c.mu.Unlock()
	if err := c.readCounters(ctx); errors.Is(err, api.ErrNotReady) {
		return
	} else if err != nil {
		slog.Warn("Could not read the traffic counters", "err", err)
	}
	if c.flows.Limit > 0 {
		metrics <- prometheus.MustNewConstMetric(flowsDesc, prometheus.GaugeValue, float64(c.flows.Used))
		metrics <- prometheus.MustNewConstMetric(flowLimitDesc, prometheus.GaugeValue, float64(c.flows.Limit))
	}
	if c.limit == 0 {
		return
	}
	totals := func(t Totals, name model.Name) {
		metrics <- prometheus.MustNewConstMetric(connectionsDesc, prometheus.CounterValue, float64(t.Connections), name.Namespace, name.Name)
		metrics <- prometheus.MustNewConstMetric(rejectionsDesc, prometheus.CounterValue, float64(t.Rejections), name.Namespace, name.Name)
		metrics <- prometheus.MustNewConstMetric(dropsDesc, prometheus.CounterValue, float64(t.Drops), name.Namespace, name.Name)
	}
	totals(c.overflowTotals, model.Name{})
	views, _ := c.listViews(c.listExportedNames()) // it fails only before the first plan
	for _, v := range views {
		var t Totals
		if totalsEntry := c.services[v.Name]; totalsEntry != nil {
			t = totalsEntry.Totals
		}
		totals(t, v.Name)
		metrics <- prometheus.MustNewConstMetric(readyDesc, prometheus.GaugeValue, float64(countReadyBackends(v)), v.Name.Namespace, v.Name.Name)
	}
}

// listExportedNames returns all Services if they fit the limit, and otherwise the first that had traffic.
func (c *Collector) listExportedNames() (names []model.Name) {
	_ = c.planner(func(p *planner.Planner) {
		if p.CountServices() <= c.limit {
			names = p.ListServiceNames()
		}
	})
	if names != nil {
		return names
	}
	for name, totalsEntry := range c.services {
		if totalsEntry.hasSeries {
			names = append(names, name)
		}
	}
	return names
}
