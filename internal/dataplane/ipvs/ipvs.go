//go:build linux

// Package ipvs is the data plane on the kernel's IP Virtual Server. Each frontend
// is a virtual server. What IPVS cannot express is stored in ipsets, for a fixed set of
// iptables rules. docs/modes/ipvs.md has the layout.
package ipvs

import (
	"context"
	"errors"
	"maps"
	"net/netip"
	"slices"
	"time"

	"sluice/internal/dataplane"
	"sluice/internal/linux/ipset"
	"sluice/internal/linux/lvs"
	"sluice/internal/linux/xtables"
	"sluice/internal/model"
	"sluice/internal/netutil"
)

// sampleSize is how many servers and routes DetectDrift reads.
const sampleSize = 16

// Options configures the data plane.
type Options struct {
	Scheduler     string
	MasqueradeBit uint8
	// A zero timeout leaves the kernel's as it is, but TCP's is then raised to outlast a keepalive.
	TCPTimeout, TCPFinTimeout, UDPTimeout time.Duration
	// KubeProxyServers lists the virtual servers that kube-proxy claims. FullSync adopts them, and Remove keeps them.
	KubeProxyServers func() ([]netutil.Key, error)
}

// DataPlane keeps virtual servers, and the sets, rules and routes around them.
type DataPlane struct {
	options     Options
	conn        lvs.Conn
	sets        ipset.Conn
	backend     xtables.Backend
	ruleChecker xtables.Checker
	link        lvs.Link

	natVersions [netutil.NumFamilies]*xtables.Checksum // nil during a drain
	setVersion  setVersion

	desired desiredState
	actual  kernelState
	sources [netutil.NumFamilies]netip.Addr // from which the node dials Service addresses
	owners  counterOwners
}

// GetFeatures implements dataplane.DataPlane.
func (d *DataPlane) GetFeatures() dataplane.Features {
	return dataplane.Features{Capabilities: dataplane.IPVSCapabilities, UsesConntrack: true, HasDelayedCounters: true, Inspector: d, Drainer: d}
}

// New returns the data plane.
func New(options Options) *DataPlane { return &DataPlane{options: options} }

// FullSync reads the kernel and writes the difference, so that servers, connections and affinity stay in place.
func (d *DataPlane) FullSync(ctx context.Context, p *model.Plan) (orphans []netutil.Key, err error) {
	d.desired = newDesiredState(p)
	dirty := d.desired.applyChange(&p.Change)
	d.backend, err = xtables.Detect(ctx)
	if err != nil {
		return nil, err
	}
	internalServers, err := d.readInternalServers(ctx) // first: while their chain is missing, that takes no process
	if err != nil {
		return nil, err
	}
	dedicated, err := d.readDedicatedState(ctx)
	if err != nil {
		return nil, err
	}
	resumes, err := d.prepare(ctx)
	if err != nil {
		return nil, err
	}
	inherited, err := d.options.KubeProxyServers()
	if err != nil {
		return nil, err
	}
	// Those from before are still Sluice's if something has emptied the sets that say so.
	claimed := slices.Concat(inherited, slices.Collect(maps.Keys(d.actual.servers)), slices.Collect(maps.Keys(dirty)))
	actual, err := d.readState(claimed)
	if err != nil {
		return nil, err
	}
	actual.internalServers, actual.dedicated = internalServers, dedicated
	d.actual = actual
	for _, key := range inherited {
		actual.inherited[key.Addr] = struct{}{}
	}
	orphans = d.listDedicatedOrphans()
	for key := range actual.servers {
		if key.Protocol == netutil.UDP && !isReservedServer(key) && d.desired.findFrontend(key) == nil {
			orphans = append(orphans, key)
		}
	}
	actual.addKeys(dirty)
	if err := d.selectSourceAddrs(dirty); err != nil {
		return nil, err
	}
	if err := d.syncKeys(ctx, dirty, false); err != nil || !resumes {
		return orphans, err
	}
	return orphans, d.writeRules(ctx, true)
}

// prepare sets up what does not depend on Services. With empty sets the rules do nothing.
//
// After an interrupted drain the ipsets and routes are stale. If resumes is true, the jump
// rules must be added only after the sync, or they would capture traffic from the active mode.
func (d *DataPlane) prepare(ctx context.Context) (resumes bool, err error) {
	hooked, err := d.getTool(netutil.IPv4).FilterExisting(ctx, xtables.NAT, chainEntry)
	if err := errors.Join(err, d.setTimeouts(), d.prepareLink()); err != nil {
		return false, err
	}
	if err := errors.Join(d.createSets(), d.setVersion.reset(&d.sets)); err != nil {
		return false, err
	}
	for _, family := range d.desired.families {
		d.natVersions[family] = &xtables.Checksum{Tool: d.getTool(family), Table: xtables.NAT, Chain: chainVersion}
	}
	if len(hooked) > 0 {
		if err := d.moveMasqueradeJumps(ctx); err != nil {
			return false, err
		}
	}
	resumes = len(hooked) == 0 && lvs.IsLocal(getReservedAddrs(netutil.IPv4).internal)
	return resumes, d.writeRules(ctx, !resumes)
}

