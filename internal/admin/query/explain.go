package query

import (
	"context"
	"fmt"
	"net/netip"
	"slices"

	"sluice/internal/admin/api"
	"sluice/internal/model"
	"sluice/internal/netutil"
	"sluice/internal/planner"
	"sluice/internal/source"
)

// These bound the cost of explaining a Service with thousands of frontends.
const (
	maxKernelChecks    = 64 // each runs on the agent's loop, between two changes
	maxListedEndpoints = 50_000
)

// explainContext is what an explanation needs of the planner.
type explainContext struct {
	api.ExplainRequest
	view             planner.ServiceView
	claims           []planner.Claim
	fallback         planner.Fallback
	pods             model.LocalTrafficDetector
	nodePortAddrs    []netip.Addr
	nodePortRanges   []netip.Prefix
	ingressInterface string // on which From's packets arrive
	trafficSource    model.TrafficSource
	localhost        bool // the target is a NodePort on loopback

	kernelCheckCount, listedEndpointCount int
	slicePorts                            [netutil.NumFamilies]string // computed on first use
}

// Explain describes how new connections to the request's target are handled, and why they fail.
func (q *Querier) Explain(ctx context.Context, request api.ExplainRequest) (*api.Explanation, error) {
	if err := ValidateRequest(request); err != nil {
		return nil, err
	}
	t, _ := parseTarget(request.Target, request.Namespace)
	s := &explainContext{ExplainRequest: request}
	switch err := q.readContext(t, s); {
	case err != nil:
		return nil, err
	case t.key.Addr.IsValid() && len(s.claims) == 0:
		return q.explainUnmatched(ctx, t.key, s.fallback)
	case s.view.Service == nil:
		return nil, newNotFoundError("Service %s has just been deleted", t.service)
	case s.view.Skipped != model.Served:
		note := fmt.Sprintf("Service %s is skipped, because %s.", s.view.Name, s.view.Skipped)
		return &api.Explanation{Findings: []api.Finding{{Cause: api.CauseNoFrontend, Summary: note}}, Notes: []string{note}}, nil
	case len(s.claims) == 0:
		return nil, s.newPortNotFoundError(t)
	}
	return q.explainClaims(ctx, s)
}

func (q *Querier) explainClaims(ctx context.Context, s *explainContext) (*api.Explanation, error) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	waitForDetails := q.startFetch(ctx, source.DetailsQuery{Services: listEndpointSources(s.view), SpecOf: s.view.Name})
	waitForEvidence := q.startGathering(ctx, s)
	e := &api.Explanation{}
	for _, warning := range s.view.Warnings {
		e.Notes = append(e.Notes, fmt.Sprintf("Service %s: %s.", warning.Service, warning.Message))
	}
	for _, claim := range s.claims {
		if err := ctx.Err(); err != nil {
			return nil, err
		}
		e.Frontends = append(e.Frontends, q.explainFrontend(ctx, s, claim))
	}
	if s.listedEndpointCount >= maxListedEndpoints {
		e.Notes = append(e.Notes, fmt.Sprintf("Details end after %d endpoints. Name a port or an address for the other frontends.", maxListedEndpoints))
	}
	details, err := waitForDetails()
	if err != nil {
		e.Notes = append(e.Notes, fmt.Sprintf("Pod names, the selector and the target ports are unknown: %v.", err))
	}
	found := waitForEvidence()
	for i, claim := range s.claims {
		e.Frontends[i].Probe = found.frontendProbes[claim.Key]
		for _, treatment := range e.Frontends[i].Treatments {
			addOwners(treatment.Endpoints, s.view.Name, details)
			found.annotate(treatment.Endpoints, claim.Protocol)
		}
	}
	e.Notes = append(e.Notes, found.notes...)
	e.Findings = (&diagnosis{explainContext: s, frontends: e.Frontends, spec: details.GetSpec(s.view.Name), evidence: found}).listFindings()
	return e, ctx.Err()
}

// readContext leaves s.claims empty if the target has no frontend.
func (q *Querier) readContext(t target, s *explainContext) (err error) {
	if s.From.IsValid() && q.GetInterfaceTo != nil {
		s.ingressInterface = q.GetInterfaceTo(s.From)
	}
	var service model.Name
	switch {
	case !t.key.Addr.IsValid():
		service, err = q.ResolveService(t.service)
	case t.key.Port == 0:
		service, err = q.findServiceByAddress(t.key.Addr)
	}
	if err != nil {
		return err
	}
	return q.Read(func(p *planner.Planner) {
		s.pods, s.nodePortAddrs, s.nodePortRanges = p.LocalTrafficDetector(), p.NodePortAddrs(), p.NodePortRanges()
		if s.From.IsValid() {
			s.trafficSource = p.ClassifySource(s.From, s.ingressInterface)
		}
		if service == (model.Name{}) {
			q.readFrontend(p, t.key, s)
			return
		}
		s.view, _ = p.GetServiceView(service)
		s.claims = slices.DeleteFunc(t.selectClaims(s.view), func(c planner.Claim) bool { return !matchesFamily(s.From, c.Family()) })
	})
}

