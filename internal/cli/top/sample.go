// Package top shows a running agent's traffic as rates.
package top

import (
	"cmp"
	"context"
	"maps"
	"net/netip"
	"slices"
	"strings"
	"time"

	"sluice/internal/admin/api"
	"sluice/internal/async"
	"sluice/internal/model"
	"sluice/internal/observability/servicestats"
)

// ownersLifetime is how long the names of pods are cached. Each lookup is a request to the API server.
const ownersLifetime = 30 * time.Second

// Agent is the part of the admin API that top uses.
type Agent interface {
	Traffic(ctx context.Context, detail model.Name) (*servicestats.Report, error)
	WatchActivity(context.Context, api.ActivityRequest) (*api.Activity, error)
	FindOwners(context.Context, api.OwnersRequest) (map[netip.Addr]api.Owner, error)
}

// Selection is what is watched: Services, the backends of the one that Filter names, or their clients.
type Selection struct {
	api.Filter
	ShowsClients bool
}

// Sample is the traffic between two readings.
type Sample struct {
	Services []Row  `json:"services"`
	Backends []Row  `json:"backends,omitzero"` // of the Service that is watched
	Clients  []Row  `json:"clients,omitzero"`
	Warning  string `json:"warning,omitempty"`

	selection Selection // with the Service's namespace
}

// Row is the traffic of a Service, a backend or a client.
type Row struct {
	Name string `json:"name"`
	api.Owner
	ConnectionsPerSecond float64 `json:"connectionsPerSecond"`
	RejectionsPerSecond  float64 `json:"rejectionsPerSecond"`
	DropsPerSecond       float64 `json:"dropsPerSecond"`
	RefusalsPerSecond    float64 `json:"refusalsPerSecond"` // by backends
	servicestats.Totals
	api.Failures
	Open  int `json:"open,omitempty"` // a client's connections
	Ready int `json:"ready"`          // a Service's ready backends; 1 for a backend in use

	addr netip.Addr // of a backend or a client
}

// Watch reads an agent repeatedly, for one goroutine at a time.
type Watch struct {
	agent    Agent
	interval time.Duration

	last          *servicestats.Report
	lastSelection Selection

	owners       map[netip.Addr]api.Owner
	ownersReadAt time.Time
}

// NewWatch does not read the agent yet.
func NewWatch(agent Agent, interval time.Duration) *Watch {
	return &Watch{agent: agent, interval: interval}
}

// ReadSample measures the traffic from the previous call, if that had the same selection, until duration from now.
func (w *Watch) ReadSample(ctx context.Context, selection Selection, duration time.Duration) (*Sample, error) {
	before := w.last
	w.last = nil
	var err error
	if before == nil || selection != w.lastSelection {
		if before, err = w.readCounters(ctx, selection.Filter); err != nil {
			return nil, err
		}
		w.lastSelection, w.owners = selection, nil
	}
	if selection.Name != "" {
		selection.Filter = api.Filter(before.Selected)
	}
	watched := min(duration, api.MaxWatch)
	if err := async.Sleep(ctx, duration-watched); err != nil {
		return nil, err
	}
	activity, err := w.agent.WatchActivity(ctx, api.ActivityRequest{Filter: selection.Filter, Duration: watched, WithClients: selection.ShowsClients})
	if err != nil {
		return nil, err
	}
	now := before
	if duration > 0 {
		if now, err = w.readCounters(ctx, selection.Filter); err != nil {
			return nil, err
		}
	}
	w.last = now
	s := buildSample(selection, before, now, activity, watched)
	if _, rows := s.getTable(); selection.Name != "" || selection.ShowsClients {
		w.addOwners(ctx, s, rows)
	}
	return s, nil
}

func (w *Watch) readCounters(ctx context.Context, filter api.Filter) (*servicestats.Report, error) {
	if filter.Name == "" {
		filter.Namespace = ""
	}
	return w.agent.Traffic(ctx, model.Name(filter))
}

