//go:build linux

package iptables

import (
	"fmt"

	"sluice/internal/linux/xtables"
	"sluice/internal/netutil"
)

// The chains that exist whatever the plan holds.
const (
	chainTranslate  = chainPrefix + "TRANSLATE"  // nat
	chainMasquerade = chainPrefix + "MASQUERADE" // nat
	chainRefuse     = chainPrefix + "REFUSE"     // filter
	chainReject     = chainPrefix + "REJECT"     // filter
	chainClusterIPs = chainPrefix + "CLUSTER-IPS"
	chainAddresses  = chainPrefix + "ADDRESSES"
	chainNodePorts  = chainPrefix + "NODEPORTS"
	chainPortRanges = chainPrefix + "PORT-RANGES"
	chainChecksum   = chainPrefix + "CHECKSUM"
)

// extensions are the matches and targets that rules use.
var extensions = []string{
	"addrtype", "bpf", "comment", "conntrack", "mark", "multiport", "recent", "statistic", "tcp", "udp",
	"DNAT", "MARK", "MASQUERADE", "REJECT",
}

// tables is in the order in which they are unhooked: a successor that does not use NAT must not be refused.
var tables = []xtables.Table{xtables.Filter, xtables.NAT}

// firstChains is, beside chainChecksum, the chain that is written first and deleted last, and so shows whether a table has any.
var firstChains = map[xtables.Table]string{xtables.NAT: chainMasquerade, xtables.Filter: chainReject}

var hooks = map[xtables.Table][]xtables.Hook{
	xtables.NAT: {
		{From: "POSTROUTING", Jump: masqueradeJump, Position: xtables.BeforeKubePostrouting},
		{From: "PREROUTING", Jump: "-j " + chainTranslate, Position: xtables.AfterKubeServices},
		{From: "OUTPUT", Jump: "-j " + chainTranslate, Position: xtables.AfterKubeServices},
	},
	xtables.Filter: {
		{From: "INPUT", Jump: refuseNew, Position: xtables.BeforeKubeFilters},
		{From: "FORWARD", Jump: refuseNew, Position: xtables.BeforeKubeFilters},
		{From: "OUTPUT", Jump: refuseNew, Position: xtables.BeforeKubeFilters},
	},
}

// refuseNew takes only the packets that the nat table has seen. A repeated SYN of an older
// attempt skips that table, and must be able to try again once its stale conntrack entry is deleted.
const refuseNew = "-m conntrack --ctstate NEW ! --ctstatus CONFIRMED -j " + chainRefuse

const masqueradeJump = "-j " + chainMasquerade

func (o ruleOptions) buildMasqueradeChain() chain {
	return chain{name: chainMasquerade, rules: []rule{
		newRule(o.rollback.HasProbeMark(), o.rollback.IsSuperseded(), "-j RETURN"),
		newRule(xtables.Hairpin(o.family), "-m conntrack --ctstate DNAT", o.setMark()),
		newRule(fmt.Sprintf("-m mark ! --mark %#x/%#[1]x -j RETURN", o.mark)),
		// Left on, the mark would have the outer packet of a tunnel masqueraded too.
		newRule(fmt.Sprintf("-j MARK --set-xmark %#x/0x0", o.mark)),
		newRule("-j MASQUERADE --random-fully"),
	}}
}

func (o ruleOptions) buildRejectChain() chain {
	return chain{name: chainReject, rules: []rule{
		newRule("-p tcp -j REJECT --reject-with tcp-reset"),
		newRule("-j REJECT --reject-with", [...]string{netutil.IPv4: "icmp-port-unreachable", netutil.IPv6: "icmp6-port-unreachable"}[o.family]),
	}}
}
