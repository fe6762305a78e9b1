package query

import (
	"context"
	"fmt"
	"net/netip"
	"slices"
	"time"

	"sluice/internal/admin/api"
	"sluice/internal/admin/probe"
	"sluice/internal/model"
	"sluice/internal/netutil"
)

// maxFrontendProbes bounds the frontends that one explanation connects to.
const maxFrontendProbes = 16

// backendKey identifies a backend.
type backendKey = probe.Target

// evidence is what the node knows of real connections to a Service's backends.
type evidence struct {
	isOffline       bool
	backends        map[backendKey]*backendEvidence
	frontendProbes  map[netutil.Key]api.ProbeResult
	udpProbeSources map[netip.AddrPort]bool
	// hasConntrack says that the table was read, and watchedFor for how long refusals were received.
	hasConntrack bool
	watchedFor   time.Duration
	// lostCount is how many TCP packets were translated and then dropped on this node, while it was watched.
	lostCount int
	notes     []string
}

// backendEvidence is the evidence about one backend.
type backendEvidence struct {
	api.ObservedConnections
	probe api.ProbeResult
	// The idle times of the newest entries, where their counts are not 0.
	answeredIdleTime, unansweredIdleTime time.Duration
	failingClients                       []netip.Addr // some of those whose connections are unanswered
}

// startGathering probes and watches in the background. The returned function waits for the result.
func (q *Querier) startGathering(ctx context.Context, s *explainContext) (wait func() *evidence) {
	found := &evidence{isOffline: q.NodeTraffic == nil, backends: map[backendKey]*backendEvidence{}}
	backends := s.listTestableBackends()
	for _, backend := range backends {
		found.backends[backend] = &backendEvidence{}
	}
	done := make(chan struct{})
	go func() {
		defer close(done)
		if found.isOffline || len(backends) == 0 {
			return
		}
		if s.ProbeTimeout > 0 {
			found.runProbes(ctx, s, backends)
		}
		if err := newBackendWatch(q, s, found).run(ctx, s.Watch); err != nil {
			found.notes = append(found.notes, fmt.Sprintf("Conntrack's evidence is incomplete: %v.", err))
		}
	}()
	return func() *evidence { <-done; return found }
}

// listTestableBackends returns the backends of the request's clients, and the ejected ones. It leaves out
// those of port ranges, where a closed port is no fault.
func (s *explainContext) listTestableBackends() (backends []backendKey) {
	isVisited, isListed := map[*model.ForwardingRule]bool{}, map[backendKey]bool{}
	for _, c := range s.claims {
		if c.Winner != c.Frontend || c.IsRange() || isVisited[c.ForwardingRule] || len(backends) >= maxListedEndpoints {
			continue
		}
		isVisited[c.ForwardingRule] = true
		addrs := slices.Clone(c.Ejected)
		for _, class := range s.listClasses(c.Frontend) {
			addrs = append(addrs, c.Actions[class].Backends.ListAddrs()...)
		}
		for _, addr := range addrs {
			if key := (backendKey{Address: addr, Protocol: c.Protocol}); !isListed[key] {
				backends, isListed[key] = append(backends, key), true
			}
		}
	}
	return backends
}

func (found *evidence) runProbes(ctx context.Context, s *explainContext, backends []backendKey) {
	frontends := map[netutil.Key]probe.Target{}
	var targets []probe.Target
	for _, c := range s.claims {
		if addr := s.getProbeAddr(c.Frontend); addr.IsValid() && c.Winner == c.Frontend && len(frontends) < maxFrontendProbes {
			frontends[c.Key] = probe.Target{Address: netip.AddrPortFrom(addr, c.Port), Protocol: c.Protocol}
			targets = append(targets, frontends[c.Key])
		}
	}
	if maxBackends := probe.MaxTargets - len(targets); len(backends) > maxBackends {
		found.notes = append(found.notes, fmt.Sprintf("Only the first %d of %d backends were probed.", maxBackends, len(backends)))
	}
	results := probe.ConnectAll(ctx, append(targets, backends...), s.ProbeTimeout)
	found.frontendProbes, found.udpProbeSources = map[netutil.Key]api.ProbeResult{}, map[netip.AddrPort]bool{}
	for _, result := range results {
		found.udpProbeSources[result.Source] = true
	}
	for key, target := range frontends {
		found.frontendProbes[key] = results[target].Outcome
	}
	for key, backend := range found.backends {
		backend.probe = results[key].Outcome
	}
}

// getProbeAddr returns the address at which the node reaches f, or the zero one if its connections may not reach a backend.
func (s *explainContext) getProbeAddr(f *model.Frontend) netip.Addr {
	switch {
	case f.Actions[model.FromNode].Verdict != model.Forward || f.HasSourceRanges || f.IsRange():
		return netip.Addr{}
	case s.localhost:
		return localhost
	case !f.IsNodePort():
		return f.Addr
	}
	for _, addr := range s.nodePortAddrs {
		if netutil.GetIPFamily(addr) == f.Family() && addr.IsGlobalUnicast() {
			return addr
		}
	}
	return netip.Addr{}
}

// annotate copies the evidence into a list of endpoints.
func (found *evidence) annotate(endpoints []api.Endpoint, protocol netutil.Protocol) {
	for i := range endpoints {
		if backend := found.backends[backendKey{Address: endpoints[i].Address, Protocol: protocol}]; backend != nil {
			endpoints[i].Probe, endpoints[i].Observed = backend.probe, backend.ObservedConnections
		}
	}
}
