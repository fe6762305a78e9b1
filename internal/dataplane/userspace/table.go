package userspace

import (
	"maps"
	"net/netip"
	"slices"
	"sync"

	"sluice/internal/model"
	"sluice/internal/netutil"
)

// frontendTable is the plan as the data plane has it. The relay's goroutines read it
// under the lock; the data plane's methods, its only writers, read it without.
type frontendTable struct {
	mu    sync.RWMutex
	index model.Index // only a redirector delivers the connections to its NodePortRanges
	pods  model.LocalTrafficDetector
}

// find returns the frontend that a connection to an address meets, or nil.
func (t *frontendTable) find(key netutil.Key) *model.Frontend {
	t.mu.RLock()
	defer t.mu.RUnlock()
	return t.index.Lookup(key)
}

// classifySource derives the traffic source from addresses alone.
func (t *frontendTable) classifySource(client, originalDst netip.Addr) model.TrafficSource {
	t.mu.RLock()
	defer t.mu.RUnlock()
	_, isNodePortAddr := t.index.NodePortAddrs[client]
	return t.pods.ClassifySource(client, "", isNodePortAddr || client == originalDst || originalDst.IsLoopback())
}

// set deletes the key if f is nil.
func (t *frontendTable) set(key netutil.Key, f *model.Frontend) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.index.SetFrontend(key, f)
}

func (t *frontendTable) setPods(pods model.LocalTrafficDetector) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.pods = pods
}

func (t *frontendTable) setNodeRanges(delta model.Delta[netip.Prefix]) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.index.NodePortRanges.Apply(delta)
}

// setNodeAddrs returns the addresses that came or went. An alias is a Service's address, not the node's.
func (t *frontendTable) setNodeAddrs(delta model.Delta[netip.Addr], isAlias func(netip.Addr) bool) (moved []netip.Addr) {
	t.mu.Lock()
	defer t.mu.Unlock()
	for _, addr := range delta.Removed {
		if _, held := t.index.NodePortAddrs[addr]; held {
			delete(t.index.NodePortAddrs, addr)
			moved = append(moved, addr)
		}
	}
	for _, addr := range delta.Added {
		if !isAlias(addr) {
			t.index.NodePortAddrs[addr] = struct{}{}
			moved = append(moved, addr)
		}
	}
	return moved
}

// diffPlan returns a change that names each of the plan's frontends, and each that the plan lacks.
func (t *frontendTable) diffPlan(p *model.Plan) *model.Change {
	c := &model.Change{NodePortAddrs: model.Delta[netip.Addr]{Added: p.NodePortAddrs.Added}}
	c.NodePortRanges.Added = p.NodePortRanges.Added
	c.NodePortRanges.Removed = slices.DeleteFunc(slices.Clone(t.index.NodePortRanges), func(prefix netip.Prefix) bool {
		return slices.Contains(p.NodePortRanges.Added, prefix)
	})
	removed := maps.Clone(t.index.Frontends)
	for _, next := range p.Frontends {
		c.Frontends = append(c.Frontends, model.FrontendChange{Old: removed[next.Key()], New: next.New})
		delete(removed, next.Key())
	}
	for _, f := range removed {
		c.Frontends = append(c.Frontends, model.FrontendChange{Old: f})
	}
	removedAddrs := maps.Clone(t.index.NodePortAddrs)
	model.Delta[netip.Addr]{Removed: p.NodePortAddrs.Added}.ApplyTo(removedAddrs)
	for addr := range removedAddrs {
		if addr != localhost {
			c.NodePortAddrs.Removed = append(c.NodePortAddrs.Removed, addr)
		}
	}
	return c
}
