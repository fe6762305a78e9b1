package query

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"time"

	"sluice/internal/admin/api"
	"sluice/internal/async"
	"sluice/internal/dataplane"
	"sluice/internal/linux/conntrack"
	"sluice/internal/model"
	"sluice/internal/netutil"
)

// maxEventKeys bounds the distinct clients and destinations that one request counts events for.
const maxEventKeys = 1 << 16

// eventCounts sums events by their entry, without the fields that are not needed.
type eventCounts struct {
	counts     map[conntrack.Entry]int
	isOverflow bool
}

func (c *eventCounts) add(key conntrack.Entry) {
	if _, found := c.counts[key]; !found && len(c.counts) == maxEventKeys {
		c.isOverflow = true
	} else {
		c.counts[key]++
	}
}

func (c *eventCounts) match(m *entryMatcher, visit func(e *conntrack.Entry, match entryMatch, count int)) (err error) {
	for batch := range slices.Chunk(slices.Collect(maps.Keys(c.counts)), matchBatchSize) {
		err = cmp.Or(err, m.matchBatch(batch, func(i int, match entryMatch) { visit(&batch[i], match, c.counts[batch[i]]) }))
	}
	if c.isOverflow {
		return cmp.Or(err, errEventsLost)
	}
	return err
}

// WatchActivity watches conntrack for the request's duration, even if it cannot read it. It requires an agent.
func (q *Querier) WatchActivity(ctx context.Context, request api.ActivityRequest) (*api.Activity, error) {
	if request.Duration < 0 || request.Duration > api.MaxWatch {
		return nil, fmt.Errorf("the duration is %s, but must be from 0 to %s", request.Duration, api.MaxWatch)
	}
	m, err := q.newEntryMatcher(request.Filter)
	if err != nil {
		return nil, err
	}
	refused, created := &eventCounts{counts: map[conntrack.Entry]int{}}, &eventCounts{counts: map[conntrack.Entry]int{}}
	stop := startReceiving(ctx, request.WithClients, func(event conntrack.Event, e *conntrack.Entry) {
		if event == conntrack.Refused {
			refused.add(conntrack.Entry{Protocol: e.Protocol, Destination: e.Destination, ReplySource: e.ReplySource})
		} else {
			created.add(conntrack.Entry{Protocol: e.Protocol, Destination: e.Destination, Client: netip.AddrPortFrom(e.Client.Addr(), 0)})
		}
	})
	_ = async.Sleep(ctx, request.Duration) // ctx is checked below
	err = stop()
	activity := &api.Activity{Services: map[string]api.Failures{}, Backends: map[netip.AddrPort]api.Failures{}, ReadyBackends: map[string]int{}}
	err = cmp.Or(err, countFailures(ctx, m, refused, activity))
	if request.WithClients {
		err = cmp.Or(err, q.countClients(ctx, m, created, activity))
	}
	if err != nil {
		activity.Warning = "the counts from conntrack are incomplete: " + err.Error()
	}
	return activity, ctx.Err()
}

func countFailures(ctx context.Context, m *entryMatcher, refused *eventCounts, activity *api.Activity) error {
	var services []model.Name
	add := func(e *conntrack.Entry, match entryMatch, failures api.Failures) {
		service := match.owner.Service.String()
		if _, isKnown := activity.Services[service]; !isKnown {
			services = append(services, match.owner.Service)
		}
		activity.Services[service] = activity.Services[service].Add(failures)
		if len(m.views) == 1 {
			activity.Backends[e.ReplySource] = activity.Backends[e.ReplySource].Add(failures)
		}
	}
	m.matchesDirect = true
	refusedErr := refused.match(m, func(e *conntrack.Entry, match entryMatch, count int) { add(e, match, api.Failures{Refused: count}) })
	isUnanswered := func(e *conntrack.Entry) bool { return e.State == conntrack.SYNSent && e.IdleTime >= time.Second }
	filters := []conntrack.Filter{
		{Family: netutil.IPv4, Protocol: netutil.TCP, OnlyUnreplied: true}, {Family: netutil.IPv6, Protocol: netutil.TCP, OnlyUnreplied: true},
	}
	scanErr := m.scan(ctx, filters, isUnanswered, func(e *conntrack.Entry, match entryMatch) { add(e, match, api.Failures{Unanswered: 1}) })
	views, err := m.querier.readViews(services)
	for _, v := range views {
		activity.ReadyBackends[v.Name.String()], _ = v.CountEndpoints()
	}
	return cmp.Or(refusedErr, scanErr, err)
}

// countClients reports the clients with the most new and open connections.
func (q *Querier) countClients(ctx context.Context, m *entryMatcher, created *eventCounts, activity *api.Activity) error {
	newCounts, openCounts, totals := map[netip.Addr]int{}, map[netip.Addr]int{}, map[netip.Addr]int{}
	m.matchesDirect = q.NodeTraffic.Features.TranslatesSockets
	createdErr := created.match(m, func(e *conntrack.Entry, _ entryMatch, count int) {
		newCounts[e.Client.Addr()] += count
		totals[e.Client.Addr()] += count
	})
	openErr := q.forEachConnection(ctx, m, func(c dataplane.Connection) {
		openCounts[c.Client.Addr()]++
		totals[c.Client.Addr()]++
	})
	for _, client := range selectLargest(totals, api.MaxOwnerAddrs, netip.Addr.Compare) {
		activity.Clients = append(activity.Clients, api.ClientActivity{Address: client, New: newCounts[client], Open: openCounts[client]})
	}
	return cmp.Or(createdErr, openErr)
}
