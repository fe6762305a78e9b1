package failover

import (
	"net/netip"
	"slices"
	"time"

	"sluice/internal/model"
	"sluice/internal/netutil"
)

const (
	// removalRetention is as long as conntrack keeps an idle connection by default.
	removalRetention = 24 * time.Hour
	maxRemovals      = 1 << 15
)

// removalTracker records which backends were removed from which frontends, up to the latest maxRemovals.
type removalTracker struct {
	observer TrafficObserver
	byKey    map[netutil.Key]map[netip.AddrPort]time.Time
	queue    []removal // oldest first; some have been undone
}

type removal struct {
	RemovedBackend
	time time.Time
}

// memberCache holds the results that the frontends of one rule share, for one batch of changes.
type memberCache struct {
	members map[*model.ForwardingRule][]netip.AddrPort
	removed map[[2]*model.ForwardingRule][]netip.AddrPort
}

func newMemberCache() memberCache {
	return memberCache{map[*model.ForwardingRule][]netip.AddrPort{}, map[[2]*model.ForwardingRule][]netip.AddrPort{}}
}

// isMember reports whether f, which may be nil, has backend.
func (c memberCache) isMember(f *model.Frontend, backend netip.AddrPort) bool {
	if f == nil {
		return false
	}
	members, cached := c.members[f.ForwardingRule]
	if !cached {
		members = f.ListBackends()
		c.members[f.ForwardingRule] = members
	}
	return netutil.ContainsSorted(members, backend)
}

func (c memberCache) listRemoved(change model.FrontendChange) []netip.AddrPort {
	rules := [2]*model.ForwardingRule{change.Old.ForwardingRule}
	if change.New != nil {
		rules[1] = change.New.ForwardingRule
	}
	removed, cached := c.removed[rules]
	if !cached {
		removed = slices.DeleteFunc(change.Old.ListBackends(), func(backend netip.AddrPort) bool { return c.isMember(change.New, backend) })
		c.removed[rules] = removed
	}
	return removed
}

// applyChange records one change. It returns how many backends it has recorded as removed, which is at most maxCount.
func (r *removalTracker) applyChange(change model.FrontendChange, cache memberCache, maxCount int, now time.Time) (count int) {
	key := change.Key()
	for backend := range r.byKey[key] {
		if change.New != nil && !change.New.Failover || cache.isMember(change.New, backend) {
			r.deleteRemoval(RemovedBackend{key, backend})
		}
	}
	if change.Old == nil || !change.Old.Failover || change.New != nil && !change.New.Failover {
		return 0
	}
	removed := cache.listRemoved(change)
	removed = removed[:min(len(removed), maxCount)]
	for _, backend := range removed {
		if r.byKey[key] == nil {
			r.byKey[key] = map[netip.AddrPort]time.Time{}
		}
		r.byKey[key][backend] = now
		r.queue = append(r.queue, removal{RemovedBackend{key, backend}, now})
		r.observer.SetRemoved(RemovedBackend{key, backend}, true)
	}
	return len(removed)
}

func (r *removalTracker) deleteRemoval(removed RemovedBackend) {
	r.observer.SetRemoved(removed, false)
	delete(r.byKey[removed.Key], removed.Backend)
	if len(r.byKey[removed.Key]) == 0 {
		delete(r.byKey, removed.Key)
	}
}

func (r *removalTracker) deleteExpired(now time.Time) {
	for len(r.queue) > maxRemovals || len(r.queue) > 0 && now.Sub(r.queue[0].time) > removalRetention {
		if oldest := r.queue[0]; r.byKey[oldest.Key][oldest.Backend].Equal(oldest.time) {
			r.deleteRemoval(oldest.RemovedBackend)
		}
		r.queue = r.queue[1:]
	}
}
