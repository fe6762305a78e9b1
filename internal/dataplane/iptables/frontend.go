//go:build linux

package iptables

import (
	"fmt"
	"slices"

	"sluice/internal/dataplane"
	"sluice/internal/dataplane/rollback"
	"sluice/internal/linux/xtables"
	"sluice/internal/model"
	"sluice/internal/netutil"
)

const (
	fromNode    = "-m addrtype --src-type LOCAL"
	notFromNode = "-m addrtype ! --src-type LOCAL"
)

// ruleOptions holds the parts of rules that are the same for all frontends of a family.
type ruleOptions struct {
	family             netutil.IPFamily
	fromPod            string // empty if there is no pod detector
	mark               uint32
	localhostNodePorts bool
	rollback           rollback.Rules
	rangeChains        rangeChainCache
}

func newRuleOptions(family netutil.IPFamily, pods model.LocalTrafficDetector, options Options) ruleOptions {
	return ruleOptions{
		family: family, mark: 1 << options.MasqueradeBit, fromPod: dataplane.FormatPodMatch(pods, family),
		localhostNodePorts: options.LocalhostNodePorts[family], rollback: rollback.NewRules(family, options.MasqueradeBit),
		rangeChains: rangeChainCache{},
	}
}

func (o ruleOptions) setMark() string { return fmt.Sprintf("-j MARK --set-xmark %#x/%#[1]x", o.mark) }

// frontendRules is what one table holds for one frontend: its rule in a tree, and the
// chains behind that, each before those that lead to it. It is zero for nothing.
// It names no backend: those are in the chains of the frontend's forwarding rule.
type frontendRules struct {
	entry  rule
	chains []chain
}

// frontendWriter builds a frontendRules.
type frontendWriter struct {
	ruleOptions
	*model.Frontend
	chains []chain
}

// ruleAction is what a rule does with the packets that it matches.
type ruleAction struct {
	target  string
	counted string // the verdict under which they count, if any
}

// buildNATRules returns a frontend's rules in the nat table, which cannot drop. A packet that is
// not forwarded leaves it at once, and so never meets a NodePort at the same address.
func (o ruleOptions) buildNATRules(f *model.Frontend) frontendRules {
	if f == nil {
		return frontendRules{}
	}
	w, leave := frontendWriter{ruleOptions: o, Frontend: f}, ruleAction{target: "-j ACCEPT"}
	forward := leave
	if isForwarded(f) {
		forward = ruleAction{"-j " + getForwardID(f).getChainName(), model.Forward.String()}
	}
	return w.buildVerdictRules([...]ruleAction{model.Drop: leave, model.Reject: leave, model.Forward: forward})
}

// buildFilterRules returns a frontend's rules in the filter table, which sees what no proxy has translated.
func (o ruleOptions) buildFilterRules(f *model.Frontend) frontendRules {
	if !needsFilterRules(f) {
		return frontendRules{}
	}
	w := frontendWriter{ruleOptions: o, Frontend: f}
	return w.buildVerdictRules([...]ruleAction{
		model.Drop: {"-j DROP", model.Drop.String()}, model.Reject: {"-j " + chainReject, model.Reject.String()}, model.Forward: {target: "-j RETURN"},
	})
}

// hasSameVerdicts reports whether a frontend has the same frontendRules with either rule.
func hasSameVerdicts(a, b *model.ForwardingRule) bool {
	return a.RuleID == b.RuleID && a.HasSourceRanges == b.HasSourceRanges && slices.Equal(a.SourceRanges, b.SourceRanges) &&
		slices.EqualFunc(a.Actions[:], b.Actions[:], func(a, b model.ForwardingAction) bool { return a.Verdict == b.Verdict })
}

func isForwarded(f *model.Frontend) bool {
	return f != nil && slices.ContainsFunc(f.Actions[:], forwards)
}

func forwards(r model.ForwardingAction) bool { return r.Verdict == model.Forward }

func isRejected(f *model.Frontend) bool { return f.Actions[model.FromNode].Verdict == model.Reject }

func needsFilterRules(f *model.Frontend) bool {
	return f != nil && (f.HasSourceRanges || !forwards(f.Actions[model.FromNode]) || !forwards(f.Actions[model.FromOutside]))
}

// buildVerdictRules maps each traffic source to the action for its verdict. None of its rules
// names a backend, so their counters outlast a change of backends.
func (w *frontendWriter) buildVerdictRules(actions [3]ruleAction) frontendRules {
	next, outside := actions[w.Actions[model.FromNode].Verdict], actions[w.Actions[model.FromOutside].Verdict]
	if next != outside {
		next = ruleAction{target: "-g " + w.addChain(kindClients, w.buildSourceRules(next, outside))}
	}
	if next != actions[model.Drop] {
		next = w.restrictSources(next, actions[model.Drop])
	}
	return frontendRules{w.buildRule(matchKey(w.Key), next), w.chains}
}

func (w *frontendWriter) restrictSources(admitted, others ruleAction) ruleAction {
	if !w.HasSourceRanges {
		return admitted
	}
	ranges := w.rangeChains.getChain(w.ForwardingRule, others.target)
	w.chains = append(w.chains, ranges)
	check := []rule{newRule("-j", ranges.name)}
	if others.counted != "" {
		check = []rule{w.buildRule("", ruleAction{"-j " + ranges.name, countedChecked}), w.buildRule("", ruleAction{counted: countedAllowed})}
	}
	return ruleAction{target: "-g " + w.addChain(kindSources, append(check, w.buildRule("", admitted)))}
}

// rangeChainCache builds the chain of a forwarding rule's source ranges once for all its frontends. A sync clears it.
type rangeChainCache map[rangeChainKey]chain

type rangeChainKey struct {
	rule       *model.ForwardingRule
	denyTarget string
}

// getChain returns a shared chain that returns for the allowed sources, and ends in denyTarget.
func (cache rangeChainCache) getChain(forwarding *model.ForwardingRule, denyTarget string) chain {
	key := rangeChainKey{forwarding, denyTarget}
	if _, isCached := cache[key]; !isCached {
		var rules []rule
		for _, source := range forwarding.SourceRanges {
			rules = append(rules, newRule(matchPrefix("-s", source), "-j RETURN"))
		}
		cache[key] = newSharedChain(kindRanges, append(rules, newRule(denyTarget)))
	}
	return cache[key]
}

func (w *frontendWriter) buildSourceRules(inside, outside ruleAction) (rules []rule) {
	if w.fromPod != "" {
		rules = append(rules, w.buildRule(w.fromPod, inside))
	}
	return append(rules, w.buildRule(fromNode, inside), w.buildRule("", outside))
}

func (w *frontendWriter) buildRule(match string, s ruleAction) rule {
	text := label{w.Key, s.counted}.comment(w.Owner)
	r := newRule(match, formatComment(text), s.target)
	if s.counted != "" {
		r.label = text
	}
	return r
}

// addChain names a chain by its owner too, so that a key passes to another Service in one step.
func (w *frontendWriter) addChain(kind string, rules []rule) string {
	name := xtables.HashName(kind, fmt.Sprint(w.Key, " ", w.Owner))
	w.chains = append(w.chains, chain{name: name, rules: rules})
	return name
}
