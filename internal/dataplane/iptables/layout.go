//go:build linux

package iptables

import (
	"maps"
	"net/netip"
	"slices"

	"sluice/internal/linux/xtables"
	"sluice/internal/model"
	"sluice/internal/netutil"
)

// layout is what the two tables of one family should hold. It does no I/O, and
// keeps no frontend's chains: a FrontendChange has all that is needed to rebuild them.
type layout struct {
	ruleOptions
	nat, filter                   *table
	clusterIPs                    tree
	nodePortAddrs                 map[netip.Addr]struct{}
	nodePortRanges, serviceRanges map[netip.Prefix]struct{}
}

type table struct {
	name                             xtables.Table
	buildRules                       func(*model.Frontend) frontendRules
	addresses, nodePorts, portRanges tree
	refCounts                        map[string]int // of each shared chain and forward chain

	summary      summary // as of the latest write
	checksum     xtables.Checksum
	checkedStamp string // as of the latest DetectDrift that found no drift
}

func newLayout(d ruleOptions) *layout {
	newTable := func(name xtables.Table, partOf func(*model.Frontend) frontendRules) *table {
		return &table{
			name: name, buildRules: partOf, refCounts: map[string]int{},
			addresses: tree{root: chainAddresses}, nodePorts: tree{root: chainNodePorts}, portRanges: tree{root: chainPortRanges},
		}
	}
	return &layout{
		ruleOptions: d, nat: newTable(xtables.NAT, d.buildNATRules), filter: newTable(xtables.Filter, d.buildFilterRules),
		clusterIPs:    tree{root: chainClusterIPs},
		nodePortAddrs: map[netip.Addr]struct{}{}, nodePortRanges: map[netip.Prefix]struct{}{}, serviceRanges: map[netip.Prefix]struct{}{},
	}
}

func (t *table) getTree(key netutil.Key) *tree {
	switch {
	case key.IsNodePort():
		return &t.nodePorts
	case key.IsRange():
		return &t.portRanges
	}
	return &t.addresses
}

// buildFullSync fills an empty layout, and returns edits that write every chain.
func (l *layout) buildFullSync(p *model.Plan) []*tableEdit {
	nat, filter := newEdit(l.nat), newEdit(l.filter)
	nat.addChain(l.buildMasqueradeChain())
	filter.addChain(l.buildRejectChain())
	l.applyChange(&p.Change, filter, nat, filter)
	for _, e := range []*tableEdit{nat, filter} {
		clear(e.before)
		for _, c := range l.buildFixedChains(e.table) {
			if !slices.ContainsFunc(e.after, func(added chain) bool { return added.name == c.name }) {
				e.addChain(c)
			}
		}
	}
	return []*tableEdit{nat, filter}
}

// buildPartialSync returns the edits that make a change, in order. A refusal comes before
// its translation goes and stays until one is back, or packets would leave
// untranslated. A cluster IP is known only while its frontends are: a reset would end a client's retries.
func (l *layout) buildPartialSync(c *model.Change) []*tableEdit {
	early, nat, late := newEdit(l.filter), newEdit(l.nat), newEdit(l.filter)
	translate, refuse := l.buildTranslateChain(), l.buildRefuseChain()
	l.applyChange(c, early, nat, late)
	nat.deleteChain(translate)
	nat.addChain(l.buildTranslateChain())
	late.deleteChain(refuse)
	late.addChain(l.buildRefuseChain())
	return []*tableEdit{early, nat, late}
}

