// Package dryrun compares the plan with the connections that another proxy makes on the node, and
// lists the documented differences from kube-proxy that apply there. It changes nothing.
package dryrun

import (
	"context"
	"errors"
	"sync"
	"time"

	"sluice/internal/config"
	"sluice/internal/dataplane"
	"sluice/internal/linux/conntrack"
	"sluice/internal/model"
	"sluice/internal/netutil"
)

var errNothingWritten = errors.New("a dry run writes nothing to the kernel; sluice compare shows how kube-proxy's connections differ from the plan")

// DataPlane keeps the plan in memory, where the mode's data plane would write it to the kernel.
type DataPlane struct {
	cfg          *config.Config
	mode         config.Mode
	capabilities model.Capabilities

	mu      sync.Mutex
	plan    *planView // nil before the first sync
	batches [2][]conntrack.Entry
	results results
}

// New returns a data plane that stands in for that of mode.
func New(cfg *config.Config, mode config.Mode, capabilities model.Capabilities) *DataPlane {
	return &DataPlane{cfg: cfg, mode: mode, capabilities: capabilities}
}

// GetFeatures leaves UsesConntrack false, so that no conntrack entry is deleted.
func (d *DataPlane) GetFeatures() dataplane.Features {
	return dataplane.Features{Capabilities: d.capabilities, Inspector: d}
}

// FullSync stores the plan.
func (d *DataPlane) FullSync(_ context.Context, p *model.Plan) ([]netutil.Key, error) {
	plan := newPlanView(p, d.cfg.LocalhostNodePorts)
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.plan == nil {
		d.results.since = time.Now()
	} else {
		plan.replacedAt = time.Now()
	}
	d.plan = plan
	return nil, nil
}

// PartialSync stores a change.
func (d *DataPlane) PartialSync(_ context.Context, c *model.Change) error {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.plan.applyChange(c)
	d.plan.recordChangeTime(c, time.Now())
	return nil
}

// CheckPrerequisites is empty: the report says so if conntrack events are unavailable.
func (*DataPlane) CheckPrerequisites(context.Context) []dataplane.Prerequisite { return nil }

// DetectDrift finds none.
func (*DataPlane) DetectDrift(context.Context) error { return nil }

// CollectGarbage deletes the change times that no comparison needs any more.
func (d *DataPlane) CollectGarbage(context.Context) error {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.plan.deleteChangeTimes(d.getSettledBefore())
	return nil
}

// Remove has nothing to delete.
func (*DataPlane) Remove(context.Context) error { return nil }

// Close has nothing to release.
func (*DataPlane) Close() error { return nil }

// Verify fails.
func (*DataPlane) Verify(context.Context, *model.Plan) ([]string, error) {
	return nil, errNothingWritten
}

// VerifyFrontend fails.
func (*DataPlane) VerifyFrontend(context.Context, *model.Frontend) ([]string, error) {
	return nil, errNothingWritten
}

// ReadCounters returns none, since Sluice forwards nothing.
func (*DataPlane) ReadCounters(context.Context) (dataplane.Counters, error) {
	return dataplane.Counters{}, nil
}
