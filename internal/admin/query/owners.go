package query

import (
	"context"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"time"

	"sluice/internal/admin/api"
	"sluice/internal/model"
	"sluice/internal/planner"
	"sluice/internal/source"
)

const (
	// A command goes on without names if the source takes longer than these.
	detailsTimeout     = 2 * time.Second
	bulkDetailsTimeout = 10 * time.Second // for more than maxQuickServices
	maxQuickServices   = 100
)

// startFetch fetches details in the background. The returned function waits for them.
func (q *Querier) startFetch(ctx context.Context, query source.DetailsQuery) (wait func() (source.Details, error)) {
	timeout := detailsTimeout
	if len(query.Services) > maxQuickServices {
		timeout = bulkDetailsTimeout
	}
	var details source.Details
	var err error
	done := make(chan struct{})
	go func() {
		defer close(done)
		ctx, cancel := context.WithTimeout(ctx, timeout)
		defer cancel()
		if len(query.Services) > 0 {
			details, err = q.FetchDetails(ctx, query)
		}
	}()
	return func() (source.Details, error) { <-done; return details, err }
}

// listEndpointSources returns the Services whose endpoints the views use: their own, and their split members'.
func listEndpointSources(views ...planner.ServiceView) (names []model.Name) {
	for _, v := range views {
		names = append(names, v.Name)
		for _, member := range v.Split {
			names = append(names, model.Name{Namespace: v.Name.Namespace, Name: member.Service})
		}
	}
	return names
}

// addOwners sets the pod and the node of each of a Service's endpoints.
func addOwners(endpoints []api.Endpoint, service model.Name, details source.Details) {
	for i := range endpoints {
		e, from := &endpoints[i], service
		if e.Member != "" {
			from.Name = e.Member
		}
		owner := details.GetOwner(from, e.Address.Addr())
		e.Pod, e.Node = owner.Pod, owner.Node
	}
}

// forEachOwnSlice visits the slices of some Services, under the planner's lock.
func (q *Querier) forEachOwnSlice(names []model.Name, visit func(model.Name, *model.EndpointSlice)) error {
	return planner.ForEachService(q.Read, names, func(p *planner.Planner, name model.Name) {
		for _, slice := range p.GetOwnSlices(name) {
			visit(name, slice)
		}
	})
}

// findServicesByEndpoint returns, for each of addrs, those of the named Services that have it as an endpoint.
func (q *Querier) findServicesByEndpoint(names []model.Name, addrs []netip.Addr) (map[netip.Addr][]model.Name, error) {
	found := make(map[netip.Addr][]model.Name, len(addrs))
	for _, addr := range addrs {
		found[addr] = nil
	}
	err := q.forEachOwnSlice(names, func(name model.Name, slice *model.EndpointSlice) {
		for _, e := range slice.Endpoints {
			if services, isRequested := found[e.Addr]; isRequested {
				found[e.Addr] = append(services, name)
			}
		}
	})
	return found, err
}

// ownerIndex names the pods that have some addresses. The proxy's role may not read pods, so it knows only endpoints.
type ownerIndex struct {
	servicesByAddr map[netip.Addr][]model.Name
	details        source.Details
}

func (q *Querier) buildOwnerIndex(ctx context.Context, request api.OwnersRequest) (index ownerIndex, err error) {
	views, err := q.listViews(request.Filter)
	if err != nil {
		return index, err
	}
	if index.servicesByAddr, err = q.findServicesByEndpoint(listEndpointSources(views...), request.Addrs); err != nil {
		return index, err
	}
	services := slices.Concat(slices.Collect(maps.Values(index.servicesByAddr))...)
	slices.SortFunc(services, model.Name.Compare)
	if index.details, err = q.startFetch(ctx, source.DetailsQuery{Services: slices.Compact(services)})(); err != nil {
		return index, fmt.Errorf("reading the names of pods and nodes: %w", err)
	}
	return index, nil
}

// getOwner prefers the endpoint of service, which may be zero, to others with the same address.
func (x ownerIndex) getOwner(addr netip.Addr, service model.Name) api.Owner {
	if slices.Contains(x.servicesByAddr[addr], service) {
		return mergeOwners(addr, []model.Name{service}, x.details)
	}
	return mergeOwners(addr, x.servicesByAddr[addr], x.details)
}

// FindOwners names the pods that have the request's addresses.
func (q *Querier) FindOwners(ctx context.Context, request api.OwnersRequest) (map[netip.Addr]api.Owner, error) {
	index, err := q.buildOwnerIndex(ctx, request)
	owners := map[netip.Addr]api.Owner{}
	for _, addr := range request.Addrs {
		if owner := index.getOwner(addr, model.Name{}); owner != (api.Owner{}) {
			owners[addr] = owner
		}
	}
	return owners, err
}

// mergeOwners names only the node if several pods have the address, as those on the host network do.
func mergeOwners(addr netip.Addr, services []model.Name, details source.Details) (merged api.Owner) {
	for _, service := range services {
		switch owner := details.GetOwner(service, addr); {
		case owner.Pod != "" && merged.Pod == "":
			merged = api.Owner{Namespace: service.Namespace, Pod: owner.Pod, Node: owner.Node}
		case owner.Pod != "" && (owner.Pod != merged.Pod || service.Namespace != merged.Namespace):
			return api.Owner{Node: merged.Node}
		case merged.Node == "":
			merged.Node = owner.Node
		}
	}
	return merged
}
