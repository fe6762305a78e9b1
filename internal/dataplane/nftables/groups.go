//go:build linux

package nftables

import (
	"slices"

	"sluice/internal/linux/nft"
	"sluice/internal/model"
)

// group is one forwarding rule in the kernel, for all frontends of sharedClass that have it.
type group struct {
	id            uint32 // never reused, so a packet in flight cannot take one group for another
	rule          *model.ForwardingRule
	frontendCount int
}

// groupIndex finds groups by their rule's contents. An ID has several
// during a change, or where userspace mode redirects only some of a rule's frontends.
type groupIndex struct {
	byRuleID map[model.RuleID][]*group
	lastID   uint32
}

// find returns nil if no group has rule.
func (index *groupIndex) find(rule *model.ForwardingRule) *group {
	for _, g := range index.byRuleID[rule.RuleID] {
		if g.rule.Equal(rule) {
			return g
		}
	}
	return nil
}

func isShared(f *model.Frontend) bool { return f != nil && getFrontendClass(f) == sharedClass }

// joinGroup counts a frontend in the group of rule, which it adds if need be.
func (r *ruleset) joinGroup(tx *nft.Tx, rule *model.ForwardingRule) *group {
	g := r.groups.find(rule)
	if g == nil {
		if r.groups.byRuleID == nil {
			r.groups.byRuleID = map[model.RuleID][]*group{}
		}
		r.groups.lastID++
		g = &group{id: r.groups.lastID}
		r.groups.byRuleID[rule.RuleID] = append(r.groups.byRuleID[rule.RuleID], g)
		r.updateGroup(tx, g, rule)
	}
	g.frontendCount++
	return g
}

// leaveGroup undoes joinGroup.
func (r *ruleset) leaveGroup(tx *nft.Tx, g *group) {
	g.frontendCount--
	if g.frontendCount > 0 {
		return
	}
	ruleID := g.rule.RuleID
	r.updateGroup(tx, g, nil)
	r.groups.byRuleID[ruleID] = slices.DeleteFunc(r.groups.byRuleID[ruleID], func(other *group) bool { return other == g })
	if len(r.groups.byRuleID[ruleID]) == 0 {
		delete(r.groups.byRuleID, ruleID)
	}
}

func (r *ruleset) updateGroup(tx *nft.Tx, g *group, rule *model.ForwardingRule) {
	before, after := r.swapRule(sharedClass, g.rule, rule)
	r.writeRuleElements(elementWriter{tx: tx, key: nft.Number(g.id)}, sharedClass, before, after)
	g.rule = rule
}

// groupUpdate gives a group a new version of its rule, which changes no frontend's element.
type groupUpdate struct {
	ruleset       *ruleset
	group         *group
	rule          *model.ForwardingRule
	frontendCount int // of those that go from the group's rule to this one
}

// splitGroupUpdates takes out of frontendChanges those by which all frontends of a group get the same new rule.
func (d *DataPlane) splitGroupUpdates(frontendChanges []model.FrontendChange) (updates []*groupUpdate, rest []model.FrontendChange) {
	candidates := map[*group]*groupUpdate{}
	findCandidate := func(t model.FrontendChange) *groupUpdate {
		if !isShared(t.Old) || !isShared(t.New) || t.Old.RuleID != t.New.RuleID {
			return nil
		}
		r := d.getRuleset(t.Old.Addr)
		g := r.groups.find(t.Old.ForwardingRule)
		if candidates[g] == nil {
			candidates[g] = &groupUpdate{ruleset: r, group: g, rule: t.New.ForwardingRule}
		}
		if !candidates[g].rule.Equal(t.New.ForwardingRule) {
			return nil
		}
		return candidates[g]
	}
	for _, t := range frontendChanges {
		if update := findCandidate(t); update != nil {
			update.frontendCount++
		}
	}
	isComplete := map[*groupUpdate]bool{}
	claimed := map[model.RuleID]bool{} // two groups must not end up with equal rules
	for g, update := range candidates {
		if id := g.rule.RuleID; update.frontendCount == g.frontendCount && !claimed[id] && update.ruleset.groups.find(update.rule) == nil {
			updates, isComplete[update], claimed[id] = append(updates, update), true, true
		}
	}
	if len(updates) == 0 {
		return nil, frontendChanges
	}
	for _, t := range frontendChanges {
		if !isComplete[findCandidate(t)] {
			rest = append(rest, t)
		}
	}
	return updates, rest
}

func writeGroupUpdate(tx *nft.Tx, update *groupUpdate) {
	update.ruleset.updateGroup(tx, update.group, update.rule)
}
