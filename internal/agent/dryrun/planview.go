package dryrun

import (
	"maps"
	"net/netip"
	"time"

	"sluice/internal/model"
	"sluice/internal/netutil"
)

// planView is the plan, with the times of its recent changes.
type planView struct {
	index                 model.Index
	pods                  model.LocalTrafficDetector
	localhostNodePorts    [netutil.NumFamilies]bool
	clusterIPs, nodeAddrs map[netip.Addr]struct{}
	serviceRanges         map[netip.Prefix]struct{}

	replacedAt time.Time // of the latest change that concerns all frontends
	changedAt  map[netutil.Key]time.Time
}

func newPlanView(p *model.Plan, localhostNodePorts [netutil.NumFamilies]bool) *planView {
	v := &planView{
		index: model.NewIndex(), pods: p.LocalTraffic, localhostNodePorts: localhostNodePorts,
		clusterIPs: map[netip.Addr]struct{}{}, nodeAddrs: map[netip.Addr]struct{}{}, serviceRanges: map[netip.Prefix]struct{}{},
		changedAt: map[netutil.Key]time.Time{},
	}
	v.applyChange(&p.Change)
	return v
}

func (v *planView) applyChange(c *model.Change) {
	for _, change := range c.Frontends {
		v.index.SetFrontend(change.Key(), change.New)
	}
	c.ClusterIPs.ApplyTo(v.clusterIPs)
	c.NodeAddrs.ApplyTo(v.nodeAddrs)
	c.ServiceRanges.ApplyTo(v.serviceRanges)
	c.NodePortAddrs.ApplyTo(v.index.NodePortAddrs)
	v.index.NodePortRanges.Apply(c.NodePortRanges)
}

func (v *planView) recordChangeTime(c *model.Change, now time.Time) {
	for _, change := range c.Frontends {
		v.changedAt[change.Key()] = now
	}
	if !c.NodePortAddrs.Empty() || !c.NodePortRanges.Empty() {
		v.replacedAt = now
	}
}

func (v *planView) deleteChangeTimes(before time.Time) {
	maps.DeleteFunc(v.changedAt, func(_ netutil.Key, changedAt time.Time) bool { return changedAt.Before(before) })
}

// hasChangedSince reports whether the treatment of connections to destination may have changed after since.
func (v *planView) hasChangedSince(destination netutil.Key, since time.Time) bool {
	return v.replacedAt.After(since) || v.changedAt[destination].After(since) || v.changedAt[toNodePortKey(destination)].After(since)
}

func toNodePortKey(destination netutil.Key) netutil.Key {
	destination.Addr = destination.Family().Unspecified()
	return destination
}

func (v *planView) lookupFrontend(destination netutil.Key) *model.Frontend {
	f := v.index.Lookup(destination)
	if f == nil && destination.Addr.IsLoopback() && v.localhostNodePorts[destination.Family()] {
		return v.index.Frontends[toNodePortKey(destination)]
	}
	return f
}

func (v *planView) isNodeAddr(addr netip.Addr) bool {
	_, found := v.nodeAddrs[addr]
	return found || addr.IsLoopback()
}

func (v *planView) isInServiceRange(addr netip.Addr) bool {
	for prefix := range v.serviceRanges {
		if prefix.Contains(addr) {
			return true
		}
	}
	return false
}
