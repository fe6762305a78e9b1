//go:build linux

package iptables

import (
	"context"
	"slices"
	"strings"

	"sluice/internal/linux/xtables"
	"sluice/internal/model"
	"sluice/internal/netutil"
)

// FullSync writes every chain that differs, from the leaves up, hooks them in, and deletes the rest.
// A chain's name says what it serves, so old and new chains work together meanwhile.
func (d *DataPlane) FullSync(ctx context.Context, p *model.Plan) (orphans []netutil.Key, err error) {
	d.backend, err = d.findBackend(ctx)
	if err != nil {
		return nil, err
	}
	d.layouts = nil
	d.counters.reset()
	found := map[netutil.Key]struct{}{}
	for _, family := range p.Families {
		l := newLayout(newRuleOptions(family, p.LocalTraffic, d.options))
		d.layouts = append(d.layouts, l)
		for _, e := range l.buildFullSync(p) {
			if err := d.fullSyncTable(ctx, d.getTableRef(l, e.table), e, found); err != nil {
				return nil, err
			}
		}
	}
	return p.FilterAbsent(found), removeWhere(ctx, func(tool xtables.Tool) bool {
		return tool.Backend != d.backend || !slices.Contains(p.Families, tool.Family)
	})
}

func (d *DataPlane) fullSyncTable(ctx context.Context, at xtables.TableRef, e *tableEdit, udp map[netutil.Key]struct{}) error {
	old, err := at.Tool.Names(at.Table, isOwnChain)
	if err != nil {
		return err
	}
	e.table.checksum = xtables.Checksum{Tool: at.Tool, Table: at.Table, Chain: chainChecksum}
	if len(old) > 0 { // otherwise the write depends on nothing that is read
		var desired summary
		desired.apply(e)
		if err := e.table.checksum.Begin(ctx, desired.hash); err != nil {
			return err
		}
	}
	if err := findUDPFrontends(at, old, udp); err != nil {
		return err
	}
	e.found, err = at.Tool.Read(ctx, at.Table, append(xtables.BuiltIn(at.Table), old...)...)
	if err != nil {
		// A rule that the programs cannot read must not keep its chain from being written anew.
		e.found, err = at.Tool.Read(ctx, at.Table, xtables.BuiltIn(at.Table)...)
		if err != nil {
			return err
		}
	}
	if err := d.writeEdit(ctx, at, e); err != nil {
		return err
	}
	if err := at.Tool.Restore(ctx, buildMissingJumps(at.Table, e.found)); err != nil {
		return err
	}
	stale := findStaleChains(old, e.after)
	if len(stale) == 0 {
		return nil
	}
	return at.Tool.DeleteChains(ctx, at.Table, func(name string) bool { return stale[name] })
}

func buildMissingJumps(table xtables.Table, builtIn xtables.Chains) *xtables.Script {
	var script xtables.Script
	for _, hook := range hooks[table] {
		rules := hook.EnsureJump(script.Table(table), builtIn[hook.From].Rules)
		if hook.Jump == masqueradeJump {
			xtables.MoveToKubePostrouting(script.Table(table), rules, hook.Jump)
		}
	}
	return &script
}

// findStaleChains returns the names that none of the chains has.
func findStaleChains(names []string, chains []chain) map[string]bool {
	left := make(map[string]bool, len(names))
	for _, name := range names {
		left[name] = true
	}
	for _, c := range chains {
		delete(left, c.name)
	}
	delete(left, chainChecksum)
	return left
}

// findUDPFrontends reads the keys from the comments in the trees of the nat table.
func findUDPFrontends(at xtables.TableRef, chains []string, udp map[netutil.Key]struct{}) error {
	trees := slices.DeleteFunc(slices.Clone(chains), func(name string) bool {
		return at.Table != xtables.NAT || name != chainAddresses && name != chainNodePorts && name != chainPortRanges && !strings.HasPrefix(name, kindTree)
	})
	counters, err := at.Tool.Counters(at.Table, trees...)
	for _, counter := range counters {
		if l, ok := parseLabel(counter.Comment); ok && l.key.Protocol == netutil.UDP {
			udp[l.key] = struct{}{}
		}
	}
	return err
}

// Remove deletes the chains from both back ends.
func (d *DataPlane) Remove(ctx context.Context) error {
	return removeWhere(ctx, func(xtables.Tool) bool { return true })
}

func removeWhere(ctx context.Context, match func(xtables.Tool) bool) error {
	return xtables.ForEachTool(func(tool xtables.Tool) error {
		if !match(tool) {
			return nil
		}
		return removeChains(ctx, tool)
	})
}

func removeChains(ctx context.Context, tool xtables.Tool) error {
	var used []xtables.Table
	for _, table := range tables {
		found, err := tool.FilterExisting(ctx, table, firstChains[table], chainChecksum)
		if len(found) > 0 {
			used, err = append(used, table), tool.Unhook(ctx, table, isOwnChain)
		}
		if err != nil {
			return err
		}
	}
	for _, table := range used {
		if err := tool.DeleteChains(ctx, table, isOwnChain); err != nil {
			return err
		}
	}
	return nil
}