// applyChange brings the layout up to date, and adds what changes to the edits, the two entry chains apart.
func (l *layout) applyChange(c *model.Change, early, nat, late *tableEdit) {
	defer clear(l.rangeChains)
	var tightened, others []model.FrontendChange
	for _, t := range c.Frontends {
		switch {
		case t.Key().Family() != l.family:
		case needsFilterRules(t.New) && t.Old != nil && (!needsFilterRules(t.Old) || isRejected(t.New)):
			tightened = append(tightened, t)
		default:
			others = append(others, t)
		}
	}
	early.addFrontendChanges(tightened)
	all := slices.Concat(tightened, others)
	l.editForwardChains(nat, all)
	nat.addFrontendChanges(all)
	late.addFrontendChanges(others)

	clusterIPs := filterFamily(c.ClusterIPs, l.family, netutil.GetIPFamily)
	for _, addr := range clusterIPs.Removed {
		l.clusterIPs.set(netutil.Key{Addr: addr}, rule{})
	}
	l.clusterIPs.flush(early)
	for _, addr := range clusterIPs.Added {
		l.clusterIPs.set(netutil.Key{Addr: addr}, newRule(matchAddr(addr), "-j", chainReject))
	}
	l.clusterIPs.flush(late)

	filterFamily(c.NodePortAddrs, l.family, netutil.GetIPFamily).ApplyTo(l.nodePortAddrs)
	prefixFamily := func(p netip.Prefix) netutil.IPFamily { return netutil.GetIPFamily(p.Addr()) }
	filterFamily(c.NodePortRanges, l.family, prefixFamily).ApplyTo(l.nodePortRanges)
	filterFamily(c.ServiceRanges, l.family, prefixFamily).ApplyTo(l.serviceRanges)
}

func filterFamily[T comparable](d model.Delta[T], family netutil.IPFamily, familyOf func(T) netutil.IPFamily) model.Delta[T] {
	other := func(member T) bool { return familyOf(member) != family }
	return model.Delta[T]{Added: slices.DeleteFunc(slices.Clone(d.Added), other), Removed: slices.DeleteFunc(slices.Clone(d.Removed), other)}
}

// buildFixedChains returns a table's chains that always exist, each before those that lead to it.
func (l *layout) buildFixedChains(t *table) []chain {
	top := func(t *tree) chain {
		c, _ := t.render(t.getRoot())
		return c
	}
	if t == l.nat {
		return []chain{l.buildMasqueradeChain(), top(&t.addresses), top(&t.nodePorts), top(&t.portRanges), l.buildTranslateChain()}
	}
	return []chain{l.buildRejectChain(), top(&t.addresses), top(&t.nodePorts), top(&t.portRanges), top(&l.clusterIPs), l.buildRefuseChain()}
}

func (l *layout) buildLookupRules() []rule {
	rules := []rule{newRule("-j", chainAddresses)}
	for _, addr := range slices.SortedFunc(maps.Keys(l.nodePortAddrs), netip.Addr.Compare) {
		rules = append(rules, newRule(matchAddr(addr), "-j", chainNodePorts))
	}
	for _, nodePortRange := range slices.SortedFunc(maps.Keys(l.nodePortRanges), netip.Prefix.Compare) {
		rules = append(rules, newRule(matchPrefix("-d", nodePortRange), "-j", chainNodePorts))
	}
	if l.localhostNodePorts {
		// Only a locally generated packet has an output interface here.
		rules = append(rules, newRule(matchPrefix("-d", l.family.Loopback()), "-o lo -j", chainNodePorts))
	}
	return append(rules, newRule("-j", chainPortRanges))
}

func (l *layout) buildTranslateChain() chain {
	return chain{name: chainTranslate, rules: append([]rule{newRule(l.rollback.IsSupersededAtEntry(), "-j RETURN")}, l.buildLookupRules()...)}
}

func (l *layout) buildRefuseChain() chain {
	rules := slices.Concat([]rule{
		{text: l.rollback.BuildSyncDetector()},
		newRule("-m conntrack --ctstate DNAT -j RETURN"),
		newRule(l.rollback.IsSuperseded(), "-j RETURN"),
	}, l.buildLookupRules(), []rule{newRule("-j", chainClusterIPs)})
	for _, serviceRange := range slices.SortedFunc(maps.Keys(l.serviceRanges), netip.Prefix.Compare) {
		// A proxy on IPVS binds its addresses to the node, and gets its turn only after this table.
		rules = append(rules, newRule(matchPrefix("-d", serviceRange), "-m addrtype ! --dst-type LOCAL -j DROP"))
	}
	return chain{name: chainRefuse, rules: rules}
}
