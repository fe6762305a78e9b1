package agent

import (
	"context"
	"log/slog"
	"sync"
	"time"

	"sluice/internal/admin/api"
	"sluice/internal/async"
	"sluice/internal/dataplane"
	"sluice/internal/dataplane/registry"
	"sluice/internal/observability/metrics"
)

// tableMonitor logs, counts and shows the data planes' bounded tables that are full.
type tableMonitor struct {
	planes  []registry.Plane
	period  time.Duration
	metrics *metrics.Metrics

	mu     sync.Mutex // also serializes the calls of TableUsage
	states map[tableID]*tableState
}

type tableID struct{ dataPlane, name string }

type tableState struct {
	overflowCount uint64
	overflowedAt  time.Time
	full          bool
}

func newTableMonitor(planes []registry.Plane, period time.Duration, m *metrics.Metrics) *tableMonitor {
	return &tableMonitor{planes: planes, period: period, metrics: m, states: map[tableID]*tableState{}}
}

func (m *tableMonitor) run(ctx context.Context) {
	for ; ctx.Err() == nil; _ = async.Sleep(ctx, m.period) {
		m.readTables(ctx)
	}
}

func (m *tableMonitor) readTables(ctx context.Context) (tables []api.Table) {
	m.mu.Lock()
	defer m.mu.Unlock()
	for _, plane := range m.planes {
		reporter := plane.GetFeatures().Tables
		if reporter == nil {
			continue
		}
		usages, err := reporter.TableUsage(ctx)
		if err != nil && ctx.Err() == nil {
			slog.Warn("Could not read the usage of a table", "dataplane", plane.Name, "err", err)
		}
		for _, usage := range usages {
			tables = append(tables, m.recordUsage(plane.Name, usage))
		}
	}
	return tables
}

// recordUsage counts a table as full for one sync period after it has overflowed, so that a short burst shows too.
func (m *tableMonitor) recordUsage(dataPlane string, usage dataplane.TableUsage) api.Table {
	id := tableID{dataPlane, usage.Name}
	state := m.states[id]
	if state == nil {
		state = &tableState{}
		m.states[id] = state
	}
	if usage.Overflows > state.overflowCount {
		state.overflowedAt = time.Now()
	}
	wasFull := state.full
	state.overflowCount, state.full = usage.Overflows, usage.Used >= usage.Limit || time.Since(state.overflowedAt) < m.period
	if state.full && !wasFull {
		slog.Warn("A table is full", "dataplane", dataPlane, "table", usage.Name, "used", usage.Used, "limit", usage.Limit, "effect", usage.Effect)
	} else if wasFull && !state.full {
		slog.Info("A table is no longer full", "dataplane", dataPlane, "table", usage.Name)
	}
	m.metrics.RecordTableUsage(dataPlane, usage, state.full)
	return api.Table{DataPlane: dataPlane, Name: usage.Name, Used: usage.Used, Limit: usage.Limit, Full: state.full, Effect: usage.Effect}
}
