// Package userspace is the data plane that relays: it accepts each connection
// itself, and opens another to a backend. Traffic reaches it in two ways. Where it
// may, it has the kernel redirect every frontend to a few ports. Otherwise it
// listens on the frontends' own addresses. docs/modes/userspace.md has the reasons.
package userspace

import (
	"context"
	"errors"
	"log/slog"
	"net/netip"
	"slices"
	"sync/atomic"
	"time"

	"sluice/internal/dataplane"
	"sluice/internal/dataplane/userspace/l4proxy"
	"sluice/internal/model"
	"sluice/internal/netutil"
)

// Options configures the data plane. The zero value listens on local addresses only.
type Options struct {
	Relay l4proxy.Options
	// DrainTimeout is how long Close lets open connections go on.
	DrainTimeout time.Duration
	// Localhost listens for IPv4 NodePorts on 127.0.0.1 too, unless a redirector brings those connections.
	Localhost bool
	// RequestDriftCheck, unless nil, is called from any goroutine to request an early drift check.
	RequestDriftCheck func()

	// Redirectors are tried in order. The first whose prerequisites are met is used.
	Redirectors []Redirector
	// FirstPort and LastPort bound the ports that it redirects to. With 0 the kernel chooses.
	FirstPort, LastPort uint16

	// Aliases, unless nil, makes Service addresses local.
	Aliases *Aliases
}

// DataPlane relays the connections of a plan's frontends.
type DataPlane struct {
	options Options
	table   frontendTable
	relay   atomic.Pointer[l4proxy.Relay] // nil until there is something to serve
	direct  directListeners
	sctp    map[model.PortName]int // how many frontends each has

	redirect      *redirect // nil where the kernel does not help
	prerequisites []dataplane.Prerequisite
}

var _ dataplane.DataPlane = (*DataPlane)(nil)

// New returns the data plane.
func New(options Options) *DataPlane {
	d := &DataPlane{options: options, sctp: map[model.PortName]int{}}
	d.table = frontendTable{index: model.NewIndex()}
	d.direct = newDirectListeners(d)
	if options.Localhost {
		d.table.index.NodePortAddrs[localhost] = struct{}{}
	}
	return d
}

var localhost = netip.AddrFrom4([4]byte{127, 0, 0, 1})

// Init selects how traffic reaches the relay. It must precede the first sync, or no redirector is used.
func (d *DataPlane) Init(ctx context.Context) {
	var kernel *Redirector
	kernel, d.prerequisites = d.probeRedirectors(ctx)
	if kernel != nil {
		d.redirect = newRedirect(d, *kernel)
		delete(d.table.index.NodePortAddrs, localhost)
	}
}

// CheckPrerequisites reports on the redirector that Init has selected or would select.
// Listening directly requires nothing, so only Istio's ambient mode rules the relay out.
func (d *DataPlane) CheckPrerequisites(ctx context.Context) []dataplane.Prerequisite {
	if d.prerequisites != nil {
		return d.prerequisites
	}
	_, prerequisites := d.probeRedirectors(ctx)
	return prerequisites
}

// probeRedirectors returns the first usable redirector, or nil, and the resulting prerequisites of the data plane.
func (d *DataPlane) probeRedirectors(ctx context.Context) (*Redirector, []dataplane.Prerequisite) {
	for _, kernel := range d.options.Redirectors {
		prerequisites := kernel.CheckPrerequisites(ctx)
		if err := dataplane.JoinUnmet(prerequisites, netutil.IPv4); err != nil {
			slog.Debug("Cannot redirect to the relay", "with", kernel.Name, "err", err)
			continue
		}
		return &kernel, append(slices.Clip(prerequisites), newAmbientPrerequisite())
	}
	description := "sockets on this machine's own addresses; no other frontend can be served"
	if d.options.Aliases.canAdd() {
		description = "Service addresses on the interface " + d.options.Aliases.Interface
	}
	return nil, []dataplane.Prerequisite{{Description: description}}
}

// Redirector names the one that Init has chosen, if any. What that one stores is now this data plane's.
func (d *DataPlane) Redirector() string {
	if d.redirect == nil {
		return ""
	}
	return d.redirect.kernel.Name
}

// Observe sets the relay's hooks, before the first plan.
func (d *DataPlane) Observe(tracer l4proxy.Tracer, onDial func(l4proxy.Dial)) {
	d.options.Relay.Tracer, d.options.Relay.OnDial = tracer, onDial
}

// FullSync keeps the sockets, connections and session affinity entries of the frontends that stay.
func (d *DataPlane) FullSync(ctx context.Context, p *model.Plan) ([]netutil.Key, error) {
	if err := d.options.Aliases.loadOwned(); err != nil {
		return nil, err
	}
	change := d.table.diffPlan(p)
	d.table.setPods(p.LocalTraffic)
	err := d.applyChange(ctx, change, func() error { return d.redirect.fullSync(ctx, p, change) })
	_ = d.options.Aliases.removeUnused(ctx) // it logs, and CollectGarbage tries again
	return nil, err
}

// PartialSync writes to the kernel only where a frontend comes, goes, or changes whom it forwards.
func (d *DataPlane) PartialSync(ctx context.Context, c *model.Change) error {
	return d.applyChange(ctx, c, func() error { return d.redirect.partialSync(ctx, c) })
}

