// Package metrics holds Sluice's Prometheus metrics: kube-proxy's, under their
// names, types and labels, and a few of its own.
package metrics

import (
	"slices"
	"strconv"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"
	"github.com/prometheus/client_golang/prometheus/promauto"

	"sluice/internal/dataplane/staleconntrack"
	"sluice/internal/model"
	"sluice/internal/netutil"
	"sluice/internal/planner"
)

const (
	kubeProxy = "kubeproxy_"
	syncRules = kubeProxy + "sync_proxy_rules_"
	ipFamily  = "ip_family"
)

var (
	syncBuckets = prometheus.ExponentialBuckets(0.001, 2, 15)
	// kube-proxy's buckets, on which the network programming SLO is measured.
	programmingBuckets = slices.Concat([]float64{0, 0.25, 0.5},
		prometheus.LinearBuckets(1, 1, 59), prometheus.LinearBuckets(60, 5, 12), prometheus.LinearBuckets(120, 30, 7))
)

// Metrics holds the agent's metrics. One sync serves all families, and counts in each.
type Metrics struct {
	Registry *prometheus.Registry
	factory  promauto.Factory
	families []netutil.IPFamily
	started  time.Time

	syncs, fullSyncs, partialSyncs         *prometheus.HistogramVec
	programming                            *prometheus.HistogramVec
	lastSync, lastQueued, noLocalEndpoints *prometheus.GaugeVec
	services, slices                       changeMetrics
	failures                               *prometheus.CounterVec
	modeFailures                           *prometheus.CounterVec // under kube-proxy's name for the mode, if it has one
	cleanupFailures                        *prometheus.CounterVec
	repairs                                *prometheus.CounterVec
	conflicts                              prometheus.Gauge
	healthz, livez                         *prometheus.CounterVec
	conntrackCleanups                      *prometheus.HistogramVec
	deletedConntrackEntries                *prometheus.CounterVec
	ejections                              prometheus.Counter
	ejected, synced                        prometheus.Gauge
	tables                                 tableMetrics
}

type changeMetrics struct {
	total   prometheus.Counter
	pending prometheus.Gauge
}

// New returns the metrics that every mode has.
func New() *Metrics {
	m := &Metrics{Registry: prometheus.NewRegistry(), started: time.Now()}
	m.factory = promauto.With(m.Registry)
	m.Registry.MustRegister(collectors.NewGoCollector(), collectors.NewProcessCollector(collectors.ProcessCollectorOpts{}))

	m.syncs = m.newHistogram(syncRules+"duration_seconds", "Time taken to bring the kernel up to date.", syncBuckets, ipFamily)
	m.fullSyncs = m.newHistogram(kubeProxy+"sync_full_proxy_rules_duration_seconds", "Duration of a full sync.", syncBuckets, ipFamily)
	m.partialSyncs = m.newHistogram(kubeProxy+"sync_partial_proxy_rules_duration_seconds", "Time taken to write a change.", syncBuckets, ipFamily)
	m.programming = m.newHistogram(kubeProxy+"network_programming_duration_seconds",
		"Time from the cause of an endpoint change until the kernel has it.", programmingBuckets, ipFamily)
	m.lastSync = m.newGauge(syncRules+"last_timestamp_seconds", "When the kernel was last known to be current.", ipFamily)
	m.lastQueued = m.newGauge(syncRules+"last_queued_timestamp_seconds", "When a change last arrived.", ipFamily)
	m.noLocalEndpoints = m.newGauge(syncRules+"no_local_endpoints_total",
		"Service ports with a Local traffic policy whose endpoints are all on other nodes.", "traffic_policy", ipFamily)
	m.services, m.slices = m.newChangeMetrics("service", "Service"), m.newChangeMetrics("endpoint", "EndpointSlice")
	m.healthz = m.newCounter(kubeProxy+"proxy_healthz_total", "Responses of /healthz.", "code")
	m.livez = m.newCounter(kubeProxy+"proxy_livez_total", "Responses of /livez.", "code")
	m.conntrackCleanups = m.newHistogram(kubeProxy+"conntrack_reconciler_sync_duration_seconds", "Time taken to look for stale UDP flows.", syncBuckets, ipFamily)
	m.deletedConntrackEntries = m.newCounter(kubeProxy+"conntrack_reconciler_deleted_entries_total", "Stale UDP flows that were ended.", ipFamily)

	m.failures = m.newCounter("sluice_sync_failures_total", "Writes that failed, and are retried.", "dataplane")
	m.repairs = m.newCounter("sluice_repairs_total", "Times that drift in Sluice's state was detected.", "dataplane")
	m.conflicts = m.newGauge("sluice_conflicts", "Frontends that a Service asks for and another holds.").WithLabelValues()
	m.cleanupFailures = m.newCounter(syncRules+"nftables_cleanup_failures_total", "Failures to remove an earlier proxy's rules.", ipFamily)
	m.ejections = m.newCounter("sluice_failover_ejections_total", "Times that a backend was ejected because it did not answer.").WithLabelValues()
	m.ejected = m.newGauge("sluice_failover_ejected_backends", "Backends that are ejected now.").WithLabelValues()
	m.synced = m.newGauge("sluice_synced", "1 once this process has written the plan to the kernel.").WithLabelValues()
	m.tables = m.newTableMetrics()
	m.addBuildInfo()
	return m
}

func (m *Metrics) newHistogram(name, help string, buckets []float64, labels ...string) *prometheus.HistogramVec {
	return m.factory.NewHistogramVec(prometheus.HistogramOpts{Name: name, Help: help, Buckets: buckets}, labels)
}

