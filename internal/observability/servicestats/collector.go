// Package servicestats turns a data plane's counters into totals for each Service, for `sluice top` and Prometheus.
package servicestats

import (
	"context"
	"log/slog"
	"maps"
	"net/netip"
	"slices"
	"sync"
	"time"

	"sluice/internal/admin/api"
	"sluice/internal/dataplane"
	"sluice/internal/model"
	"sluice/internal/netutil"
	"sluice/internal/planner"
)

// maxReadInterval is the longest time between readings, at which data planes also drop their idle counters.
const maxReadInterval = 5 * time.Minute

// Totals counts since the agent started.
type Totals struct {
	Connections uint64 `json:"connections"`
	Rejections  uint64 `json:"rejections"`
	Drops       uint64 `json:"drops"`
}

func (t *Totals) add(other Totals) {
	t.Connections, t.Rejections, t.Drops = t.Connections+other.Connections, t.Rejections+other.Rejections, t.Drops+other.Drops
}

// since allows for each counter having started again.
func (t Totals) since(previous Totals) Totals {
	subtract := func(now, before uint64) uint64 {
		if now < before {
			return now
		}
		return now - before
	}
	return Totals{subtract(t.Connections, previous.Connections), subtract(t.Rejections, previous.Rejections), subtract(t.Drops, previous.Drops)}
}

type counterID struct {
	key     netutil.Key
	backend netip.AddrPort
}

type counter struct {
	Totals                     // as the data plane last had it
	owner       *serviceTotals // nil until the counter has increased
	accumulated uint64         // connections since then
}

// serviceTotals holds the totals of a Service that has had traffic.
type serviceTotals struct {
	Totals
	hasSeries bool // it has series of its own in the metrics
}

// Collector reads a data plane on its callers' goroutines, never on the one that applies changes.
type Collector struct {
	plane   dataplane.Inspector
	planner planner.Reader
	limit   int // of listed Services

	mu             sync.Mutex
	counters       map[counterID]counter // nil before the first reading
	services       map[model.Name]*serviceTotals
	seriesCount    int
	overflowTotals Totals
	flows          api.Flows
}

// NewCollector returns a Collector whose metrics have series for up to limit Services.
func NewCollector(plane dataplane.Inspector, planner planner.Reader, limit int) *Collector {
	return &Collector{plane: plane, planner: planner, limit: limit, services: map[model.Name]*serviceTotals{}}
}

// Run starts the counting, once the data plane has a plan, and keeps it up until ctx ends.
func (c *Collector) Run(ctx context.Context) {
	for {
		c.mu.Lock()
		if c.counters == nil {
			c.readBaseline(ctx)
		} else if err := c.readCounters(ctx); err != nil && ctx.Err() == nil {
			slog.Warn("Could not read the traffic counters", "err", err)
		}
		c.mu.Unlock()
		select {
		case <-ctx.Done():
			return
		case <-time.After(maxReadInterval):
		}
	}
}

// readBaseline leaves out what an earlier process counted.
func (c *Collector) readBaseline(ctx context.Context) {
	c.counters = map[counterID]counter{}
	traffic, _ := c.plane.ReadCounters(ctx) // the next reading reports a lasting error
	for _, count := range traffic.Counts {
		id := counterID{count.Key, count.Backend}
		entry := c.counters[id]
		entry.add(Totals{count.Connections, count.Rejections, count.Drops})
		c.counters[id] = entry
	}
}

func (c *Collector) readCounters(ctx context.Context) error {
	if c.counters == nil {
		return api.ErrNotReady
	}
	traffic, err := c.plane.ReadCounters(ctx)
	if err != nil {
		return err
	}
	c.flows = api.Flows{Used: traffic.Flows, Limit: traffic.FlowLimit}
	previous, changed := c.counters, []counterID(nil)
	c.counters = make(map[counterID]counter, len(traffic.Counts))
	for _, count := range traffic.Counts {
		id := counterID{count.Key, count.Backend}
		entry := counter{Totals: c.counters[id].Totals, owner: previous[id].owner, accumulated: previous[id].accumulated}
		entry.add(Totals{count.Connections, count.Rejections, count.Drops})
		c.counters[id] = entry
	}
	for id, entry := range c.counters {
		if entry.Totals != previous[id].Totals {
			changed = append(changed, id)
		}
	}
	if err := c.pruneDeletedServices(); err != nil {
		return err
	}
	return planner.ForEachService(c.planner, changed, func(p *planner.Planner, id counterID) {
		if f := p.GetFrontend(id.key); f != nil {
			c.addDelta(f.Owner.Service, id, c.counters[id].since(previous[id].Totals))
		}
	})
}

func (c *Collector) addDelta(service model.Name, id counterID, delta Totals) {
	totalsEntry := c.services[service]
	if totalsEntry == nil {
		totalsEntry = &serviceTotals{}
		c.services[service] = totalsEntry
	}
	totalsEntry.add(delta)
	if !totalsEntry.hasSeries && c.seriesCount < c.limit {
		totalsEntry.hasSeries = true
		c.seriesCount++
	}
	if !totalsEntry.hasSeries {
		c.overflowTotals.add(delta)
	}
	entry := c.counters[id]
	if entry.owner != totalsEntry {
		entry.owner, entry.accumulated = totalsEntry, 0
	}
	entry.accumulated += delta.Connections
	c.counters[id] = entry
}

func (c *Collector) pruneDeletedServices() error {
	return planner.ForEachService(c.planner, slices.Collect(maps.Keys(c.services)), func(p *planner.Planner, name model.Name) {
		if p.GetService(name) != nil {
			return
		}
		if c.services[name].hasSeries {
			c.seriesCount--
		}
		delete(c.services, name)
	})
}

// SumConnections returns the data plane's running total of the connections that some frontends have forwarded.
func (c *Collector) SumConnections(ctx context.Context, frontends map[netutil.Key]bool) (total uint64, err error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	err = c.readCounters(ctx)
	for id, entry := range c.counters {
		if frontends[id.key] {
			total += entry.Connections
		}
	}
	return total, err
}

// Flows returns the use of the data plane's own flow table. Its Limit is 0 if there is none.
func (c *Collector) Flows(ctx context.Context) (api.Flows, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	err := c.readCounters(ctx)
	return c.flows, err
}
