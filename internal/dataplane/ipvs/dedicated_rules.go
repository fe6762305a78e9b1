//go:build linux

package ipvs

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"sluice/internal/dataplane"
	"sluice/internal/linux/xtables"
	"sluice/internal/model"
	"sluice/internal/netutil"
)

// The chains of a dedicated frontend are named by one of these and a hash of its key.
const (
	kindEntry    = "SLUICE-IPVS-E-" // counts, and so does not change with the backends
	kindSources  = "SLUICE-IPVS-S-" // drops clients outside the source ranges
	kindVerdicts = "SLUICE-IPVS-V-" // marks for masquerade, or drops
	kindBackends = "SLUICE-IPVS-B-" // translates; empty for the verdict Reject
)

var chainKinds = []string{kindEntry, kindSources, kindVerdicts, kindBackends}

// The comments of the counting rules are the entry chain's name and one of these.
const admittedSuffix, rejectedSuffix, droppedSuffix = " admitted", " rejected", " dropped"

func getChainName(kind string, key netutil.Key) string { return xtables.HashName(kind, key.String()) }

func isDedicatedChain(name string) bool {
	return slices.ContainsFunc(chainKinds, func(kind string) bool { return strings.HasPrefix(name, kind) })
}

// chainRef identifies a chain of the nat table.
type chainRef struct {
	family netutil.IPFamily
	name   string
}

// jumpRule is the rule, in chainPorts or chainRanges, that leads to a dedicated frontend.
type jumpRule struct {
	from chainRef
	rule xtables.Rule
}

func buildJumpRule(key netutil.Key) jumpRule {
	from, ports := chainPorts, key.GetPorts()
	if key.IsRange() {
		from = chainRanges
	}
	return jumpRule{
		chainRef{key.Family(), from},
		newRule("-d", toHostPrefix(key.Addr).String(), xtables.MatchPorts(key.Protocol, ports.First, ports.Last), "-j", getChainName(kindEntry, key)),
	}
}

func parseUDPJumpRule(rule xtables.Rule) (key netutil.Key, ok bool) {
	var destination string
	_, _ = fmt.Sscanf(string(rule), "-d %s -p udp -m udp --dport %d:%d", &destination, &key.Port, &key.LastPort) // one port leaves LastPort 0
	prefix, err := netip.ParsePrefix(destination)
	key.Addr, key.Protocol = prefix.Addr(), netutil.UDP
	return key, err == nil && key.Port != 0
}

// selection chooses among a list of backends: by a dedicated server if it has one, and otherwise by rules.
type selection struct {
	backends model.BackendSet
	server   netutil.Key
}

func (s selection) hasServer() bool { return s.server.Addr.IsValid() }

// sourceMatch matches a traffic source after the earlier ones. iptables-save prints the protocol between its two parts.
type sourceMatch struct {
	source          model.TrafficSource
	base, extension string
}

// listSourceMatches ends with one that matches every packet.
func (r ruleset) listSourceMatches() []sourceMatch {
	others := []sourceMatch{{source: model.FromNode, extension: fromNode}, {source: model.FromOutside}}
	switch {
	case r.pods.CIDRs[r.family].Bits() == 0:
		return []sourceMatch{{source: model.FromPod}}
	case r.pods.Covers(r.family):
		return slices.Insert(others, 0, sourceMatch{source: model.FromPod, base: dataplane.FormatPodMatch(r.pods, r.family)})
	}
	return others
}

func (r ruleset) buildDedicatedChains(key netutil.Key, f *model.Frontend, selections []selection) []xtables.OwnChain {
	var chains []xtables.OwnChain
	addChain := func(kind string, rules []xtables.Rule) (jump string) {
		chains = append(chains, xtables.OwnChain{Name: getChainName(kind, key), Rules: rules})
		return "-j " + getChainName(kind, key)
	}
	name := getChainName(kindEntry, key)
	drop := string(newRule(string(xtables.Comment(name+droppedSuffix)), r.formatDrop()))
	var entry []xtables.Rule
	if f.HasSourceRanges {
		entry = append(entry, newRule(addChain(kindSources, buildSourceRules(f.SourceRanges, drop))))
	}
	addChain(kindEntry, append(entry,
		newRule(addChain(kindVerdicts, r.buildVerdictRules(f, drop))),
		newRule(string(xtables.Comment(name+admittedSuffix)), addChain(kindBackends, r.buildBackendRules(key.Protocol, selections))),
		newRule(string(xtables.Comment(name+rejectedSuffix)), r.formatReject())))
	return chains
}

func buildSourceRules(allowed []netip.Prefix, drop string) (rules []xtables.Rule) {
	for _, prefix := range allowed {
		if prefix.Bits() == 0 {
			return nil
		}
		rules = append(rules, newRule("-s", prefix.Masked().String(), "-j RETURN"))
	}
	return append(rules, newRule(drop))
}

func (r ruleset) buildVerdictRules(f *model.Frontend, drop string) (rules []xtables.Rule) {
	for _, match := range r.listSourceMatches() {
		action, target := f.Actions[match.source], "-j RETURN"
		switch {
		case action.Verdict == model.Drop:
			target = drop
		case action.Masquerade:
			rules = append(rules, newRule(match.base, match.extension, r.formatSetMark()))
		case action.Verdict == model.Forward && match.source == model.FromNode:
			rules = append(rules, r.buildOldSocketRule())
		}
		rules = append(rules, newRule(match.base, match.extension, target))
	}
	return rules
}

// buildBackendRules gives outside clients the last of selections, and the others the first.
func (r ruleset) buildBackendRules(protocol netutil.Protocol, selections []selection) (rules []xtables.Rule) {
	switch len(selections) {
	case 0:
		return nil
	case 1:
		return buildSelectionRules(protocol, sourceMatch{}, selections[0])
	}
	for _, match := range r.listSourceMatches() {
		s := selections[0]
		if match.source == model.FromOutside {
			s = selections[1]
		}
		rules = append(rules, buildSelectionRules(protocol, match, s)...)
	}
	return rules
}

func buildSelectionRules(protocol netutil.Protocol, match sourceMatch, s selection) (rules []xtables.Rule) {
	targets := s.backends
	if s.hasServer() {
		targets = model.NewBackendSet(netip.AddrPortFrom(s.server.Addr, s.server.Port))
	}
	remainingWeight := targets.SumWeights()
	for _, target := range targets {
		rules = append(rules, newRule(match.base, "-p", protocol.String(), match.extension,
			xtables.MatchProbability(uint64(target.Weight), remainingWeight), xtables.DNAT(target.AddrPort)))
		remainingWeight -= uint64(target.Weight)
	}
	return rules
}
