package l4proxy

import (
	"maps"
	"net/netip"
	"slices"
	"sync"

	"sluice/internal/model"
	"sluice/internal/netutil"
)

// flowCounter counts the flows of one frontend by their backend.
type flowCounter struct {
	mu    sync.Mutex
	flows map[netip.AddrPort]uint64 // the zero key has the total of removed backends
}

func (t *flowCounter) add(backend netip.AddrPort) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.flows == nil {
		t.flows = map[netip.AddrPort]uint64{}
	}
	t.flows[backend]++
}

// mergeRemovedBackends moves the counts of removed backends to the zero key, once they outnumber the current ones.
func (t *flowCounter) mergeRemovedBackends(f *model.Frontend) {
	const slack = 16
	inside, outside := f.Actions[model.FromNode].Backends, f.Actions[model.FromOutside].Backends
	t.mu.Lock()
	defer t.mu.Unlock()
	if len(t.flows) <= 2*(len(inside)+len(outside))+slack {
		return
	}
	kept := map[netip.AddrPort]uint64{}
	for _, backend := range slices.Concat(inside, outside).ListAddrs() {
		if n := t.flows[backend]; n > 0 {
			kept[backend] = n
			delete(t.flows, backend)
		}
	}
	for _, n := range t.flows {
		kept[netip.AddrPort{}] += n
	}
	t.flows = kept
}

// EachCount reports how many connections and UDP sessions each frontend has led to each backend.
// The zero backend stands for former ones. Visit must not block.
func (r *Relay) EachCount(visit func(key netutil.Key, backend netip.AddrPort, flows uint64)) {
	r.tableMu.RLock()
	frontends := maps.Clone(r.frontends)
	r.tableMu.RUnlock()
	for key, entry := range frontends {
		entry.flowCounts.mu.Lock()
		for backend, flows := range entry.flowCounts.flows {
			visit(key, backend, flows)
		}
		entry.flowCounts.mu.Unlock()
	}
}
