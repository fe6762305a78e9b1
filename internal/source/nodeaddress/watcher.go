package nodeaddress

import (
	"net/netip"
	"slices"
	"sync"

	"sluice/internal/async"
)

// Watcher follows the node's addresses and routes. Of the unicast routes it keeps only
// those that overlap a ServiceCIDR, so its memory does not grow with the cluster.
type Watcher struct {
	mu           sync.Mutex
	serviceCIDRs []netip.Prefix
	cidrsChanged async.Signal
}

// NewWatcher returns a watcher that does nothing before Run.
func NewWatcher() *Watcher { return &Watcher{cidrsChanged: async.NewSignal()} }

// SetServiceCIDRs sets the prefixes whose routes are reported. It does not block, and cidrs must not be modified afterwards.
func (w *Watcher) SetServiceCIDRs(cidrs []netip.Prefix) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if slices.Equal(w.serviceCIDRs, cidrs) {
		return
	}
	w.serviceCIDRs = cidrs
	w.cidrsChanged.Raise()
}
