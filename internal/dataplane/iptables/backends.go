//go:build linux

package iptables

import (
	"fmt"
	"net/netip"
	"slices"

	"sluice/internal/linux/kernel"
	"sluice/internal/linux/xtables"
	"sluice/internal/model"
)

const (
	maxRulesPerSelection = 32 // in one chain; more backends are selected by group first
	maxGroupSize         = maxRulesPerSelection * maxRulesPerSelection
)

// selectBackend returns rules that translate every packet to one of the backends.
func (w *forwardWriter) selectBackend(backends model.BackendSet) (rules []rule) {
	if w.AffinityTimeout != 0 {
		for _, backend := range backends.ListAddrs() {
			matchAffinity := fmt.Sprintf("--update --seconds %d --reap", kernel.RoundUpToSeconds(w.AffinityTimeout))
			rules = append(rules, w.buildDNATRule(backend, w.matchRecent(matchAffinity, backend)))
		}
	}
	return append(rules, w.selectRandomly(backends)...)
}

// selectRandomly groups backends by their index, so a change of one rewrites one group.
func (w *forwardWriter) selectRandomly(backends model.BackendSet) (rules []rule) {
	size := 1
	for size*maxRulesPerSelection < len(backends) && size < maxGroupSize {
		size *= maxRulesPerSelection
	}
	left := backends.SumWeights()
	for group := range slices.Chunk(backends, size) {
		probability := xtables.MatchProbability(group.SumWeights(), left)
		left -= group.SumWeights()
		if len(group) == 1 {
			rules = append(rules, w.buildDNATRule(group[0].AddrPort, probability, w.matchRecent("--set", group[0].AddrPort)))
		} else {
			rules = append(rules, newRule(probability, w.addSharedChain(w.selectRandomly(group))))
		}
	}
	return rules
}

// buildDNATRule adds no comment. Both back ends go over every rule at each commit, and one would double this one's size.
func (w *forwardWriter) buildDNATRule(backend netip.AddrPort, matches ...string) rule {
	return newRule(slices.Concat([]string{"-p", w.protocol.String()}, matches, []string{xtables.DNAT(backend)})...)
}

// matchRecent refers to a backend's list of clients. The kernel keeps a list for as
// long as any rule names it, so affinity entries are shared by frontends, and outlive the process.
func (w *forwardWriter) matchRecent(command string, backend netip.AddrPort) string {
	if w.AffinityTimeout == 0 {
		return ""
	}
	return xtables.Recent(command, xtables.HashName(kindAffinity, w.Owner.String()+" "+backend.String()), xtables.AllBits(w.family))
}

// addSharedChain returns the jump to a chain that is named by its rules.
func (w *forwardWriter) addSharedChain(rules []rule) string {
	shared := newSharedChain(kindBackends, rules)
	w.chains = append(w.chains, shared)
	return "-j " + shared.name
}
