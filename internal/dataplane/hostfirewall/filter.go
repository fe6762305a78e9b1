//go:build linux

package hostfirewall

import (
	"maps"
	"slices"
	"strconv"
	"strings"

	"sluice/internal/linux/conntrack"
	"sluice/internal/linux/xtables"
)

const (
	forwardChain = "SLUICE-FORWARD"
	healthChain  = "SLUICE-HEALTH"
	resetsChain  = "SLUICE-RESETS"

	maxMultiport = 15
)

var filterChains = []string{forwardChain, healthChain, resetsChain}

func (fw *firewall) buildFilterLayout() xtables.Layout {
	layout := xtables.Layout{Table: xtables.Filter}
	if fw.Accept {
		layout.Chains = fw.buildAcceptChains()
	}
	// A liberal conntrack translates segments that are out of window.
	if liberal, _ := conntrack.ReadSysctl("tcp_be_liberal"); fw.GuardResets && liberal == 0 {
		layout.Chains = append(layout.Chains, resetGuard)
	}
	return layout
}

// Every forwarded packet meets these rules, so the common case comes first.
func (fw *firewall) buildAcceptChains() []xtables.OwnChain {
	return []xtables.OwnChain{{
		Name:  forwardChain,
		Rules: []xtables.Rule{"-m conntrack --ctstate RELATED,ESTABLISHED -j ACCEPT", fw.acceptMasqueraded()},
		Hooks: []xtables.Hook{{From: "FORWARD", Jump: "-j " + forwardChain, Position: atKubeProxyJump("KUBE-FORWARD")}},
	}, {
		Name:  healthChain,
		Rules: fw.buildInputRules(),
		Hooks: []xtables.Hook{{From: "INPUT", Jump: "-j " + healthChain, Position: atKubeProxyJump("KUBE-NODEPORTS", "KUBE-NODE-PORT")}},
	}}
}

// A reply that conntrack finds out of window is not translated back. It reaches the client, or
// after a masquerade the node, from an unknown address, and the reset that answers it ends the
// real connection. kube-proxy drops every invalid packet, and with them all asymmetrically
// routed traffic. That reset is invalid too, and to drop it alone is enough.
var resetGuard = xtables.OwnChain{
	Name:  resetsChain,
	Rules: []xtables.Rule{"-m conntrack --ctstate INVALID -j DROP"},
	Hooks: []xtables.Hook{
		{From: "FORWARD", Jump: matchReset + " -j " + resetsChain, Position: beforeForeignRules},
		{From: "OUTPUT", Jump: matchReset + " -j " + resetsChain, Position: beforeForeignRules},
	},
}

const matchReset = "-p tcp -m tcp --tcp-flags RST RST"

// beforeForeignRules may be after Sluice's accept rules, which accept no invalid reset and so spare established connections the guard.
func beforeForeignRules(rules []xtables.Rule) int {
	if len(rules) > 0 && rules[0].Target() == forwardChain {
		return 1
	}
	return 0
}

func (fw *firewall) acceptMasqueraded() xtables.Rule {
	return xtables.Rulef("-m mark --mark %#x/%#[1]x -j ACCEPT", fw.getMasqueradeMark())
}

func (fw *firewall) buildInputRules() (rules []xtables.Rule) {
	for chunk := range slices.Chunk(slices.Sorted(maps.Keys(fw.healthPorts)), maxMultiport) {
		list := make([]string, len(chunk))
		for i, port := range chunk {
			list[i] = strconv.Itoa(int(port))
		}
		rules = append(rules, xtables.Rulef("-p tcp -m multiport --dports %s -j ACCEPT", strings.Join(list, ",")))
	}
	if fw.AcceptRelayed {
		rules = append(rules, fw.acceptMasqueraded())
	}
	return rules
}
