//go:build linux

package ipvs

import "sluice/internal/linux/xtables"

// After a rollback no process removes the virtual servers and local routes, and no rule can make IPVS or the
// routing table ignore them. So these rules refuse the connections that kube-proxy leaves to them, which
// would reach a stale backend or the node's own daemons. The nat table clears the probe mark of each such connection.

// buildSupersededNATRules returns rules for the packets that KUBE-SERVICES has neither translated nor accepted.
// kube-proxy's IPVS mode accepts those for all its frontends but NodePorts.
func (r ruleset) buildSupersededNATRules() []xtables.Rule {
	refuse, isRefused := r.rollback.ClearProbeMark(), r.rollback.LacksProbeMark()
	return []xtables.Rule{
		newRule("-d", toHostPrefix(r.internal).String(), r.formatDrop()),
		newRule(r.isServer(), r.rollback.HasStaleVirtualServers(), refuse),
		newRule(r.matchSet(localAddrs), toNode, refuse),
		newRule(isRefused, r.isServer(), "-j", chainClosed),
		newRule(isRefused, r.matchSet(localAddrs), "-j ACCEPT"), // or a hostPort would take it for one of the node's addresses
	}
}

// buildSupersededFilterRules returns rules for the INPUT chain, where kube-proxy's own verdicts precede them.
func (r ruleset) buildSupersededFilterRules() []xtables.Rule {
	return []xtables.Rule{
		newRule("-d", r.prefix().String(), "-j DROP"),
		newRule(r.rollback.HasProbeMark(), "-j RETURN"),
		newRule(r.rollback.IsProbeRemoved(), "-j RETURN"),
		"-m conntrack --ctstate DNAT -j RETURN",
		"-m conntrack --ctstatus CONFIRMED -j RETURN", // only a first packet has the mark
		newRule(r.matchSet(clusterIPs), "-g", chainReject),
		newRule(r.matchNotInSet(localAddrs), r.isServer(), "-g", chainReject),
		newRule(r.matchNotInSet(localAddrs), "-j RETURN"),
		newRule("-p tcp", r.matchSet(healthPorts), "-j RETURN"),
		newRule(r.isServer(), "-j DROP"),
		"-m addrtype ! --dst-type LOCAL --limit-iface-in -j DROP", // unless the address has since moved to the node
	}
}