// PartialSync writes what a change touches.
func (d *DataPlane) PartialSync(ctx context.Context, c *model.Change) error {
	dirty := d.desired.applyChange(c)
	if !c.NodeAddrs.Empty() {
		if err := d.selectSourceAddrs(dirty); err != nil {
			return err
		}
	}
	return d.syncKeys(ctx, dirty, true)
}

// syncKeys makes the kernel agree with the desired state on the dirty keys. Dedicated
// frontends take precedence over virtual servers, so they are added first and removed last.
func (d *DataPlane) syncKeys(ctx context.Context, dirty keySet, isPartialSync bool) error {
	released := keySet{}
	for key := range dirty {
		if isDedicatedAddr(key.Addr) {
			released.add(key)
			delete(dirty, key)
		}
	}
	if err := d.addDedicatedFrontends(ctx, dirty, released, isPartialSync); err != nil {
		return err
	}
	if err := d.syncServers(ctx, dirty, isPartialSync); err != nil {
		return err
	}
	if err := d.removeDedicatedFrontends(ctx, dirty, released); err != nil {
		return err
	}
	if err := d.syncServers(ctx, released, isPartialSync); err != nil {
		return err
	}
	return d.setVersion.endChange(&d.sets)
}

// syncServers syncs the virtual servers, entries and routes of the dirty keys. All that is new
// comes before anything old goes. In a partial sync, a new server takes no connection until it is
// complete. A full sync cannot afford that: an earlier proxy may be serving the frontend.
func (d *DataPlane) syncServers(ctx context.Context, dirty keySet, isPartialSync bool) error {
	internalServers, err := d.assignInternalServers(dirty)
	if err != nil {
		return err
	}
	servers, others := dirty.split()
	// A cluster IP is known only while its frontends are open: a reset would end a client's retries.
	for _, step := range []func() error{
		func() error { return d.deleteEntries(others, clusterIPs, clusterIPs) },
		func() error { return d.addEntries(servers, closed, redirected, isPartialSync) },
		func() error { return forEachKey(servers, d.addRealServers) },
		func() error { return d.addEntries(others, healthPorts, localAddrs, false) },
		func() error { return forEachKey(others, d.addRoute) },
		func() error { return d.writeRedirects(ctx, internalServers) },
		func() error {
			return forEachKey(servers, func(key netutil.Key) error { return d.removeRealServers(key, isPartialSync) })
		},
		func() error { return d.deleteEntries(servers, closed, redirected) },
		func() error { return forEachKey(others, d.deleteRoute) },
		func() error { return d.deleteEntries(others, healthPorts, localAddrs) },
		func() error { return d.addEntries(others, clusterIPs, clusterIPs, false) },
	} {
		if err := step(); err != nil {
			return err
		}
	}
	return nil
}

func forEachKey(keys []netutil.Key, step func(netutil.Key) error) error {
	for _, key := range keys {
		if err := step(key); err != nil {
			return err
		}
	}
	return nil
}

// DetectDrift checks the iptables rules, ipsets, interface, routes and virtual servers.
func (d *DataPlane) DetectDrift(ctx context.Context) error {
	if d.actual.servers == nil {
		return errors.New("no plan has been written")
	}
	return errors.Join(d.checkRules(ctx), d.checkSets(), d.checkVersions(), d.checkLink(), d.checkRoutes(), d.checkServers())
}

// CollectGarbage deletes the draining real servers whose last connections have ended.
func (d *DataPlane) CollectGarbage(ctx context.Context) error {
	return d.syncKeys(ctx, maps.Clone(d.actual.draining), false)
}

// checkVersions detects a restored snapshot of the nat table or of the ipsets.
func (d *DataPlane) checkVersions() error {
	err := d.setVersion.check(&d.sets)
	for _, family := range d.desired.families {
		err = errors.Join(err, d.natVersions[family].Check())
	}
	return err
}

// Close closes the sockets.
func (d *DataPlane) Close() error { return errors.Join(d.conn.Close(), d.sets.Close()) }
