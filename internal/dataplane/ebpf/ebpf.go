//go:build linux

// Package ebpf is the nftables data plane with two accelerators: a flow cache at tc, which forwards the packets of
// established connections as netfilter last did, and a socket layer, which connects TCP sockets directly to backends.
// Neither is needed for correct forwarding. docs/modes/ebpf.md describes the design.
package ebpf

import (
	"context"
	"errors"
	"log/slog"
	"slices"
	"sync"

	"golang.org/x/sys/unix"

	"sluice/internal/dataplane"
	"sluice/internal/dataplane/ebpf/bpf"
	"sluice/internal/dataplane/ebpf/legacy"
	"sluice/internal/dataplane/nftables"
	"sluice/internal/model"
	"sluice/internal/netutil"
)

// Options selects whose sockets the socket layer translates.
type Options struct{ HostSockets, PodSockets bool }

// DataPlane adds the BPF programs to an nftables data plane.
type DataPlane struct {
	*nftables.DataPlane
	options  Options
	migrated bool // the state of the legacy tc NAT, if any, has been taken over

	mu      sync.RWMutex // guards the fields below against calls from other goroutines
	objects *bpf.BPFObjects
	cache   *flowCache // nil before FullSync
	sockets *socketLayer
}

// GetFeatures implements dataplane.DataPlane.
func (d *DataPlane) GetFeatures() dataplane.Features {
	features := d.DataPlane.GetFeatures()
	features.Inspector, features.Drainer, features.FlowCache = d, d, d
	features.TranslatesSockets = d.options != Options{}
	return features
}

// New returns the data plane. It takes ownership of rules.
func New(rules *nftables.DataPlane, options Options) *DataPlane {
	return &DataPlane{DataPlane: rules, options: options}
}

// CheckPrerequisites loads the programs and keeps them for FullSync, so that the verifier runs while the first lists arrive.
func (d *DataPlane) CheckPrerequisites(ctx context.Context) []dataplane.Prerequisite {
	prerequisites := d.DataPlane.CheckPrerequisites(ctx) // this also loads the conntrack module, whose functions the programs call
	err := d.load()
	if errors.Is(err, unix.EPERM) {
		return append(prerequisites, dataplane.Prerequisite{
			Description: "the capabilities SYS_ADMIN and NET_ADMIN", Err: err, Remediation: "run as root, or in a privileged container",
		})
	}
	prerequisites = append(prerequisites, dataplane.Prerequisite{
		Description: "a kernel that accepts the BPF programs (Linux 6.1 or later, with BTF)", Err: err, Remediation: "use --proxy-mode=nftables",
	})
	if err != nil || d.options == (Options{}) {
		return prerequisites
	}
	return append(prerequisites, dataplane.Prerequisite{
		Description: "the node's cgroup v2 root, for the socket layer", Err: d.sockets.cgroupErr, Optional: true,
		Remediation: "mount the node's /sys/fs/cgroup; without it nftables translates every connection",
	})
}

