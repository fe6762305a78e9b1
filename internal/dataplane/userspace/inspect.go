package userspace

import (
	"context"
	"fmt"
	"net/netip"

	"sluice/internal/dataplane"
	"sluice/internal/model"
	"sluice/internal/netutil"
)

// GetFeatures implements dataplane.DataPlane.
func (d *DataPlane) GetFeatures() dataplane.Features {
	capabilities := dataplane.UserspaceCapabilities
	if d.prerequisites != nil && d.redirect == nil { // Init has found no redirector
		capabilities.MaxRangeLength = maxDirectRangeLength
	}
	return dataplane.Features{Capabilities: capabilities, Inspector: d, Releaser: d, Tables: d, Connections: d}
}

// getInspector returns the redirector's, or nil.
func (d *DataPlane) getInspector() dataplane.Inspector {
	if d.redirect == nil {
		return nil
	}
	return d.redirect.kernel.GetFeatures().Inspector
}

// Verify covers the redirects, the relay's table and its sockets.
func (d *DataPlane) Verify(ctx context.Context, p *model.Plan) (differences []string, err error) {
	for _, t := range d.table.diffPlan(p).Frontends {
		if t.New == nil {
			differences = append(differences, fmt.Sprintf("%s: the relay has a frontend that the plan lacks", t.Key()))
		} else {
			differences = append(differences, d.verifyRelay(t.New)...)
		}
	}
	if kernel := d.getInspector(); kernel != nil {
		more, err := kernel.Verify(ctx, d.redirect.translatePlan(p))
		return append(differences, more...), err
	}
	return differences, nil
}

// VerifyFrontend is Verify for one frontend.
func (d *DataPlane) VerifyFrontend(ctx context.Context, f *model.Frontend) ([]string, error) {
	differences := d.verifyRelay(f)
	if kernel := d.getInspector(); kernel != nil {
		if stub := d.redirect.newTranslator().translate(f); stub != nil {
			more, err := kernel.VerifyFrontend(ctx, stub)
			return append(differences, more...), err
		}
	}
	return differences, nil
}

func (d *DataPlane) verifyRelay(f *model.Frontend) (differences []string) {
	if !f.Equal(d.table.index.Frontends[f.Key]) {
		return []string{fmt.Sprintf("%s of %s: the relay does not have the planned frontend", f.Key, f.Owner)}
	}
	if f.Protocol == netutil.SCTP {
		return []string{fmt.Sprintf("%s of %s: not served: SCTP is unsupported in userspace mode", f.Key, f.Owner)}
	}
	for _, key := range d.direct.listSocketKeys(f.Key) {
		if err := d.direct.failed[key]; err != nil {
			differences = append(differences, fmt.Sprintf("%s of %s: not served: %v", key, f.Owner, err))
		}
	}
	return differences
}

// ReadCounters has the relay's counts by backend, and the redirector's of what never reached the relay.
func (d *DataPlane) ReadCounters(ctx context.Context) (traffic dataplane.Counters, err error) {
	running := d.relay.Load()
	if running == nil {
		return traffic, nil
	}
	running.EachCount(func(key netutil.Key, backend netip.AddrPort, flows uint64) {
		traffic.Counts = append(traffic.Counts, dataplane.Count{Key: key, Backend: backend, Connections: flows})
	})
	traffic.Flows, traffic.FlowLimit = running.Sockets()
	kernel := d.getInspector()
	if kernel == nil {
		return traffic, nil
	}
	redirected, err := kernel.ReadCounters(ctx)
	for _, count := range redirected.Counts {
		if f := d.table.find(count.Key); f == nil || !isOwnBackend(f) {
			count.Connections = 0
		}
		if count.Connections > 0 || count.Rejections > 0 || count.Drops > 0 {
			traffic.Counts = append(traffic.Counts, count)
		}
	}
	return traffic, err
}

// ListConnections implements dataplane.ConnectionLister.
func (d *DataPlane) ListConnections() []dataplane.Connection {
	if running := d.relay.Load(); running != nil {
		return running.ListConnections()
	}
	return nil
}

// TableUsage has the relay's tables. The redirector's hold no affinity entry.
func (d *DataPlane) TableUsage(context.Context) ([]dataplane.TableUsage, error) {
	if running := d.relay.Load(); running != nil {
		return running.TableUsage(), nil
	}
	return nil, nil
}