// applyChange adds frontends to the relay before it calls redirect, and deletes them after.
func (d *DataPlane) applyChange(ctx context.Context, c *model.Change, redirect func() error) (err error) {
	if len(c.Frontends) > 0 || d.redirect != nil {
		if err := d.startRelay(); err != nil {
			return err
		}
	}
	unrestricted := ruleCache{}
	for _, t := range c.Frontends {
		if t.Key().Protocol == netutil.SCTP {
			d.noteSCTP(t)
		} else if t.New != nil {
			d.relay.Load().Set(d.toRelayFrontend(t.New, unrestricted))
			d.table.set(t.Key(), t.New)
		}
	}
	d.table.setNodeRanges(c.NodePortRanges)
	moved := d.table.setNodeAddrs(c.NodePortAddrs, d.options.Aliases.isOwned)
	if d.redirect != nil {
		err = redirect()
	}
	for _, t := range c.Frontends {
		if t.New == nil {
			d.table.set(t.Key(), nil)
			d.relay.Load().Delete(t.Key())
		}
	}
	d.direct.applyChange(ctx, c, moved)
	return err
}

func (d *DataPlane) startRelay() error {
	if d.relay.Load() != nil {
		return nil
	}
	options := d.options.Relay
	options.IsLoop = d.isLoop
	started, err := l4proxy.New(options)
	d.relay.Store(started)
	return err
}

// isRedirectedAddr reports whether the kernel brings an address's traffic. Loopback
// addresses always get sockets: a rule would open them to the node's neighbours.
func (d *DataPlane) isRedirectedAddr(addr netip.Addr) bool {
	return d.redirect != nil && !addr.IsLoopback()
}

// toRelayFrontend leaves source ranges to the kernel where it redirects, since it may masquerade the node's own clients.
func (d *DataPlane) toRelayFrontend(f *model.Frontend, unrestricted ruleCache) *model.Frontend {
	if !f.HasSourceRanges || !d.isRedirectedAddr(f.Addr) {
		return f
	}
	return unrestricted.derive(f, func(rule *model.ForwardingRule) { rule.HasSourceRanges = false })
}

// isLoop reports whether backend is itself a relayed frontend, so that a dial would loop.
func (d *DataPlane) isLoop(protocol netutil.Protocol, backend netip.AddrPort) bool {
	f := d.table.find(netutil.Key{Addr: backend.Addr(), Port: backend.Port(), Protocol: protocol})
	return f != nil && (!d.isRedirectedAddr(backend.Addr()) || !isOwnBackend(f))
}

func (d *DataPlane) noteSCTP(t model.FrontendChange) {
	if t.New != nil {
		d.sctp[t.New.Owner]++
		if d.sctp[t.New.Owner] == 1 {
			slog.Warn("SCTP is unsupported in userspace mode; skipping the port", "service", t.New.Owner)
		}
	}
	if t.Old != nil {
		d.sctp[t.Old.Owner]--
		if d.sctp[t.Old.Owner] == 0 {
			delete(d.sctp, t.Old.Owner)
		}
	}
	d.table.set(t.Key(), t.New)
}

// CollectGarbage retries the sockets and aliases that failed, and collects the redirector's garbage.
func (d *DataPlane) CollectGarbage(ctx context.Context) error {
	d.direct.retryFailed(ctx)
	if d.redirect == nil {
		return nil
	}
	return d.redirect.kernel.CollectGarbage(ctx)
}

// DetectDrift checks the redirector's rules and the listeners that they lead to.
func (d *DataPlane) DetectDrift(ctx context.Context) error {
	if d.redirect == nil {
		return nil
	}
	return d.redirect.detectDrift(ctx)
}

// Remove deletes the addresses that were added. A redirector's rules are for its own mode to remove.
func (d *DataPlane) Remove(ctx context.Context) error {
	if err := d.options.Aliases.loadOwned(); err != nil {
		return err
	}
	return d.options.Aliases.removeUnused(ctx)
}

// Release leaves new connections to the kernel if it can, and frees every port.
func (d *DataPlane) Release() (err error) {
	d.direct.cancelRetry()
	if d.redirect != nil {
		err = d.redirect.handOver()
	}
	if running := d.relay.Load(); running != nil {
		running.CloseListeners()
	}
	return err
}

// Close calls Release, and lets open connections finish.
func (d *DataPlane) Close() error {
	err := d.Release()
	if running := d.relay.Load(); running != nil {
		if open := running.Stats().OpenConnections; open > 0 {
			slog.Info("Waiting for relayed connections to end", "connections", open, "limit", d.options.DrainTimeout)
		}
		ctx, cancel := context.WithTimeout(context.Background(), d.options.DrainTimeout)
		defer cancel()
		running.Shutdown(ctx)
	}
	if d.redirect != nil {
		err = errors.Join(err, d.redirect.originalDsts.Close())
	}
	return err
}

// Stats returns the relay's counters. Any goroutine may call it.
func (d *DataPlane) Stats() l4proxy.Stats {
	if running := d.relay.Load(); running != nil {
		return running.Stats()
	}
	return l4proxy.Stats{}
}

func isForwarded(f *model.Frontend) bool {
	return f != nil && f.Protocol != netutil.SCTP &&
		slices.ContainsFunc(f.Actions[:], func(r model.ForwardingAction) bool { return r.Verdict == model.Forward })
}
