package servicestats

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
)

// Report is one reading.
type Report struct {
	Time     time.Time  `json:"time"`
	Services []Service  `json:"services"`          // those that have had traffic, by name
	Selected model.Name `json:"selected,omitzero"` // the Service that was asked for
	// Backends are those of Selected. The counts are 0 if the mode has none by backend.
	Backends []Backend `json:"backends,omitempty"`
}

// Service is a Service's traffic.
type Service struct {
	Name string `json:"service"` // namespace/name
	Totals
	ReadyBackends int `json:"readyBackends"`
}

// Backend is the traffic of one Service to one backend. Its total may start again after a long silence.
type Backend struct {
	Address     netip.AddrPort `json:"address"`
	Connections uint64         `json:"connections"`
	InUse       bool           `json:"inUse"`
}

// Report reads the counters, and those of one Service's backends if detail names one.
func (c *Collector) Report(ctx context.Context, detail model.Name) (*Report, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if err := c.readCounters(ctx); err != nil {
		return nil, err
	}
	report := &Report{Time: time.Now(), Services: []Service{}, Selected: detail}
	views, err := c.listViews(slices.SortedFunc(maps.Keys(c.services), model.Name.Compare))
	if err != nil {
		return nil, err
	}
	for _, v := range views {
		report.Services = append(report.Services, Service{v.Name.String(), c.services[v.Name].Totals, countReadyBackends(v)})
	}
	if views, err = c.listViews([]model.Name{detail}); len(views) == 1 {
		report.Backends = c.listBackends(views[0])
	} else if err == nil && detail != (model.Name{}) {
		err = api.NotFoundError(fmt.Sprintf("this node serves no Service %q", detail))
	}
	return report, err
}

func (c *Collector) listViews(names []model.Name) (listViews []planner.ServiceView, err error) {
	err = planner.ForEachService(c.planner, names, func(p *planner.Planner, name model.Name) {
		if v, ok := p.GetServiceView(name); ok && v.Skipped == model.Served {
			listViews = append(listViews, v)
		}
	})
	return listViews, err
}

func countReadyBackends(v planner.ServiceView) int {
	ready, _ := v.CountEndpoints()
	return ready
}

func (c *Collector) listBackends(v planner.ServiceView) []Backend {
	found := map[netip.AddrPort]Backend{}
	visited := map[*model.ForwardingRule]bool{}
	for _, claim := range v.Claims {
		if visited[claim.ForwardingRule] {
			continue
		}
		visited[claim.ForwardingRule] = true
		for _, action := range claim.Actions {
			for _, addr := range action.Backends.ListAddrs() {
				found[addr] = Backend{Address: addr, InUse: true}
			}
		}
	}
	for id, entry := range c.counters {
		if entry.owner != nil && entry.owner == c.services[v.Name] && id.backend.IsValid() {
			found[id.backend] = Backend{id.backend, found[id.backend].Connections + entry.accumulated, found[id.backend].InUse}
		}
	}
	return slices.SortedFunc(maps.Values(found), func(a, b Backend) int { return a.Address.Compare(b.Address) })
}