func buildSample(selection Selection, before, now *servicestats.Report, activity *api.Activity, watched time.Duration) *Sample {
	s := &Sample{Services: buildServiceRows(now, activity, selection.Filter), Warning: activity.Warning, selection: selection}
	elapsed := now.Time.Sub(before.Time)
	setRates(s.Services, buildServiceRows(before, &api.Activity{}, selection.Filter), elapsed, watched)
	if selection.Name != "" {
		s.Backends = buildBackendRows(now, activity)
		setRates(s.Backends, buildBackendRows(before, &api.Activity{}), elapsed, watched)
	}
	if selection.ShowsClients {
		s.Clients = make([]Row, len(activity.Clients))
		for i, c := range activity.Clients {
			s.Clients[i] = Row{Name: c.Address.String(), addr: c.Address, Open: c.Open, ConnectionsPerSecond: computeRate(uint64(c.New), 0, watched)}
		}
		slices.SortFunc(s.Clients, sortOrders[0].compare)
	}
	return s
}

// buildServiceRows includes a Service that has only failures, which a relay does not count as connections.
func buildServiceRows(r *servicestats.Report, activity *api.Activity, filter api.Filter) []Row {
	rows, failures := []Row{}, maps.Clone(activity.Services)
	for _, s := range r.Services {
		if namespace, name, _ := strings.Cut(s.Name, "/"); filter.Matches(model.Name{Namespace: namespace, Name: name}) {
			rows = append(rows, Row{Name: s.Name, Totals: s.Totals, Ready: s.ReadyBackends, Failures: failures[s.Name]})
			delete(failures, s.Name)
		}
	}
	for name, counts := range failures {
		rows = append(rows, Row{Name: name, Failures: counts, Ready: activity.ReadyBackends[name]})
	}
	return rows
}

func buildBackendRows(r *servicestats.Report, activity *api.Activity) []Row {
	rows := make([]Row, len(r.Backends))
	for i, b := range r.Backends {
		rows[i] = Row{Name: api.FormatBackend(b.Address), addr: b.Address.Addr(), Totals: servicestats.Totals{Connections: b.Connections}, Failures: activity.Backends[b.Address]}
		if b.InUse {
			rows[i].Ready = 1
		}
	}
	return rows
}

// setRates also puts the busiest first.
func setRates(rows, before []Row, elapsed, watched time.Duration) {
	earlier := make(map[string]servicestats.Totals, len(before))
	for _, row := range before {
		earlier[row.Name] = row.Totals
	}
	for i := range rows {
		row, previous := &rows[i], earlier[rows[i].Name]
		row.ConnectionsPerSecond = computeRate(row.Connections, previous.Connections, elapsed)
		row.RejectionsPerSecond = computeRate(row.Rejections, previous.Rejections, elapsed)
		row.DropsPerSecond = computeRate(row.Drops, previous.Drops, elapsed)
		row.RefusalsPerSecond = computeRate(uint64(row.Refused), 0, watched)
	}
	slices.SortFunc(rows, sortOrders[0].compare)
}

func computeRate(now, before uint64, elapsed time.Duration) float64 {
	if now <= before || elapsed <= 0 {
		return 0
	}
	return float64(now-before) / elapsed.Seconds()
}

// addOwners names the pods of the first api.MaxOwnerAddrs rows.
func (w *Watch) addOwners(ctx context.Context, s *Sample, rows []Row) {
	if w.owners == nil || time.Since(w.ownersReadAt) > ownersLifetime {
		w.owners, w.ownersReadAt = map[netip.Addr]api.Owner{}, time.Now()
	}
	request := api.OwnersRequest{}
	if !s.selection.ShowsClients {
		request.Filter = s.selection.Filter
	}
	for _, row := range rows[:min(len(rows), api.MaxOwnerAddrs)] {
		if _, isKnown := w.owners[row.addr]; !isKnown {
			request.Addrs, w.owners[row.addr] = append(request.Addrs, row.addr), api.Owner{}
		}
	}
	if len(request.Addrs) > 0 {
		owners, err := w.agent.FindOwners(ctx, request)
		if maps.Copy(w.owners, owners); err != nil {
			s.Warning = cmp.Or(s.Warning, err.Error())
		}
	}
	for i := range rows {
		rows[i].Owner = w.owners[rows[i].addr]
	}
}
