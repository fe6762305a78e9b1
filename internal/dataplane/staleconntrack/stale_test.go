package staleconntrack

import (
	"net/netip"
	"testing"

	"sluice/internal/linux/conntrack"
	"sluice/internal/model"
	"sluice/internal/netutil"
)

func newUDPFrontend(at string, serving ...string) *model.Frontend {
	where := netip.MustParseAddrPort(at)
	f := &model.Frontend{Key: netutil.Key{Addr: where.Addr(), Port: where.Port(), Protocol: netutil.UDP}, ForwardingRule: &model.ForwardingRule{}}
	for _, backend := range serving {
		f.Serving = append(f.Serving, netip.MustParseAddrPort(backend))
	}
	return f
}

func TestWhichFlowsAreStale(t *testing.T) {
	const keptBackend, removedBackend = "10.244.0.1:53", "10.244.0.2:53"
	v, dirty := newPlanView(), dirtyFrontends{}
	v.applyChange(&model.Change{
		NodePortAddrs: model.Delta[netip.Addr]{Added: []netip.Addr{netip.MustParseAddr("192.0.2.1"), netip.MustParseAddr("192.0.2.2")}},
		Frontends:     []model.FrontendChange{{New: newUDPFrontend("192.0.2.2:30053", removedBackend)}},
	}, dirtyFrontends{})
	v.applyChange(&model.Change{Frontends: []model.FrontendChange{
		{Old: newUDPFrontend("10.96.0.1:53", keptBackend, removedBackend), New: newUDPFrontend("10.96.0.1:53", keptBackend)},
		{Old: newUDPFrontend("0.0.0.0:30053", keptBackend, removedBackend), New: newUDPFrontend("0.0.0.0:30053", keptBackend)},
		{Old: newUDPFrontend("10.96.0.2:53", removedBackend)},
	}}, dirty)

	for _, c := range []struct {
		description, destination, replySource string
		stale                                 bool
	}{
		{"its backend still serves", "10.96.0.1:53", keptBackend, false},
		{"its backend has gone", "10.96.0.1:53", removedBackend, true},
		{"it is older than the rules", "10.96.0.1:53", "10.96.0.1:53", true},
		{"its Service has gone", "10.96.0.2:53", removedBackend, true},
		{"it goes to the address itself, now that no Service has it", "10.96.0.2:53", "10.96.0.2:53", false},
		{"it came through the NodePort", "192.0.2.1:30053", removedBackend, true},
		{"it is for another node's NodePort", "192.0.2.9:30053", "192.0.2.9:30053", false},
		{"an external IP shadows the NodePort", "192.0.2.2:30053", removedBackend, false},
		{"something else translated it", "192.0.2.1:5353", removedBackend, false},
	} {
		f := conntrack.Flow{Protocol: netutil.UDP, Destination: netip.MustParseAddrPort(c.destination), ReplySource: netip.MustParseAddrPort(c.replySource)}
		if got := v.isStale(f, dirty, dirty.indexRanges()); got != c.stale {
			t.Errorf("stale is %v where %s", got, c.description)
		}
	}
}

func TestAddedBackendNeedsNoCleanup(t *testing.T) {
	dirty := dirtyFrontends{}
	newPlanView().applyChange(&model.Change{Frontends: []model.FrontendChange{
		{Old: newUDPFrontend("10.96.0.1:53", "10.244.0.1:53"), New: newUDPFrontend("10.96.0.1:53", "10.244.0.1:53", "10.244.0.2:53")},
	}}, dirty)
	if len(dirty) != 0 {
		t.Errorf("dirty frontends: %v", dirty)
	}
}
