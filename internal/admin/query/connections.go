package query

import (
	"cmp"
	"context"
	"fmt"
	"net/netip"
	"slices"

	"sluice/internal/admin/api"
	"sluice/internal/dataplane"
	"sluice/internal/linux/conntrack"
	"sluice/internal/model"
)

// ValidateConnectionsRequest returns an error if request is malformed.
func ValidateConnectionsRequest(request api.ConnectionsRequest) error {
	if !slices.Contains([]api.GroupBy{"", api.ByClient, api.ByBackend, api.ByService}, request.By) {
		return fmt.Errorf("--by is %q, but must be client, backend or service", request.By)
	}
	if request.Limit < 1 || request.Limit > api.MaxConnectionRows {
		return fmt.Errorf("--limit is %d, but must be from 1 to %d", request.Limit, api.MaxConnectionRows)
	}
	return nil
}

// Connections lists or sums the open connections of some Services. It requires an agent.
func (q *Querier) Connections(ctx context.Context, request api.ConnectionsRequest) (*api.ConnectionList, error) {
	if err := ValidateConnectionsRequest(request); err != nil {
		return nil, err
	}
	m, err := q.newEntryMatcher(request.Filter)
	if err != nil {
		return nil, err
	}
	if request.By != "" {
		return q.sumConnections(ctx, m, request)
	}
	var listed []dataplane.Connection
	list := &api.ConnectionList{}
	err = q.forEachConnection(ctx, m, func(c dataplane.Connection) {
		if list.Total++; len(listed) < request.Limit {
			listed = append(listed, c)
		}
	})
	if err != nil {
		return nil, err
	}
	slices.SortFunc(listed, func(a, b dataplane.Connection) int {
		return cmp.Or(a.Owner.Service.Compare(b.Owner.Service), a.Client.Compare(b.Client), a.Frontend.Compare(b.Frontend))
	})
	list.OmittedRows, list.Connections = list.Total-len(listed), make([]api.Connection, len(listed))
	var refs []ownerRef
	for i, c := range listed {
		row := &list.Connections[i]
		*row = api.Connection{
			Service: c.Owner.Service.String(), Port: c.Owner.Port, Protocol: c.Protocol.String(), State: c.State,
			Client: api.Peer{Address: c.Client}, Frontend: c.Frontend, Backend: api.Peer{Address: c.Backend},
		}
		refs = append(refs, ownerRef{addr: c.Client.Addr(), owner: &row.Client.Owner}, ownerRef{c.Backend.Addr(), c.Owner.Service, &row.Backend.Owner})
	}
	list.NamesError = q.fillOwners(ctx, api.Filter{}, refs)
	return list, nil
}

func (q *Querier) forEachConnection(ctx context.Context, m *entryMatcher, visit func(dataplane.Connection)) error {
	if lister := q.NodeTraffic.Features.Connections; lister != nil {
		for _, c := range lister.ListConnections() {
			if m.selects(c.Owner.Service) {
				visit(c)
			}
		}
		return nil
	}
	m.matchesDirect = q.NodeTraffic.Features.TranslatesSockets
	err := m.scan(ctx, m.listFilters(), (*conntrack.Entry).IsOpen, func(e *conntrack.Entry, match entryMatch) {
		c := dataplane.Connection{Owner: match.owner, Protocol: e.Protocol, Client: e.Client, Backend: e.ReplySource, State: e.DescribeState()}
		if !match.isDirect {
			c.Frontend = e.Destination
		}
		visit(c)
	})
	if err != nil {
		return fmt.Errorf("reading conntrack: %w", err)
	}
	return nil
}

// groupKey has the one field that connections are summed by. A client's address has the port 0.
type groupKey struct {
	address netip.AddrPort
	service model.Name
}

func (k groupKey) String() string {
	switch {
	case k == groupKey{}:
		return "<none>" // the relay has no backend yet
	case !k.address.IsValid():
		return k.service.String()
	case k.address.Port() == 0:
		return k.address.Addr().String()
	}
	return k.address.String()
}

