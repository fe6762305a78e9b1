//go:build linux

package xtables

import "slices"

// kube-proxy's chains, whose jumps from the built-in chains give the position of Sluice's.
const (
	kubeServicesChain    = "KUBE-SERVICES"
	kubePostroutingChain = "KUBE-POSTROUTING"
)

var kubeFilterChains = []string{kubeServicesChain, "KUBE-EXTERNAL-SERVICES", "KUBE-PROXY-FIREWALL", "KUBE-IPVS-FILTER", "KUBE-IPVS-OUT-FILTER"}

// indexOfJump returns the index of the first rule that jumps to one of chains, or -1.
func indexOfJump(rules []Rule, chains ...string) int {
	return slices.IndexFunc(rules, func(rule Rule) bool { return slices.Contains(chains, rule.Target()) })
}

// AfterKubeServices is the Position of a jump that translates: directly after the
// jump to KUBE-SERVICES, so that a returning kube-proxy translates first, or else the first.
func AfterKubeServices(rules []Rule) int { return indexOfJump(rules, kubeServicesChain) + 1 }

// BeforeKubePostrouting is the Position of a jump that masquerades: directly before the jump to KUBE-POSTROUTING, or else the first.
func BeforeKubePostrouting(rules []Rule) int { return max(0, indexOfJump(rules, kubePostroutingChain)) }

// BeforeKubeFilters is the Position of a jump that rejects and drops: that of kube-proxy's first such jump, or else the first.
func BeforeKubeFilters(rules []Rule) int { return max(0, indexOfJump(rules, kubeFilterChains...)) }

// MoveToKubePostrouting moves a jump of the nat table's POSTROUTING chain behind the other
// rules that precede the jump to KUBE-POSTROUTING.
func MoveToKubePostrouting(section *Section, rules []Rule, jump Rule) {
	from, to := slices.Index(rules, jump), indexOfJump(rules, kubePostroutingChain)-1
	if from < 0 || from >= to {
		return
	}
	section.Delete("POSTROUTING", jump)
	section.Insert("POSTROUTING", to, jump)
}
