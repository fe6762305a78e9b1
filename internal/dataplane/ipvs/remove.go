//go:build linux

package ipvs

import (
	"context"
	"errors"
	"log/slog"
	"maps"
	"slices"

	"sluice/internal/async"
	"sluice/internal/linux/lvs"
	"sluice/internal/linux/xtables"
	"sluice/internal/model"
	"sluice/internal/netutil"
)

// findFamilies sets up an empty desired state for the families in which an earlier process left something.
func (d *DataPlane) findFamilies() (found bool, _ error) {
	d.desired = newDesiredState(&model.Plan{})
	if !lvs.Loaded() {
		return false, nil
	}
	names, namesErr := d.sets.Names()
	routes, routesErr := routeProtocol.List()
	for family := range netutil.IPFamily(netutil.NumFamilies) {
		left := hasKey(routes, getReservedAddrs(family).internal)
		for r := range setRole(numRoles) {
			left = left || slices.Contains(names, r.set(family).Name)
		}
		if left {
			d.desired.families = append(d.desired.families, family)
		}
		d.sources[family] = routes[getReservedAddrs(family).internal]
	}
	return len(d.desired.families) > 0, errors.Join(namesErr, routesErr)
}

// removeNATChains leaves new connections to whatever else translates them.
func removeNATChains(ctx context.Context) error {
	return xtables.ForEachTool(func(tool xtables.Tool) error {
		names, err := tool.Names(xtables.NAT, isDedicatedChain)
		if err != nil {
			return err
		}
		return tool.RemoveChains(ctx, xtables.NAT, append(names, chainEntry, chainServer, chainClosed, chainPod, chainNode, chainInside, chainDrop,
			chainRedirects, chainDedicated, chainPorts, chainRanges, chainSuperseded, chainVersion)...)
	})
}

// Drain returns when the last connection through Sluice's virtual servers has ended.
// Until then their addresses stay local, and guarded.
func (d *DataPlane) Drain(ctx context.Context) error {
	if found, err := d.findFamilies(); !found || err != nil {
		return err
	}
	if err := removeNATChains(ctx); err != nil {
		return err
	}
	d.natVersions = [netutil.NumFamilies]*xtables.Checksum{}
	if err := errors.Join(d.createSets(), d.setVersion.reset(&d.sets), d.prepareLink()); err != nil {
		return err
	}
	backoff := lvs.NewDrainBackoff()
	for isLogged := false; ; isLogged = true {
		if err := async.Sleep(ctx, backoff.NextDelay()); err != nil {
			return err
		}
		if err := d.drainServers(ctx, !isLogged); err != nil || len(d.actual.servers) == 0 {
			return err
		}
		if !isLogged {
			slog.Info("Waiting for the connections that the IPVS mode set up to end", "virtualServers", len(d.actual.servers))
		}
	}
}

// drainServers applies the empty desired state.
func (d *DataPlane) drainServers(ctx context.Context, first bool) (err error) {
	if !first {
		return d.syncKeys(ctx, maps.Clone(d.actual.draining), false)
	}
	d.actual, err = d.readState(nil)
	if err != nil {
		return err
	}
	dirty := keySet{}
	d.actual.addKeys(dirty)
	return d.syncKeys(ctx, dirty, false)
}

// Remove deletes the virtual servers, routes, chains, sets and link. It keeps what a running kube-proxy has taken back.
func (d *DataPlane) Remove(ctx context.Context) error {
	if found, err := d.findFamilies(); !found || err != nil {
		return err
	}
	kubeProxyServers, err := d.options.KubeProxyServers()
	if err := errors.Join(err, removeNATChains(ctx)); err != nil {
		return err
	}
	actual, err := d.readState(nil)
	if err != nil {
		return err
	}
	d.actual = kernelState{}
	for _, key := range subtract(slices.Collect(maps.Keys(actual.servers)), kubeProxyServers) {
		if err := d.conn.DeleteServer(actual.servers[key].config); err != nil {
			return wrapServerError(key, err)
		}
	}
	if len(kubeProxyServers) == 0 {
		err = lvs.DeleteLink()
	}
	if err := errors.Join(err, routeProtocol.DeleteAll()); err != nil {
		return err
	}
	return d.removeGuard(ctx)
}

func (d *DataPlane) removeGuard(ctx context.Context) error {
	err := xtables.ForEachTool(func(tool xtables.Tool) error {
		return errors.Join(
			tool.RemoveChains(ctx, xtables.NAT, chainMasquerade),
			tool.RemoveChains(ctx, xtables.Filter, chainGuard, chainSuperseded, chainOpen, chainOnward, chainReject))
	})
	if err == nil {
		err = d.sets.Destroy(versionSet)
	}
	for _, family := range d.desired.families {
		for r := range setRole(numRoles) {
			if err == nil {
				err = d.sets.Destroy(r.set(family))
			}
		}
	}
	return err
}