func (q *Querier) readFrontend(p *planner.Planner, key netutil.Key, s *explainContext) {
	tried := []netutil.Protocol{key.Protocol}
	if key.Protocol == 0 {
		tried = []netutil.Protocol{netutil.TCP, netutil.UDP, netutil.SCTP}
	}
	for _, key.Protocol = range tried {
		var f *model.Frontend
		if f, s.fallback = q.lookUpFrontend(p, key); f != nil {
			s.view, _ = p.GetServiceView(f.Owner.Service)
			s.claims, s.localhost = []planner.Claim{{Frontend: f, Winner: f}}, f.IsNodePort() && key.Addr.IsLoopback()
			return
		}
	}
}

// lookUpFrontend is Planner.LookupFrontend with localhost NodePorts.
func (q *Querier) lookUpFrontend(p *planner.Planner, key netutil.Key) (*model.Frontend, planner.Fallback) {
	f, fallback := p.LookupFrontend(key)
	if f == nil && q.LocalhostNodePorts && key.Addr == localhost && key.Protocol != netutil.SCTP {
		key.Addr = netip.IPv4Unspecified()
		f = p.GetFrontend(key)
	}
	return f, fallback
}

var localhost = netip.AddrFrom4([4]byte{127, 0, 0, 1})

func (s *explainContext) newPortNotFoundError(t target) error {
	if len(t.selectClaims(s.view)) > 0 {
		return newNotFoundError("Service %s has no %s frontend for a client at %s", s.view.Name, netutil.GetIPFamily(s.From), s.From)
	}
	var ports []string
	for _, port := range s.view.Ports {
		ports = append(ports, describePort(port.Name, port.Port, port.Protocol))
	}
	return newNotFoundError("Service %s has no port %q; it has %s", s.view.Name, t.port, joinTruncated(ports))
}

func (q *Querier) explainFrontend(ctx context.Context, s *explainContext, c planner.Claim) api.FrontendExplanation {
	a := api.FrontendExplanation{Service: c.Owner.Service.String(), Frontend: convertFrontend(s.view, c), Kernel: api.Kernel{Unchecked: "no agent was asked"}}
	a.Match = fmt.Sprintf("%s is the %s of Service %s", c.Key, c.Kind, c.Owner)
	if c.IsNodePort() {
		a.Match = fmt.Sprintf("%s port %d/%s is the NodePort of Service %s, on %s", c.Family(), c.Port, c.Protocol, c.Owner, s.describeNodePortAddrs(c.Family()))
	}
	if c.Winner != c.Frontend {
		a.Match += fmt.Sprintf(", but is not served: in this conflict the %s of Service %s wins.", c.Winner.Kind, c.Winner.Owner)
		a.Kernel.Unchecked = "the frontend is another Service's"
		return a
	}
	a.Match += "."
	if s.listedEndpointCount < maxListedEndpoints {
		a.Treatments = q.buildTreatments(s, c.Frontend)
	}
	for _, treatment := range a.Treatments {
		s.listedEndpointCount += len(treatment.Endpoints)
	}
	s.kernelCheckCount++
	switch {
	case q.Check == nil:
	case s.kernelCheckCount <= maxKernelChecks:
		a.Kernel = q.Check(ctx, c.Key)
	default:
		a.Kernel.Unchecked = fmt.Sprintf("only the first %d frontends are; name a port, or run sluice verify", maxKernelChecks)
	}
	return a
}

func (s *explainContext) describeNodePortAddrs(family netutil.IPFamily) string {
	if s.localhost {
		return "loopback"
	}
	var descriptions []string
	for _, addr := range s.nodePortAddrs {
		if netutil.GetIPFamily(addr) == family {
			descriptions = append(descriptions, addr.String())
		}
	}
	for _, prefix := range s.nodePortRanges {
		if netutil.GetIPFamily(prefix.Addr()) == family {
			descriptions = append(descriptions, prefix.String())
		}
	}
	if descriptions == nil {
		return "no address of this node (see nodePortAddresses)"
	}
	return joinTruncated(descriptions)
}
