package query

import (
	"cmp"
	"context"
	"net/netip"

	"sluice/internal/admin/api"
	"sluice/internal/linux/conntrack"
	"sluice/internal/model"
	"sluice/internal/netutil"
	"sluice/internal/planner"
)

// matchBatchSize is the number of entries matched per acquisition of the planner's lock.
const matchBatchSize = 512

// entryMatcher finds the Service port that a conntrack entry belongs to, among some Services.
type entryMatcher struct {
	querier    *Querier
	views      []planner.ServiceView // nil if all Services are selected
	isSelected map[model.Name]bool
	// matchesDirect also matches TCP connections that are addressed to a backend, as a relay's and a translated socket's are.
	matchesDirect bool
	directOwners  map[netip.AddrPort]model.PortName // built on first use
}

// entryMatch is the owner of an entry.
type entryMatch struct {
	owner    model.PortName
	isDirect bool
}

func (q *Querier) newEntryMatcher(f api.Filter) (*entryMatcher, error) {
	if f == (api.Filter{}) {
		return &entryMatcher{querier: q}, q.Read(func(*planner.Planner) {})
	}
	views, err := q.listViews(f)
	m := &entryMatcher{querier: q, views: views, isSelected: map[model.Name]bool{}}
	for _, v := range views {
		m.isSelected[v.Name] = true
	}
	return m, err
}

func (m *entryMatcher) selects(service model.Name) bool {
	return m.views == nil || m.isSelected[service]
}

// listFilters returns kernel filters that pass all entries that can match.
func (m *entryMatcher) listFilters() []conntrack.Filter {
	unfiltered := []conntrack.Filter{{Family: netutil.IPv4}, {Family: netutil.IPv6}}
	if m.views == nil {
		return unfiltered
	}
	filters := filterSet{}
	for _, v := range m.views {
		for _, c := range v.Claims {
			if c.IsRange() || m.matchesDirect && c.Protocol == netutil.TCP {
				return unfiltered
			}
			filters[conntrack.Filter{Family: c.Family(), Protocol: c.Protocol, DestinationPort: c.Port}] = true
		}
	}
	return filters.reduce()
}

// scan visits the entries that pass one of filters and keep, and belong to a selected Service.
func (m *entryMatcher) scan(ctx context.Context, filters []conntrack.Filter, keep func(*conntrack.Entry) bool, visit func(*conntrack.Entry, entryMatch)) error {
	var matchErr error
	batch := make([]conntrack.Entry, 0, matchBatchSize)
	flush := func() {
		if matchErr == nil {
			matchErr = m.matchBatch(batch, func(i int, match entryMatch) { visit(&batch[i], match) })
		}
		batch = batch[:0]
	}
	for _, filter := range filters {
		err := conntrack.Scan(ctx, filter, func(e *conntrack.Entry) {
			if !keep(e) {
				return
			}
			if batch = append(batch, *e); len(batch) == matchBatchSize {
				flush()
			}
		})
		if err != nil {
			return err
		}
	}
	flush()
	return matchErr
}

// matchBatch visits, by index, the entries that belong to a selected Service. entries has at most matchBatchSize.
func (m *entryMatcher) matchBatch(entries []conntrack.Entry, visit func(index int, match entryMatch)) error {
	var frontends [matchBatchSize]*model.Frontend
	err := m.querier.Read(func(p *planner.Planner) {
		for i := range entries {
			frontends[i], _ = m.querier.lookUpFrontend(p, getDestinationKey(&entries[i]))
		}
	})
	for i := 0; i < len(entries) && err == nil; i++ {
		e, f := &entries[i], frontends[i]
		switch {
		case f != nil && m.selects(f.Owner.Service):
			visit(i, entryMatch{owner: f.Owner})
		case f == nil && m.matchesDirect && e.Protocol == netutil.TCP:
			if m.directOwners == nil {
				err = m.indexBackends()
			}
			if owner, found := m.directOwners[e.Destination]; found {
				visit(i, entryMatch{owner: owner, isDirect: true})
			}
		}
	}
	return err
}

// indexBackends gives a backend of several Services to the first by name.
func (m *entryMatcher) indexBackends() (err error) {
	m.directOwners = map[netip.AddrPort]model.PortName{}
	add := func(service model.Name, slice *model.EndpointSlice) {
		for _, port := range slice.Ports {
			for i := 0; port.Protocol == netutil.TCP && i < len(slice.Endpoints); i++ {
				backend := netip.AddrPortFrom(slice.Endpoints[i].Addr, port.Port)
				if _, found := m.directOwners[backend]; !found {
					m.directOwners[backend] = model.PortName{Service: service, Port: port.Name}
				}
			}
		}
	}
	if m.views == nil {
		names, err := m.querier.listNames(api.Filter{})
		return cmp.Or(err, m.querier.forEachOwnSlice(names, add))
	}
	for _, v := range m.views {
		err = cmp.Or(err, m.querier.forEachOwnSlice(listEndpointSources(v), func(_ model.Name, slice *model.EndpointSlice) { add(v.Name, slice) }))
	}
	return err
}
