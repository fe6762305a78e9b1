//go:build linux

package hostfirewall

import (
	"slices"
	"strings"

	"sluice/internal/linux/xtables"
)

// leadingChainPrefixes name the chains that stay ahead of a new jump. NetworkPolicy engines move their
// jumps back to the top at their next refresh, and to pass them until then would skip their policy.
var leadingChainPrefixes = []string{"cali-", "CILIUM_", "KUBE-ROUTER-", "WEAVE-NPC", "AZURE-NPM", "ANTREA-", "KUBE-FIREWALL", "SLUICE-"}

// atKubeProxyJump is the position of kube-proxy's jump to one of the chains. Without
// one it is at the top, where kube-proxy would insert it: a firewall's own chain may end in REJECT.
func atKubeProxyJump(chains ...string) func([]xtables.Rule) int {
	return func(rules []xtables.Rule) int {
		index := findJump(rules, chains...)
		if index >= 0 && !slices.ContainsFunc(rules[:index], xtables.Rule.RefusesAll) {
			return index
		}
		return countLeadingJumps(rules)
	}
}

// findJump returns the index of the first rule that jumps to one of the chains, or -1.
func findJump(rules []xtables.Rule, chains ...string) int {
	return slices.IndexFunc(rules, func(rule xtables.Rule) bool { return slices.Contains(chains, rule.Target()) })
}

func countLeadingJumps(rules []xtables.Rule) int {
	for i, rule := range rules {
		if !slices.ContainsFunc(leadingChainPrefixes, func(prefix string) bool { return strings.HasPrefix(rule.Target(), prefix) }) {
			return i
		}
	}
	return len(rules)
}
