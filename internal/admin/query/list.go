package query

import (
	"context"
	"fmt"
	"net/netip"
	"strings"

	"sluice/internal/admin/api"
	"sluice/internal/model"
	"sluice/internal/planner"
	"sluice/internal/source"
)

const stateConflict = "conflict"

// Services lists Services with their frontends.
func (q *Querier) Services(_ context.Context, f api.Filter) ([]api.Service, error) {
	views, err := q.listViews(f)
	services := make([]api.Service, len(views))
	for i, v := range views {
		s := api.Service{Namespace: v.Name.Namespace, Name: v.Name.Name, Skipped: v.Skipped.String()}
		for _, warning := range v.Warnings {
			s.Notices = append(s.Notices, warning.Message)
		}
		for _, member := range v.Split {
			s.Split = append(s.Split, api.SplitMember(member))
		}
		for _, claim := range v.Claims {
			s.Frontends = append(s.Frontends, convertFrontend(v, claim))
		}
		services[i] = s
	}
	return services, err
}

func convertFrontend(v planner.ServiceView, c planner.Claim) api.Frontend {
	f := api.Frontend{
		Port: c.Owner.Port, Kind: c.Kind.String(), Address: netip.AddrPortFrom(c.Addr, c.Port), LastPort: c.LastPort, Protocol: c.Protocol.String(),
	}
	if c.Winner != c.Frontend {
		f.State, f.Notes = stateConflict, []string{fmt.Sprintf("held by %s", c.Winner.Owner)}
		return f
	}
	inside := c.Actions[model.FromNode]
	f.State, f.Backends, f.OutsideBackends = inside.Verdict.String(), len(inside.Backends), len(c.Actions[model.FromOutside].Backends)
	if c.Algorithm != model.Random {
		f.Algorithm = c.Algorithm.String()
	}
	if c.Algorithm == model.ConsistentHash {
		f.HashKey = c.HashKey.String()
	}
	f.Notes = listFrontendNotes(v, c.Frontend)
	return f
}

func listFrontendNotes(v planner.ServiceView, f *model.Frontend) (notes []string) {
	switch {
	case v.HasLocalPolicy(f.Kind, model.FromNode):
		notes = append(notes, "Local")
	case v.HasLocalPolicy(f.Kind, model.FromOutside):
		notes = append(notes, fmt.Sprintf("Local: %d for outside clients", len(f.Actions[model.FromOutside].Backends)))
	}
	if f.AffinityTimeout != 0 {
		notes = append(notes, fmt.Sprint("affinity ", f.AffinityTimeout))
	}
	if f.HasSourceRanges {
		notes = append(notes, "source ranges")
	}
	if len(f.Ejected) > 0 {
		notes = append(notes, fmt.Sprint(len(f.Ejected), " ejected"))
	}
	if f.Algorithm != model.Random {
		notes = append(notes, describeAlgorithm(f))
	}
	if v.Split != nil {
		notes = append(notes, "split "+describeSplit(v.Split))
	}
	return notes
}

func describeAlgorithm(f *model.Frontend) string {
	if f.Algorithm == model.ConsistentHash {
		return fmt.Sprintf("%s of %s", f.Algorithm, f.HashKey)
	}
	return f.Algorithm.String()
}

// describeSplit writes a split as its annotation does.
func describeSplit(split []model.SplitMember) string {
	members := make([]string, len(split))
	for i, member := range split {
		members[i] = fmt.Sprint(member.Service, "=", member.Weight)
	}
	return strings.Join(members, ",")
}

// Endpoints lists each Service port's endpoints.
func (q *Querier) Endpoints(ctx context.Context, f api.Filter) ([]api.Port, error) {
	views, err := q.listViews(f)
	if err != nil {
		return nil, err
	}
	return q.listNamedPorts(ctx, views)
}

// listNamedPorts is listPorts with the endpoints' pods and nodes.
func (q *Querier) listNamedPorts(ctx context.Context, views []planner.ServiceView) ([]api.Port, error) {
	waitForDetails := q.startFetch(ctx, source.DetailsQuery{Services: listEndpointSources(views...)})
	ports, err := q.listPorts(ctx, views)
	details, detailsErr := waitForDetails()
	for i := range ports {
		port := &ports[i]
		addOwners(port.Endpoints, model.Name{Namespace: port.Namespace, Name: port.Name}, details)
		if detailsErr != nil {
			port.NamesError = detailsErr.Error()
		}
	}
	return ports, err
}