func (q *Querier) sumConnections(ctx context.Context, m *entryMatcher, request api.ConnectionsRequest) (*api.ConnectionList, error) {
	list, counts := &api.ConnectionList{Groups: []api.ConnectionGroup{}}, map[groupKey]int{}
	states, err := q.readEndpointStates(ctx, m, request.By)
	if err != nil {
		return nil, err
	}
	for backend := range states {
		counts[groupKey{address: backend}] = 0 // a drained backend keeps its row
	}
	err = q.forEachConnection(ctx, m, func(c dataplane.Connection) {
		list.Total++
		if _, isRange := states[netip.AddrPortFrom(c.Backend.Addr(), 0)]; isRange && states[c.Backend] == "" {
			c.Backend = netip.AddrPortFrom(c.Backend.Addr(), 0)
		}
		counts[getGroupKey(c, request.By)]++
	})
	if err != nil {
		return nil, err
	}
	keys := selectLargest(counts, request.Limit, func(a, b groupKey) int { return cmp.Or(a.address.Compare(b.address), a.service.Compare(b.service)) })
	list.OmittedRows, list.Groups = len(counts)-len(keys), make([]api.ConnectionGroup, len(keys))
	refs, among := make([]ownerRef, len(keys)), api.Filter{}
	for i, key := range keys {
		list.Groups[i] = api.ConnectionGroup{Name: key.String(), Connections: counts[key]}
		if states != nil {
			list.Groups[i].State, among = cmp.Or(states[key.address], "removed"), request.Filter
		}
		refs[i] = ownerRef{addr: key.address.Addr(), owner: &list.Groups[i].Owner}
	}
	list.NamesError = q.fillOwners(ctx, among, refs)
	return list, nil
}

func getGroupKey(c dataplane.Connection, by api.GroupBy) groupKey {
	switch by {
	case api.ByClient:
		return groupKey{address: netip.AddrPortFrom(c.Client.Addr(), 0)}
	case api.ByBackend:
		return groupKey{address: c.Backend}
	}
	return groupKey{service: c.Owner.Service}
}

// selectLargest returns up to limit keys, those with the largest counts first.
func selectLargest[Key comparable](counts map[Key]int, limit int, compare func(a, b Key) int) []Key {
	type counted struct {
		key   Key
		count int
	}
	// Sorting whenever the list has doubled keeps it short, however many keys there are.
	var largest []counted
	truncate := func() {
		slices.SortFunc(largest, func(a, b counted) int {
			if a.count != b.count {
				return cmp.Compare(b.count, a.count)
			}
			return compare(a.key, b.key)
		})
		largest = largest[:min(len(largest), limit)]
	}
	minCount := -1
	for key, count := range counts {
		if count > minCount {
			largest = append(largest, counted{key, count})
		}
		if len(largest) == 2*limit {
			truncate()
			minCount = largest[limit-1].count
		}
	}
	truncate()
	keys := make([]Key, len(largest))
	for i, c := range largest {
		keys[i] = c.key
	}
	return keys
}

// readEndpointStates returns nil unless the connections of one Service are summed by backend.
func (q *Querier) readEndpointStates(ctx context.Context, m *entryMatcher, by api.GroupBy) (map[netip.AddrPort]string, error) {
	if by != api.ByBackend || len(m.views) != 1 {
		return nil, nil
	}
	ports, err := q.listPorts(ctx, m.views)
	states := map[netip.AddrPort]string{}
	for _, port := range ports {
		for _, e := range port.Endpoints {
			states[e.Address] = e.State
		}
	}
	return states, err
}

// ownerRef is a field of a response that gets the owner of an address.
type ownerRef struct {
	addr    netip.Addr
	service model.Name // of which the address is a backend, if that is known
	owner   *api.Owner
}

// fillOwners returns the text of an error, which does not fail the command.
func (q *Querier) fillOwners(ctx context.Context, among api.Filter, refs []ownerRef) string {
	if len(refs) == 0 {
		return ""
	}
	request := api.OwnersRequest{Filter: among}
	for _, ref := range refs {
		request.Addrs = append(request.Addrs, ref.addr)
	}
	index, err := q.buildOwnerIndex(ctx, request)
	if err != nil {
		return err.Error()
	}
	for _, ref := range refs {
		*ref.owner = index.getOwner(ref.addr, ref.service)
	}
	return ""
}
