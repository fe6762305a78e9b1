//go:build linux

package iptables

import (
	"fmt"

	"sluice/internal/linux/xtables"
	"sluice/internal/model"
	"sluice/internal/netutil"
)

// forwardID identifies the chain that marks and translates for all frontends of one forwarding rule.
// Its name does not depend on the backends, so a change of those rewrites nothing that belongs to a frontend.
type forwardID struct {
	model.RuleID
	protocol netutil.Protocol
}

func getForwardID(f *model.Frontend) forwardID { return forwardID{f.RuleID, f.Protocol} }

func (id forwardID) getChainName() string {
	name := fmt.Sprintf("%s %s %d", id.Owner, id.protocol, id.Class)
	if id.HasRanges {
		name += " range"
	}
	return xtables.HashName(kindForward, name)
}

// forwardChange is what a set of frontend changes does to one forward chain.
type forwardChange struct {
	id            forwardID
	before, after *model.Frontend // any that uses the chain; nil if the changes have none
	userDelta     int
}

func groupByForwardID(frontendChanges []model.FrontendChange) (changes []*forwardChange) {
	byID := map[forwardID]*forwardChange{}
	getChange := func(f *model.Frontend) *forwardChange {
		id := getForwardID(f)
		change := byID[id]
		if change == nil {
			change = &forwardChange{id: id}
			byID[id], changes = change, append(changes, change)
		}
		return change
	}
	for _, t := range frontendChanges {
		if isForwarded(t.Old) {
			change := getChange(t.Old)
			change.before, change.userDelta = t.Old, change.userDelta-1
		}
		if isForwarded(t.New) {
			change := getChange(t.New)
			change.after, change.userDelta = t.New, change.userDelta+1
		}
	}
	return changes
}

// editForwardChains builds the chains of each changed forwarding rule once, however many frontends it has.
func (o ruleOptions) editForwardChains(e *tableEdit, frontendChanges []model.FrontendChange) {
	for _, change := range groupByForwardID(frontendChanges) {
		name := change.id.getChainName()
		previousUsers := e.table.refCounts[name]
		users := previousUsers + change.userDelta
		e.table.refCounts[name] = users
		if users == 0 {
			delete(e.table.refCounts, name)
		}
		// A rule that changes has a FrontendChange for each of its frontends, so otherwise it only gains or loses some.
		if previousUsers == 0 || users == 0 || change.before != nil && change.after != nil {
			e.replaceChains(o.buildForwardChains(change.before), o.buildForwardChains(change.after))
		}
	}
}

// forwardWriter builds the chains of a frontend's forwarding rule.
type forwardWriter struct {
	ruleOptions
	*model.ForwardingRule
	protocol netutil.Protocol
	chains   []chain
}

// buildForwardChains returns each chain before those that lead to it.
func (o ruleOptions) buildForwardChains(f *model.Frontend) []chain {
	if !isForwarded(f) {
		return nil
	}
	w := forwardWriter{ruleOptions: o, ForwardingRule: f.ForwardingRule, protocol: f.Protocol}
	rules := append(w.buildMarkRules(), w.buildTranslateRules()...)
	return append(w.chains, chain{name: getForwardID(f).getChainName(), rules: rules})
}

func (w *forwardWriter) buildTranslateRules() (rules []rule) {
	inside, outside := w.GetBackendLists()
	switch {
	case len(inside) == 0:
		return w.selectBackend(outside)
	case len(outside) == 0:
		return w.selectBackend(inside)
	}
	toInside, toOutside := w.addSharedChain(w.selectBackend(inside)), w.addSharedChain(w.selectBackend(outside))
	if w.fromPod != "" {
		rules = append(rules, newRule(w.fromPod, toInside))
	}
	return append(rules, newRule(fromNode, toInside), newRule(toOutside))
}

func (w *forwardWriter) buildMarkRules() (rules []rule) {
	mark := func(matches ...string) { rules = append(rules, newRule(append(matches, w.setMark())...)) }
	pod, node, outside := w.Actions[model.FromPod].Masquerade, w.Actions[model.FromNode].Masquerade, w.Actions[model.FromOutside].Masquerade
	notFromPod := ""
	if w.fromPod != "" && (!pod || !node || !outside) {
		notFromPod = "! " + w.fromPod
		if pod {
			mark(w.fromPod)
		}
	}
	switch {
	case node && outside:
		mark(notFromPod)
	case node:
		mark(notFromPod, fromNode)
	case outside:
		mark(notFromPod, notFromNode)
	}
	return rules
}
