package failover

import (
	"errors"
	"net/netip"
	"slices"
	"testing"
	"time"

	"sluice/internal/model"
)

var (
	outlier, remotePeer, localPeer = netip.MustParseAddrPort("10.0.2.1:80"), netip.MustParseAddrPort("10.0.2.2:80"), netip.MustParseAddrPort("10.0.1.1:80")
	client, otherClient            = netip.MustParseAddr("10.0.1.8"), netip.MustParseAddr("10.0.1.9")
	start                          = time.Unix(1000, 0)
)

// runDetection runs one detection of outlier: an attempt of client goes unanswered, and only reachable backends answer probes.
func runDetection(d *outlierDetector, at time.Time, peerInfo peerBackends, answers LastSeen, reachable ...netip.AddrPort) (probed []netip.AddrPort) {
	unanswered, now := LastSeen{{outlier, client}: at}, at.Add(unansweredThreshold)
	for _, backend := range d.listSuspects(unanswered, now) {
		d.startProbing(backend, peerInfo, now)
	}
	d.recordFailures(unanswered)
	for range 2 {
		for _, r := range d.scheduleProbes(now) {
			outcome := probeTimedOut
			if slices.ContainsFunc(r.targets, func(b netip.AddrPort) bool { return slices.Contains(reachable, b) }) {
				outcome = probeSucceeded
			}
			probed = append(probed, r.targets[0])
			d.handleProbeResult(r, outcome, func() (LastSeen, error) { return answers, nil }, now)
		}
	}
	return probed
}

func newDetector() *outlierDetector {
	return &outlierDetector{backends: map[netip.AddrPort]*backendHealth{}}
}

func TestOutlierEjectionCriteria(t *testing.T) {
	both := peerBackends{peers: map[netip.AddrPort]bool{remotePeer: false, localPeer: true}}
	before, after := start.Add(-time.Second), start.Add(time.Second)
	type list = []netip.AddrPort
	for name, c := range map[string]struct {
		peerInfo          peerBackends
		answers           LastSeen
		reachable, probed list
		ejected           bool
	}{
		"a peer answers the same client":    {both, LastSeen{{remotePeer, client}: after}, nil, list{outlier}, true},
		"it answered that client until now": {both, LastSeen{{remotePeer, client}: after, {outlier, client}: before, {outlier, otherClient}: before}, nil, list{outlier}, true},
		"a probe reaches a remote peer":     {both, nil, list{remotePeer}, list{outlier, remotePeer}, true},
		"it is local, so no policy applies": {peerBackends{true, both.peers}, nil, nil, list{outlier}, true},
		"it answers a probe":                {both, LastSeen{{remotePeer, client}: after}, list{outlier}, list{outlier}, false},
		"it answers another client":         {both, LastSeen{{remotePeer, client}: after, {outlier, otherClient}: after}, nil, list{outlier}, false},
		"it lately answered only another":   {both, LastSeen{{remotePeer, client}: after, {outlier, otherClient}: before}, nil, list{outlier}, false},
		"peers answer only other clients":   {both, LastSeen{{remotePeer, otherClient}: after}, list{localPeer}, list{outlier, remotePeer}, false},
		"only a local peer could tell":      {peerBackends{peers: map[netip.AddrPort]bool{localPeer: true}}, nil, list{localPeer}, list{outlier}, false},
		"it is the only backend, or none":   {peerBackends{}, nil, nil, nil, false},
	} {
		d := newDetector()
		probed := runDetection(d, start, c.peerInfo, c.answers, c.reachable...)
		if ejected := slices.Contains(d.listDead(), model.DeadBackend{AddrPort: outlier, PolicyExcluded: true}); ejected != c.ejected || !slices.Equal(probed, c.probed) {
			t.Errorf("%s: ejected %v after probing %v", name, ejected, probed)
		}
	}
}

func TestEjectionTimeDoublesUpToMaximum(t *testing.T) {
	d, now := newDetector(), start
	for _, ejectionTime := range []time.Duration{15 * time.Second, 30 * time.Second, time.Minute, 2 * time.Minute, 4 * time.Minute, 4 * time.Minute} {
		runDetection(d, now, peerBackends{true, map[netip.AddrPort]bool{remotePeer: false}}, nil)
		now = now.Add(unansweredThreshold + ejectionTime)
		rounds := d.scheduleProbes(now)
		if len(d.listDead()) != 1 || len(rounds) != 1 {
			t.Fatalf("at the end of %s: dead %v, probes %v", ejectionTime, d.listDead(), rounds)
		}
		now = now.Add(time.Millisecond)
		d.scheduleProbes(now)
		if len(d.listDead()) != 0 {
			t.Fatalf("still ejected after %s", ejectionTime)
		}
		d.handleProbeResult(rounds[0], probeTimedOut, nil, now)
		if suspects := d.listSuspects(LastSeen{{outlier, client}: now.Add(-time.Second)}, now); len(suspects) > 0 {
			t.Fatal("an attempt from before the ejection expired starts probes")
		}
		now = now.Add(time.Second)
	}
	d.scheduleProbes(now.Add(time.Hour))
	if len(d.backends) > 0 {
		t.Error("the backend's entry was not deleted")
	}
}

func TestFailedReadOfAnswersEjectsNothing(t *testing.T) {
	for readErr, expectedCount := range map[error]int{nil: 1, errors.New("dump interrupted"): 0} {
		d := newDetector()
		d.startProbing(outlier, peerBackends{local: true, peers: map[netip.AddrPort]bool{remotePeer: false}}, start)
		for _, r := range d.scheduleProbes(start) {
			d.handleProbeResult(r, probeTimedOut, func() (LastSeen, error) { return nil, readErr }, start)
		}
		if dead := d.listDead(); len(dead) != expectedCount {
			t.Errorf("with error %v: dead backends are %v, expected %d", readErr, dead, expectedCount)
		}
	}
}
