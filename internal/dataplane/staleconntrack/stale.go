// Package staleconntrack deletes the conntrack entries of UDP flows whose backend or Service was removed.
// UDP has no close, so a client that keeps sending would otherwise stay on that backend forever.
// It also deletes the entries of TCP connection attempts that can never be answered: retransmissions,
// and any later connection from the same port, would match them for two minutes.
package staleconntrack

import (
	"net/netip"
	"slices"

	"sluice/internal/linux/conntrack"
	"sluice/internal/model"
	"sluice/internal/netutil"
)

// planView is the part of the plan that the Cleaner needs: the UDP frontends and the NodePort addresses.
type planView struct{ *model.Index }

// dirtyFrontends are the frontends that may have stale conntrack entries, each TCP one with its ejected backends.
type dirtyFrontends map[netutil.Key][]netip.AddrPort

func newPlanView() planView { return planView{new(model.NewIndex())} }

func (v planView) applyChange(c *model.Change, dirty dirtyFrontends) {
	c.NodePortAddrs.ApplyTo(v.NodePortAddrs)
	v.NodePortRanges.Apply(c.NodePortRanges)
	cache := removalCache{}
	for _, change := range c.Frontends {
		key := change.Key()
		// Not for every removed backend: those refuse, which ends an attempt, and each cleanup walks the whole table.
		if key.Protocol == netutil.TCP && change.New != nil && (change.Old == nil || !slices.Equal(change.Old.Ejected, change.New.Ejected)) {
			dirty[key] = change.New.Ejected
		}
		if key.Protocol != netutil.UDP {
			continue
		}
		v.SetFrontend(key, change.New)
		// A new frontend may have flows from before it existed, which go nowhere.
		if change.Old == nil || change.New == nil || cache.removesBackend(change) {
			dirty[key] = nil
		}
	}
	if len(c.NodePortAddrs.Added) == 0 && len(c.NodePortRanges.Added) == 0 {
		return
	}
	for key := range v.Frontends {
		if key.IsNodePort() {
			dirty[key] = nil
		}
	}
}

// removalCache lets the frontends that share a rule share one comparison of its versions.
type removalCache map[[2]*model.ForwardingRule]bool

func (c removalCache) removesBackend(change model.FrontendChange) bool {
	rules := [2]*model.ForwardingRule{change.Old.ForwardingRule, change.New.ForwardingRule}
	removes, cached := c[rules]
	if !cached {
		removes = slices.ContainsFunc(change.Old.Serving, func(b netip.AddrPort) bool { return !change.New.IsServing(b, b.Port()) })
		c[rules] = removes
	}
	return removes
}

// indexRanges returns the dirty port ranges.
func (d dirtyFrontends) indexRanges() (ranges model.RangeSet) {
	for key := range d {
		ranges.Set(key, true)
	}
	return ranges
}

// isStale reports whether f belongs to one of dirty and must be deleted. dirtyRanges is the result of indexRanges.
func (v planView) isStale(f conntrack.Flow, dirty dirtyFrontends, dirtyRanges model.RangeSet) bool {
	destination := netutil.Key{Addr: f.Destination.Addr(), Port: f.Destination.Port(), Protocol: f.Protocol}
	ejected, isDirty := dirty[destination]
	if !isDirty {
		ejected, isDirty = dirty[v.ResolveKey(destination)]
	}
	if key, found := dirtyRanges.Find(destination); found && !isDirty {
		ejected, isDirty = dirty[key], true
	}
	if !isDirty {
		return false
	}
	if f.Protocol == netutil.TCP {
		isEjected := func(backend netip.AddrPort) bool {
			return model.ResolvePort(backend, destination.Port) == f.ReplySource
		}
		return f.ReplySource == f.Destination || slices.ContainsFunc(ejected, isEjected)
	}
	if frontend := v.Lookup(destination); frontend != nil {
		return !frontend.IsServing(f.ReplySource, destination.Port)
	}
	return f.ReplySource != f.Destination
}
