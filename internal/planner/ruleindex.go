package planner

import (
	"sluice/internal/model"
)

// ruleIndex holds the previous version of a Service's rules.
type ruleIndex map[model.RuleID]*model.ForwardingRule

func (index ruleIndex) addAll(frontends []*model.Frontend) {
	var last *model.ForwardingRule
	for _, f := range frontends {
		if f.ForwardingRule != last {
			index[f.RuleID], last = f.ForwardingRule, f.ForwardingRule
		}
	}
}

// intern returns the previous version of rule if that is equal, and otherwise a copy of rule.
func (index ruleIndex) intern(rule *model.ForwardingRule) *model.ForwardingRule {
	if previous := index[rule.RuleID]; rule.Equal(previous) {
		return previous
	}
	return new(*rule)
}

// getBackends returns the previous backends of a Service port for a class of rule and of client.
func (index ruleIndex) getBackends(id model.RuleID, class model.RuleClass, client model.TrafficSource) model.BackendSet {
	id.Class = class
	if rule := index[id]; rule != nil {
		return rule.Actions[client].Backends
	}
	if class == model.ExternalRule {
		return index.getBackends(id, model.RestrictedRule, client)
	}
	return nil
}
