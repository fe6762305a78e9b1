//go:build linux

package iptables

import (
	"bytes"
	"maps"
	"os"
	"slices"
	"sync"

	"sluice/internal/linux/xtables"
	"sluice/internal/model"
)

// sectionSize is how many rules one transaction of the nft back end writes.
var sectionSize = sync.OnceValue(func() int {
	if ids, err := os.ReadFile("/proc/self/uid_map"); err == nil && !bytes.Contains(ids, []byte(" 4294967295")) {
		return 200 // in a user namespace the program cannot enlarge its socket buffer
	}
	// The program's time grows with the square of this, and the kernel validates the whole table for each.
	return 12000
})

// chainWeight is how many rules a chain counts for.
const chainWeight = 5

// tableEdit is the chains of one table that a change touches, as they were and as they will be.
type tableEdit struct {
	table  *table
	before map[string]chain
	found  xtables.Chains // what the kernel holds, where before is not known
	after  []chain        // each before those that lead to it, so that any first few can be written alone
}

func newEdit(t *table) *tableEdit { return &tableEdit{table: t, before: map[string]chain{}} }

func (e *tableEdit) addChain(c chain) {
	if c.shared {
		e.table.refCounts[c.name]++
		if e.table.refCounts[c.name] > 1 {
			return
		}
	}
	e.after = append(e.after, c)
}

func (e *tableEdit) deleteChain(c chain) {
	if c.shared {
		e.table.refCounts[c.name]--
		if e.table.refCounts[c.name] > 0 {
			return
		}
		delete(e.table.refCounts, c.name)
	}
	e.before[c.name] = c
}

func (e *tableEdit) replaceChains(before, after []chain) {
	for _, c := range after {
		e.addChain(c)
	}
	for _, c := range before {
		e.deleteChain(c)
	}
}

func (e *tableEdit) addFrontendChanges(frontendChanges []model.FrontendChange) {
	unchanged := map[[2]*model.ForwardingRule]bool{}
	for _, t := range frontendChanges {
		if t.Old != nil && t.New != nil {
			if pair := [...]*model.ForwardingRule{t.Old.ForwardingRule, t.New.ForwardingRule}; unchanged[pair] || hasSameVerdicts(pair[0], pair[1]) {
				unchanged[pair] = true
				continue
			}
		}
		before, after := e.table.buildRules(t.Old), e.table.buildRules(t.New)
		e.replaceChains(before.chains, after.chains)
		if after.entry != before.entry {
			e.table.getTree(t.Key()).set(t.Key(), after.entry)
		}
	}
	e.table.addresses.flush(e)
	e.table.nodePorts.flush(e)
	e.table.portRanges.flush(e)
}

// summary describes all chains of a table but the checksum's. It depends on their contents alone.
type summary struct {
	chainCount, ruleCount int
	hash                  uint64
}

func (s *summary) apply(e *tableEdit) {
	s.chainCount += len(e.after) - len(e.before)
	for _, c := range e.before {
		s.ruleCount -= len(c.rules)
		s.hash -= c.computeHash()
	}
	for _, c := range e.after {
		s.ruleCount += len(c.rules)
		s.hash += c.computeHash()
	}
}

// restoreCommands is an edit as iptables-restore takes it.
type restoreCommands struct {
	script xtables.Script
	// deletedLabels has the labels of the counting rules that go, by chain.
	deletedLabels map[string][]string
	rulesWritten  int

	table         xtables.Table
	splitsCommits bool
	size          int // in the open section
}

// buildCommands writes only what differs. The legacy back end replaces a whole table at every commit, so it gets just one.
func (e *tableEdit) buildCommands(backend xtables.Backend) *restoreCommands {
	c := &restoreCommands{table: e.table.name, splitsCommits: backend == xtables.NFT, deletedLabels: map[string][]string{}}
	removed := maps.Clone(e.before)
	for _, after := range e.after {
		before, existed := removed[after.name]
		delete(removed, after.name)
		switch {
		case existed && slices.Equal(before.rules, after.rules):
		case e.found.Has(after.name) && after.hasRules(e.found[after.name].Rules):
		case existed && after.disjoint && after.hasCounters():
			c.patchChain(before, after)
		default:
			c.recordDeletedRules(before.name, before.rules...)
			c.reserveSection(len(after.rules)).Write(after.name, after.listRuleTexts()...)
		}
	}
	names := slices.Sorted(maps.Keys(removed))
	for _, name := range names { // all are emptied first, since they lead to each other
		c.recordDeletedRules(name, removed[name].rules...)
		c.reserveSection(0).Write(name)
	}
	for _, name := range names {
		c.reserveSection(0).DeleteChain(name)
	}
	return c
}

// patchChain leaves alone the rules that stay, and so their counters.
func (c *restoreCommands) patchChain(before, after chain) {
	section := c.reserveSection(len(after.rules))
	for _, r := range before.rules {
		if !slices.Contains(after.rules, r) {
			c.recordDeletedRules(before.name, r)
			section.Delete(before.name, r.text)
		}
	}
	for _, r := range after.rules {
		if !slices.Contains(before.rules, r) {
			section.Append(after.name, r.text)
		}
	}
}

func (c *restoreCommands) recordDeletedRules(chain string, rules ...rule) {
	for _, r := range rules {
		if r.hasCounter() {
			c.deletedLabels[chain] = append(c.deletedLabels[chain], r.label)
		}
	}
}

// reserveSection returns a section with room for one more chain.
func (c *restoreCommands) reserveSection(rules int) *xtables.Section {
	if c.splitsCommits && c.size+chainWeight+rules > sectionSize() {
		c.script.Commit()
		c.size = 0
	}
	c.size += chainWeight + rules
	c.rulesWritten += rules
	return c.script.Table(c.table)
}
