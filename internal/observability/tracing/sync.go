package tracing

import (
	"context"
	"slices"
	"time"

	"go.opentelemetry.io/otel/attribute"

	"sluice/internal/dataplane/staleconntrack"
	"sluice/internal/model"
	"sluice/internal/planner"
)

// maxNames is how many Services a trace names.
const maxNames = 16

// SyncTrace records one sync, or updates that required none.
type SyncTrace struct {
	ReceivedAt, DequeuedAt, PlannedAt, AppliedAt time.Time

	Mode     string
	Result   *planner.Result
	FullSync bool // the data plane got a full sync
	Err      error

	services, slices int // objects received
	names            []string
}

// RecordUpdate counts an update.
func (c *SyncTrace) RecordUpdate(u model.Update) {
	c.services += len(u.Services.Set) + len(u.Services.Deleted)
	c.slices += len(u.Slices.Set) + len(u.Slices.Deleted)
	for _, s := range u.Services.Set {
		c.addServiceName(s.Name)
	}
	for _, name := range u.Services.Deleted {
		c.addServiceName(name)
	}
	for _, s := range u.Slices.Set {
		c.addServiceName(model.Name{Namespace: s.Name.Namespace, Name: s.Service})
	}
}

func (c *SyncTrace) addServiceName(service model.Name) {
	if len(c.names) < maxNames && !slices.Contains(c.names, service.String()) {
		c.names = append(c.names, service.String())
	}
}

// RecordSync makes a trace. The observer adds the cleanup of stale conntrack entries, which comes later if at all.
func (t *Tracer) RecordSync(c *SyncTrace) staleconntrack.Observer {
	var added, changed, removed int
	for _, transition := range c.Result.Change.Frontends {
		switch {
		case transition.Old == nil:
			added++
			c.addServiceName(transition.New.Owner.Service)
		case transition.New == nil:
			removed++
			c.addServiceName(transition.Old.Owner.Service)
		default:
			changed++
			c.addServiceName(transition.New.Owner.Service)
		}
	}
	if !c.FullSync && c.Result.Change.Empty() && c.names == nil {
		return nil // such as a Node's heartbeat
	}
	names := attribute.StringSlice("sluice.services", c.names)
	if len(c.names) == 1 {
		names = attribute.String("sluice.service", c.names[0])
	}
	root := t.recordSpan(context.Background(), "change", c.ReceivedAt, c.AppliedAt, c.Err, names)
	t.recordSpan(root, "watch event", c.ReceivedAt, c.DequeuedAt, nil, names,
		attribute.Int("sluice.objects.services", c.services), attribute.Int("sluice.objects.endpointslices", c.slices))
	t.recordSpan(root, "plan", c.DequeuedAt, c.PlannedAt, nil,
		attribute.Int("sluice.frontends.added", added), attribute.Int("sluice.frontends.changed", changed),
		attribute.Int("sluice.frontends.removed", removed), attribute.Int("sluice.conflicts", len(c.Result.Conflicts)))
	if c.FullSync || !c.Result.Change.Empty() {
		t.recordSpan(root, "apply", c.PlannedAt, c.AppliedAt, c.Err, attribute.String("sluice.mode", c.Mode), attribute.Bool("sluice.whole", c.FullSync))
	}
	return func(s staleconntrack.Result) {
		t.recordSpan(root, "stale flow clean-up", s.Start, s.Start.Add(s.Duration), s.Err,
			attribute.String("sluice.family", s.Family.String()), attribute.Int("sluice.flows.deleted", s.Deleted))
	}
}
