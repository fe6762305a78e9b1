//go:build linux

package xtables

import "slices"

// Hook is a jump from a built-in chain, which other programs write to as well.
type Hook struct {
	From     string
	Jump     Rule
	Position func(others []Rule) int // where a new jump goes
	Precedes string                  // unless empty, a chain whose jump must come later
}

// First is the Position before all other rules.
func First([]Rule) int { return 0 }

// IsReachable reports whether packets reach the jump, given the built-in chain's rules.
func (h Hook) IsReachable(rules []Rule) bool {
	at := slices.Index(rules, h.Jump)
	return at >= 0 && !slices.ContainsFunc(rules[:at], func(rule Rule) bool {
		return rule.RefusesAll() || h.Precedes != "" && rule.Target() == h.Precedes
	})
}

// EnsureJump adds the jump to a section, given the built-in chain's rules, and returns what those will be.
// It leaves a jump that packets reach where it is: others may have placed their rules around it.
func (h Hook) EnsureJump(section *Section, rules []Rule) []Rule {
	if h.IsReachable(rules) {
		return rules
	}
	rules, target := slices.Clone(rules), h.Jump.Target()
	if at := slices.IndexFunc(rules, func(rule Rule) bool { return rule.Target() == target }); at >= 0 {
		section.Delete(h.From, rules[at])
		rules = slices.Delete(rules, at, at+1)
	}
	position := h.Position(rules)
	if position > 0 && position == len(rules) {
		section.Append(h.From, h.Jump)
	} else {
		section.Insert(h.From, position, h.Jump)
	}
	return slices.Insert(rules, position, h.Jump)
}
