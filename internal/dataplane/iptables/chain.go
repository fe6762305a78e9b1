//go:build linux

package iptables

import (
	"hash/fnv"
	"io"
	"net/netip"
	"slices"
	"strings"

	"sluice/internal/linux/xtables"
	"sluice/internal/netutil"
)

// chainPrefix begins the name of every chain of this data plane, and of no other.
const chainPrefix = "SLUICE-IPT-"

func isOwnChain(chain string) bool { return strings.HasPrefix(chain, chainPrefix) }

// The kinds of chain that are named by a hash.
const (
	kindTree     = chainPrefix + "T-"
	kindSources  = chainPrefix + "S-"
	kindRanges   = chainPrefix + "R-"
	kindClients  = chainPrefix + "C-"
	kindForward  = chainPrefix + "F-"
	kindBackends = chainPrefix + "B-"
	kindAffinity = chainPrefix + "A-" // a list of the recent match, not a chain
)

type chain struct {
	name  string
	rules []rule
	// No packet matches two rules of a disjoint chain, so their order is free.
	disjoint bool
	// A shared chain is named by its rules, and lasts as long as any frontend uses it.
	shared bool
}

func newSharedChain(kind string, rules []rule) chain {
	var identity strings.Builder
	for _, r := range rules {
		identity.WriteString(string(r.text))
		identity.WriteByte('\n')
	}
	return chain{name: xtables.HashName(kind, identity.String()), rules: rules, shared: true}
}

func (c chain) hasCounters() bool { return slices.ContainsFunc(c.rules, rule.hasCounter) }

func (c chain) listRuleTexts() []xtables.Rule {
	texts := make([]xtables.Rule, len(c.rules))
	for i, r := range c.rules {
		texts[i] = r.text
	}
	return texts
}

func (c chain) computeHash() uint64 {
	hash := fnv.New64a()
	_, _ = io.WriteString(hash, c.name)
	for _, r := range c.rules {
		_, _ = io.WriteString(hash, string(r.text))
	}
	return hash.Sum64()
}

// hasRules reports whether the chain has just these rules.
func (c chain) hasRules(rules []xtables.Rule) bool {
	if c.disjoint {
		return slices.Equal(slices.Sorted(slices.Values(c.listRuleTexts())), slices.Sorted(slices.Values(rules)))
	}
	return slices.Equal(c.listRuleTexts(), rules)
}

// rule is spelled as iptables-save prints it, so that the two can be compared.
type rule struct {
	text  xtables.Rule
	label string // its comment, if it counts connections or rejections
}

func (r rule) hasCounter() bool { return r.label != "" }

// newRule joins the parts that are not empty.
func newRule(parts ...string) rule {
	parts = slices.DeleteFunc(parts, func(part string) bool { return part == "" })
	return rule{text: xtables.Rule(strings.Join(parts, " "))}
}

func formatComment(text string) string { return string(xtables.Comment(text)) }

// matchPrefix matches a prefix as source (-s) or destination (-d).
func matchPrefix(flag string, p netip.Prefix) string {
	if p.Bits() == 0 {
		return ""
	}
	return flag + " " + p.Masked().String()
}

func matchAddr(addr netip.Addr) string {
	if addr.IsUnspecified() {
		return ""
	}
	return matchPrefix("-d", netip.PrefixFrom(addr, addr.BitLen()))
}

func matchKey(key netutil.Key) string {
	return string(newRule(matchAddr(key.Addr), xtables.MatchPorts(key.Protocol, key.Port, key.GetPorts().Last)).text)
}