func (d *DataPlane) load() error {
	if d.objects != nil {
		return nil
	}
	sockets := openSocketLayer(d.options)
	options, err := sockets.getLoadOptions()
	if err == nil {
		defer options.Peers.Close()
		sockets.objects, err = bpf.Load(options)
	}
	if err != nil {
		return errors.Join(err, sockets.close())
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	d.objects, d.sockets = sockets.objects, sockets
	return nil
}

// FullSync writes the nftables rules and the socket layer's table concurrently, and then starts the flow cache.
func (d *DataPlane) FullSync(ctx context.Context, p *model.Plan) (orphans []netutil.Key, err error) {
	if err := d.load(); err != nil {
		return nil, err
	}
	tableErr := make(chan error)
	go func() { tableErr <- d.sockets.fullSync(p) }()
	orphans, err = d.fullSyncRules(ctx, p)
	socketErr := <-tableErr
	if err != nil {
		return orphans, err
	}
	if socketErr == nil {
		socketErr = d.sockets.attach()
	}
	if socketErr != nil {
		d.sockets.table = nil
		slog.Warn("The socket layer is off; nftables translates every connection", "reason", socketErr)
	}
	d.stopCache()
	cache, err := startFlowCache(d.objects, p.LocalTraffic)
	d.mu.Lock()
	defer d.mu.Unlock()
	d.cache = cache
	return orphans, err
}

func (d *DataPlane) fullSyncRules(ctx context.Context, p *model.Plan) (orphans []netutil.Key, err error) {
	if d.migrated {
		return d.DataPlane.FullSync(ctx, p)
	}
	orphans, err = legacy.Migrate(ctx, d.DataPlane, p)
	d.migrated = err == nil
	return orphans, err
}

// PartialSync changes the socket layer's table first, since that takes microseconds.
func (d *DataPlane) PartialSync(ctx context.Context, c *model.Change) error {
	if err := d.sockets.table.apply(c); err != nil {
		return err
	}
	return d.DataPlane.PartialSync(ctx, c)
}

// DetectDrift checks the nftables rules and that the programs are attached.
func (d *DataPlane) DetectDrift(ctx context.Context) error {
	if d.cache == nil {
		return errors.New("no plan has been written")
	}
	differences, err := d.verifyHooks()
	for _, difference := range differences {
		err = errors.Join(err, errors.New(difference))
	}
	return errors.Join(err, d.DataPlane.DetectDrift(ctx))
}

func (d *DataPlane) verifyHooks() ([]string, error) {
	tc, tcErr := d.cache.interfaces.verify()
	cgroup, cgroupErr := d.sockets.verifyHooks()
	return slices.Concat(tc, cgroup), errors.Join(tcErr, cgroupErr)
}

// Verify compares the nftables rules, the hooks and the socket layer's table with p.
func (d *DataPlane) Verify(ctx context.Context, p *model.Plan) ([]string, error) {
	rules, rulesErr := d.DataPlane.Verify(ctx, p)
	hooks, hooksErr := d.verifyHooks()
	table, tableErr := d.sockets.table.verify(p)
	return slices.Concat(hooks, table, rules), errors.Join(hooksErr, tableErr, rulesErr)
}

// VerifyFrontend compares the nftables elements and the socket layer's entries of f.
func (d *DataPlane) VerifyFrontend(ctx context.Context, f *model.Frontend) ([]string, error) {
	rules, err := d.DataPlane.VerifyFrontend(ctx, f)
	return append(rules, d.sockets.table.verifyFrontend(f)...), err
}

// ReadCounters adds the connections that the socket layer translated to the nftables counters.
func (d *DataPlane) ReadCounters(ctx context.Context) (dataplane.Counters, error) {
	traffic, err := d.DataPlane.ReadCounters(ctx)
	d.mu.RLock()
	defer d.mu.RUnlock()
	if err != nil || d.objects == nil {
		return traffic, err
	}
	traffic.Counts, err = d.sockets.addCounts(traffic.Counts)
	return traffic, err
}

// GetCacheStatus implements dataplane.FlowCache.
func (d *DataPlane) GetCacheStatus() (*dataplane.FlowCacheStatus, error) {
	d.mu.RLock()
	defer d.mu.RUnlock()
	if d.cache == nil {
		return nil, nil
	}
	return d.cache.getStatus()
}

// InvalidateUDPFlows implements dataplane.FlowCache.
func (d *DataPlane) InvalidateUDPFlows() error {
	d.mu.RLock()
	defer d.mu.RUnlock()
	if d.cache == nil {
		return nil
	}
	return d.cache.invalidateUDPFlows()
}

func (d *DataPlane) stopCache() {
	d.mu.Lock()
	cache := d.cache
	d.cache = nil
	d.mu.Unlock()
	if cache != nil {
		cache.stop()
	}
}

// Close stops the flow cache and the socket layer. The nftables rules keep serving.
func (d *DataPlane) Close() error { return errors.Join(d.unload(), d.DataPlane.Close()) }

func (d *DataPlane) unload() error {
	d.stopCache()
	d.mu.Lock()
	defer d.mu.Unlock()
	objects := d.objects
	d.objects = nil
	if objects == nil {
		return nil
	}
	return errors.Join(d.sockets.close(), objects.Close())
}

// Drain removes the flow cache, and waits until the legacy tc NAT has no connection left.
func (d *DataPlane) Drain(ctx context.Context) error {
	return errors.Join(removeFlowCache(), legacy.Drain(ctx))
}

// Remove detaches all programs. It leaves the nftables table, which belongs to the nftables mode too.
func (d *DataPlane) Remove(context.Context) error {
	return errors.Join(d.unload(), removeFlowCache(), removePeerPrograms(), legacy.Remove())
}

// PrepareModeChange does the part of a change to another mode that needs this mode's privileges.
func PrepareModeChange() error { return errors.Join(removeFlowCache(), legacy.StopNewFlows()) }
