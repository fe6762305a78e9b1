package userspace

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net/netip"
	"slices"
	"sync"
	"time"

	"sluice/internal/dataplane"
	"sluice/internal/dataplane/staleconntrack"
	"sluice/internal/linux/conntrack"
	"sluice/internal/model"
	"sluice/internal/netutil"
)

const (
	handOverTimeout = 15 * time.Second
	// handshakeGracePeriod is how long handshakes and requests that were already redirected have to complete.
	handshakeGracePeriod = 250 * time.Millisecond
)

// Redirector is the data plane of a kernel mode, with the mode's name.
type Redirector struct {
	dataplane.DataPlane
	Name string
}

// redirect gives a kernel data plane the plan, with the relay as each frontend's
// only backend. So the kernel checks source ranges, tells the classes of client
// apart, rejects and drops, exactly as in that mode.
type redirect struct {
	plane        *DataPlane
	kernel       Redirector
	listeners    redirectListeners
	originalDsts conntrack.OriginalDstResolver
	isSynced     bool // the kernel has the table

	cleaner   *staleconntrack.Cleaner
	stopTasks func() // nil until it runs
}

func newRedirect(d *DataPlane, kernel Redirector) *redirect {
	return &redirect{plane: d, kernel: kernel, cleaner: staleconntrack.NewCleaner(func(staleconntrack.Result) {})}
}

// notifyCleaner tells the cleaner which reply sources are valid for UDP flows: to the relay, or straight
// to a serving backend if they are from before the relay took over. Of TCP frontends it tells only the new ones.
func (r *redirect) notifyCleaner(c *model.Change) {
	rules := ruleCache{}
	withListeners := func(f *model.Frontend) *model.Frontend {
		if !isForwarded(f) {
			return f
		}
		return rules.derive(f, func(rule *model.ForwardingRule) {
			rule.Ejected = nil
			rule.Serving = slices.Concat(f.Serving, r.listeners.getBackends(f.Key, model.FromNode).ListAddrs(), r.listeners.getBackends(f.Key, model.FromOutside).ListAddrs())
			slices.SortFunc(rule.Serving, netip.AddrPort.Compare)
		})
	}
	flows := model.Change{NodePortAddrs: c.NodePortAddrs, NodePortRanges: c.NodePortRanges}
	for _, t := range c.Frontends {
		if key := t.Key(); key.Protocol != netutil.SCTP && !key.Addr.IsLoopback() {
			flows.Frontends = append(flows.Frontends, model.FrontendChange{Old: withListeners(t.Old), New: withListeners(t.New)})
		} else if key.Protocol == netutil.TCP && t.Old == nil {
			flows.Frontends = append(flows.Frontends, t)
		}
	}
	r.cleaner.OnChange(&flows)
}

// fullSync takes the plan p, and its difference c from the table's previous contents.
func (r *redirect) fullSync(ctx context.Context, p *model.Plan, c *model.Change) error {
	if err := checkAmbient(); err != nil {
		return r.bypassRelay(ctx, p, err)
	}
	err := r.openListeners(p.Families)
	r.notifyCleaner(c)
	if err != nil {
		return r.recordSyncResult(err)
	}
	orphans, err := r.kernel.FullSync(ctx, r.translatePlan(p))
	r.notifyCleaner(&p.Change) // any frontend may have been missing
	r.cleaner.MarkDirty(orphans)
	if r.stopTasks == nil {
		var running sync.WaitGroup
		tasksCtx, cancel := context.WithCancel(context.WithoutCancel(ctx))
		running.Go(func() { r.cleaner.Run(tasksCtx) })
		if requestDriftCheck := r.plane.options.RequestDriftCheck; requestDriftCheck != nil {
			running.Go(func() { pollAmbient(tasksCtx, requestDriftCheck) })
		}
		r.stopTasks = func() { cancel(); running.Wait() }
	}
	return r.recordSyncResult(err)
}

func (r *redirect) partialSync(ctx context.Context, c *model.Change) error {
	r.notifyCleaner(c)
	if requestDriftCheck := r.plane.options.RequestDriftCheck; requestDriftCheck != nil && !c.NodeAddrs.Empty() {
		requestDriftCheck() // the listeners' address may be among them
	}
	if translated := r.translateChange(c); !translated.Empty() {
		return r.recordSyncResult(r.kernel.PartialSync(ctx, &translated))
	}
	return r.recordSyncResult(nil)
}

func (r *redirect) recordSyncResult(err error) error {
	r.isSynced = err == nil
	if r.isSynced {
		r.cleaner.OnSyncSuccess(nil)
	}
	return err
}

func (r *redirect) detectDrift(ctx context.Context) error {
	return errors.Join(r.kernel.DetectDrift(ctx), r.listeners.checkAddrs(), checkAmbient())
}

// handOver gives the kernel the real backends, so that it serves while no process does.
func (r *redirect) handOver() error {
	defer r.kernel.Close()
	if r.stopTasks == nil {
		return nil
	}
	r.stopTasks()
	r.stopTasks = nil
	ctx, cancel := context.WithTimeout(context.Background(), handOverTimeout)
	defer cancel()
	if !r.isSynced {
		slog.Warn("Skipping handover to the kernel: the last sync failed")
		return nil
	}
	if err := r.kernel.DetectDrift(ctx); err != nil {
		slog.Warn("Skipping handover to the kernel: its rules were modified", "err", err)
		return nil
	}
	if err := r.kernel.CollectGarbage(ctx); err != nil {
		slog.Warn("Skipping handover to the kernel: garbage collection failed", "err", err)
		return nil
	}
	var rules, flows model.Change
	translator := r.newTranslator()
	for _, f := range r.plane.table.index.Frontends {
		if isRedirected(f) && !translator.isOwnBackend(f) {
			rules.Frontends = append(rules.Frontends, model.FrontendChange{Old: translator.translate(f), New: f})
			flows.Frontends = append(flows.Frontends, model.FrontendChange{New: f})
		}
	}
	if err := r.kernel.PartialSync(ctx, &rules); err != nil {
		return fmt.Errorf("leaving the Services to the kernel: %w", err)
	}
	time.Sleep(handshakeGracePeriod)
	r.cleaner.OnChange(&flows)
	r.cleaner.CleanStaleEntries()
	slog.Info("Left new connections to the kernel", "mode", r.kernel.Name)
	return nil
}