func (q *Querier) listPorts(ctx context.Context, views []planner.ServiceView) ([]api.Port, error) {
	ports := make([]api.Port, 0, len(views))
	for _, v := range views {
		for i, c := range v.Claims {
			if err := ctx.Err(); err != nil {
				return nil, err
			}
			if i == 0 || !isSamePort(c, v.Claims[i-1]) {
				ports = append(ports, api.Port{
					Namespace: v.Name.Namespace, Name: v.Name.Name, Port: c.Owner.Port, Protocol: c.Protocol.String(),
					Family: c.Family().String(), Endpoints: q.convertEndpoints(mergeEndpointSelections(v, v.Claims[i:]), c.Kind),
				})
			}
		}
	}
	return ports, nil
}

func isSamePort(a, b planner.Claim) bool { return a.Owner == b.Owner && a.Family() == b.Family() }

// mergeEndpointSelections leaves an endpoint out only if no frontend of the port gives it to any client.
// claims begins with the port's ClusterIP, whose shares are the ones shown.
func mergeEndpointSelections(v planner.ServiceView, claims []planner.Claim) []planner.EndpointSelection {
	selections := v.ListEndpointSelections(claims[0].Frontend, model.FromNode)
	last := 0
	for last+1 < len(claims) && isSamePort(claims[last+1], claims[0]) {
		last++
	}
	if claims[last].Kind == model.ClusterIP || !v.InternalLocal && !v.ExternalLocal {
		return selections
	}
	isUsedExternally := map[netip.Addr]bool{}
	for _, action := range claims[last].Actions {
		for _, backend := range action.Backends {
			isUsedExternally[backend.Addr()] = true
		}
	}
	for i := range selections {
		if isUsedExternally[selections[i].Addr] {
			selections[i].Exclusion = planner.Included
		}
	}
	return selections
}

func (q *Querier) convertEndpoints(selections []planner.EndpointSelection, kind model.Kind) []api.Endpoint {
	endpoints := make([]api.Endpoint, len(selections))
	for i, selection := range selections {
		e := api.Endpoint{
			Address: selection.Backend, State: "not ready", Local: selection.Local, Share: selection.Share, Member: selection.Member,
			HintedZones: selection.GetZoneHints(), LeftOut: q.describeExclusion(selection, kind),
		}
		if selection.Ready {
			e.State = "ready"
		} else if selection.Terminating {
			e.State = "terminating"
		}
		endpoints[i] = e
	}
	return endpoints
}

func (q *Querier) describeExclusion(selection planner.EndpointSelection, kind model.Kind) string {
	switch selection.Exclusion {
	case planner.NotReady:
		if selection.Terminating {
			return "it is terminating, and no longer serving"
		}
		return "it is not ready"
	case planner.Terminating:
		return "it is terminating, and ready endpoints come first"
	case planner.NotLocal:
		return "it is on another node, and " + getPolicyField(kind) + " is Local"
	case planner.ExcludedByTopology:
		return describeTopologyExclusion(selection.Hints)
	case planner.OverLimit:
		return "the Service exceeds a limit, and it is not in this node's subset"
	case planner.Ejected:
		return "it is ejected: " + q.Evidence(selection.Backend)
	case planner.Drained:
		return "its weight is 0, so it only keeps its established connections"
	}
	return ""
}

func describeTopologyExclusion(hints *model.Hints) string {
	switch {
	case len(hints.Nodes) == 0:
		return fmt.Sprintf("its topology hints are for another zone: %q", hints.Zones)
	case len(hints.Zones) == 0:
		return fmt.Sprintf("its topology hints are for another node: %q", hints.Nodes)
	}
	return fmt.Sprintf("its topology hints are for another node or zone: node %q, zone %q", hints.Nodes, hints.Zones)
}

// getPolicyField returns the Service field that holds the traffic policy for frontends of a kind.
func getPolicyField(kind model.Kind) string {
	if kind == model.ClusterIP {
		return "internalTrafficPolicy"
	}
	return "externalTrafficPolicy"
}