func (m *Metrics) newGauge(name, help string, labels ...string) *prometheus.GaugeVec {
	return m.factory.NewGaugeVec(prometheus.GaugeOpts{Name: name, Help: help}, labels)
}

func (m *Metrics) newCounter(name, help string, labels ...string) *prometheus.CounterVec {
	return m.factory.NewCounterVec(prometheus.CounterOpts{Name: name, Help: help}, labels)
}

func (m *Metrics) newChangeMetrics(name, kind string) changeMetrics {
	return changeMetrics{
		total:   m.newCounter(syncRules+name+"_changes_total", kind+" changes received.").WithLabelValues(),
		pending: m.newGauge(syncRules+name+"_changes_pending", kind+" changes that the kernel does not have yet.").WithLabelValues(),
	}
}

// SetMainDataPlane completes the metrics. It must come before any sync is recorded.
// failureMetric is the suffix of kube-proxy's counter of failed writes, or empty.
func (m *Metrics) SetMainDataPlane(name, failureMetric string, families []netutil.IPFamily) {
	m.families = families
	m.addPerFamily(m.cleanupFailures, 0)
	m.failures.WithLabelValues(name)
	m.repairs.WithLabelValues(name)
	if failureMetric != "" {
		m.modeFailures = m.newCounter(syncRules+failureMetric, "Writes that the kernel refused.", ipFamily)
		m.addPerFamily(m.modeFailures, 0)
	}
}

// AddSource exports the age of the source's objects.
func (m *Metrics) AddSource(getDataAge func() time.Duration) {
	m.factory.NewGaugeFunc(
		prometheus.GaugeOpts{Name: "sluice_data_age_seconds", Help: "Time since the source last knew its objects to be current."},
		func() float64 { return getDataAge().Seconds() })
}

// RecordUpdate counts an update.
func (m *Metrics) RecordUpdate(u model.Update) {
	m.services.add(len(u.Services.Set) + len(u.Services.Deleted))
	m.slices.add(len(u.Slices.Set) + len(u.Slices.Deleted))
}

// MarkQueued records that an update has arrived.
func (m *Metrics) MarkQueued() { m.setToCurrentTime(m.lastQueued) }

func (c changeMetrics) add(n int) {
	c.total.Add(float64(n))
	c.pending.Add(float64(n))
}

func (m *Metrics) setToCurrentTime(gauge *prometheus.GaugeVec) {
	for _, family := range m.families {
		gauge.WithLabelValues(family.String()).SetToCurrentTime()
	}
}

// RecordSync records a write that succeeded.
func (m *Metrics) RecordSync(took time.Duration, isFullSync bool) {
	kind := m.partialSyncs
	if isFullSync {
		kind = m.fullSyncs
	}
	for _, family := range m.families {
		m.syncs.WithLabelValues(family.String()).Observe(took.Seconds())
		kind.WithLabelValues(family.String()).Observe(took.Seconds())
	}
}

// RecordPlanState records that the kernel has the plan, and what the plan could not give.
func (m *Metrics) RecordPlanState(noLocalEndpoints planner.NoLocalEndpointsCount, conflicts int) {
	m.setToCurrentTime(m.lastSync)
	m.synced.Set(1)
	m.services.pending.Set(0)
	m.slices.pending.Set(0)
	m.conflicts.Set(float64(conflicts))
	for _, family := range m.families {
		m.noLocalEndpoints.WithLabelValues("internal", family.String()).Set(float64(noLocalEndpoints[family].Internal))
		m.noLocalEndpoints.WithLabelValues("external", family.String()).Set(float64(noLocalEndpoints[family].External))
	}
}

// RecordProgrammingLatency records that the kernel has an endpoint change. Those from before the start say nothing of the proxy.
func (m *Metrics) RecordProgrammingLatency(trigger planner.Trigger) {
	if trigger.Time.After(m.started) {
		m.programming.WithLabelValues(trigger.Family.String()).Observe(time.Since(trigger.Time).Seconds())
	}
}

// CountSyncFailure counts a failed write. The main data plane is the one that the mode names.
func (m *Metrics) CountSyncFailure(dataPlane string, main bool) {
	m.failures.WithLabelValues(dataPlane).Inc()
	if main && m.modeFailures != nil {
		m.addPerFamily(m.modeFailures, 1)
	}
}

// CountCleanupFailure counts a failure to remove an earlier proxy's rules.
func (m *Metrics) CountCleanupFailure() { m.addPerFamily(m.cleanupFailures, 1) }

func (m *Metrics) addPerFamily(counter *prometheus.CounterVec, n float64) {
	for _, family := range m.families {
		counter.WithLabelValues(family.String()).Add(n)
	}
}

// CountRepair counts drift.
func (m *Metrics) CountRepair(dataPlane string) { m.repairs.WithLabelValues(dataPlane).Inc() }

// RecordConntrackCleanup records a cleanup of stale conntrack entries.
func (m *Metrics) RecordConntrackCleanup(cleanup staleconntrack.Result) {
	m.conntrackCleanups.WithLabelValues(cleanup.Family.String()).Observe(cleanup.Duration.Seconds())
	m.deletedConntrackEntries.WithLabelValues(cleanup.Family.String()).Add(float64(cleanup.Deleted))
}

// RecordEjection counts an ejection, or its end.
func (m *Metrics) RecordEjection(isEjected bool) {
	if !isEjected {
		m.ejected.Dec()
		return
	}
	m.ejections.Inc()
	m.ejected.Inc()
}

// Healthz counts a response of /healthz.
func (m *Metrics) Healthz(status int) { m.healthz.WithLabelValues(strconv.Itoa(status)).Inc() }

// Livez counts a response of /livez.
func (m *Metrics) Livez(status int) { m.livez.WithLabelValues(strconv.Itoa(status)).Inc() }
