//go:build linux

package migration

import (
	"context"
	"errors"
	"regexp"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"sluice/internal/dataplane/hostfirewall"
	"sluice/internal/dataplane/rollback"
	"sluice/internal/linux/nfnetlink"
	"sluice/internal/linux/xtables"
)

const (
	canaryChain = "KUBE-PROXY-CANARY"
	// ipvsGuardChain keeps the node's daemons from answering on the addresses of kube-ipvs0.
	ipvsGuardChain = "KUBE-IPVS-FILTER"
	// drainChain is Sluice's own, and lasts as long as a drain.
	drainChain = "SLUICE-DRAIN"
)

// Chains are matched by their whole names, since kubelet's and some CNIs' begin with KUBE- too.
var (
	fixedChains = map[xtables.Table][]string{
		xtables.NAT: {
			canaryChain, hostfirewall.ServicesChain, "KUBE-NODEPORTS",
			rollback.IPVSProbeChain, "KUBE-LOAD-BALANCER", drainChain,
			"KUBE-PORTALS-CONTAINER", "KUBE-PORTALS-HOST", "KUBE-NODEPORT-CONTAINER", "KUBE-NODEPORT-HOST",
		},
		xtables.Filter: {
			canaryChain, "KUBE-SERVICES", "KUBE-EXTERNAL-SERVICES", "KUBE-NODEPORTS", "KUBE-FORWARD", "KUBE-PROXY-FIREWALL",
			"KUBE-NODE-PORT", "KUBE-SOURCE-RANGES-FIREWALL", ipvsGuardChain, "KUBE-IPVS-OUT-FILTER",
			"KUBE-NODEPORT-NON-LOCAL",
		},
		xtables.Mangle: {canaryChain},
	}
	acceptChains = []string{"KUBE-FORWARD", "KUBE-NODEPORTS", "KUBE-NODE-PORT"}
	hashedChain  = regexp.MustCompile(`^KUBE-(SVC|SVL|EXT|FW|SEP|XLB)-[A-Z2-7]{16}$`)
)

// iptablesTable is a table that holds chains of kube-proxy's.
type iptablesTable struct {
	tool         xtables.Tool
	table        xtables.Table
	marker       hostfirewall.MarkerState // of a nat table
	hasIPVSProbe bool
}

// matchChains selects the chains to delete: all but keptChains. kube-proxy's NAT chains are never kept.
func (t iptablesTable) matchChains(keptChains []string) func(string) bool {
	return func(chain string) bool {
		if slices.Contains(keptChains, chain) && (t.table == xtables.Filter || chain == drainChain) ||
			chain == hostfirewall.ServicesChain && t.marker == hostfirewall.MarkerIntact ||
			chain == rollback.IPVSProbeChain && t.hasIPVSProbe {
			return false
		}
		return slices.Contains(fixedChains[t.table], chain) || t.table == xtables.NAT && hashedChain.MatchString(chain)
	}
}

// findIPTables lists NAT tables first: their rules are the ones that win over
// Sluice's, and the filter rules must guard them for as long as they do.
func findIPTables(ctx context.Context) (tables []iptablesTable, failures error) {
	for _, table := range []xtables.Table{xtables.NAT, xtables.Filter, xtables.Mangle} {
		failures = errors.Join(failures, xtables.ForEachTool(func(tool xtables.Tool) error {
			candidate := iptablesTable{tool: tool, table: table}
			found, err := tool.FilterExisting(ctx, table, fixedChains[table]...)
			if table == xtables.NAT && len(found) > 0 {
				candidate.marker, err = hostfirewall.ReadChainMarker(ctx, tool)
			}
			if err == nil && table == xtables.NAT && slices.Contains(found, rollback.IPVSProbeChain) {
				candidate.hasIPVSProbe, err = hostfirewall.HasIPVSProbe(tool)
			}
			if err == nil && slices.ContainsFunc(found, candidate.matchChains(nil)) {
				tables = append(tables, candidate)
			}
			return err
		}))
	}
	return tables, failures
}

// deleteJumpRules deletes the jumps to kube-proxy's chains, which is quick however many they are.
func (s kubeProxyState) deleteJumpRules(ctx context.Context, keptChains []string) error {
	var failures error
	failed := map[xtables.Tool]bool{}
	for _, at := range s.iptables {
		if at.table == xtables.Mangle || failed[at.tool] {
			continue
		}
		err := at.tool.Unhook(ctx, at.table, at.matchChains(keptChains))
		failed[at.tool], failures = err != nil, errors.Join(failures, err)
	}
	return failures
}

// deleteChains keeps to the order of findIPTables, and stops at a failure, for the same reason.
func (s kubeProxyState) deleteChains(ctx context.Context, keptChains []string) error {
	for _, at := range s.iptables {
		if err := at.tool.DeleteChains(ctx, at.table, at.matchChains(keptChains)); err != nil {
			return err
		}
	}
	if len(s.iptables) > 0 {
		deleteCounters()
	}
	return nil
}

// masqueradeOldSockets serves the node's sockets that setSourceRoutes comes too late
// for. A connected UDP socket keeps the Service address as its source, and
// needs a masquerade when its flow moves from IPVS to the data plane.
func (s kubeProxyState) masqueradeOldSockets(ctx context.Context) error {
	for _, at := range s.iptables {
		if at.table != xtables.Filter {
			continue
		}
		// The guard refers to the same ipset, and so proves that it exists.
		guard, guardErr := at.tool.FilterExisting(ctx, xtables.Filter, ipvsGuardChain)
		done, doneErr := at.tool.FilterExisting(ctx, xtables.NAT, drainChain)
		if err := errors.Join(guardErr, doneErr); err != nil {
			return err
		}
		if len(guard) == 0 || len(done) > 0 {
			continue
		}
		set := [...]xtables.Rule{"KUBE-IPVS-IPS", "KUBE-6-IPVS-IPS"}[at.tool.Family]
		var script xtables.Script
		nat := script.Table(xtables.NAT)
		nat.Write(drainChain, "-m set --match-set "+set+" src -m addrtype --src-type LOCAL -m conntrack --ctstate DNAT -j MASQUERADE --random-fully")
		nat.Append("POSTROUTING", "-j "+drainChain)
		if err := at.tool.Restore(ctx, &script); err != nil {
			return err
		}
	}
	return nil
}

// deleteCounters removes kube-proxy's nfacct objects. They do no harm, so a failure is none either.
func deleteCounters() {
	const msgDelete, attrName = 3, 1 // NFNL_MSG_ACCT_DEL, NFACCT_NAME
	var conn nfnetlink.Conn
	defer conn.Close()
	for _, name := range []string{"ct_state_invalid_dropped_pkts", "localhost_nps_accepted_pkts"} {
		_ = conn.Do(nfnetlink.Message{Subsystem: unix.NFNL_SUBSYS_ACCT, Command: msgDelete, Attrs: nfnetlink.Attrs{}.Text(attrName, name)})
	}
}

// removeMarkMasq looks in every back end, since these chains can outlive all the others.
func (s kubeProxyState) removeMarkMasq(ctx context.Context, o Options) (failures error) {
	if !o.KeepHostRules {
		failures = xtables.ForEachTool(func(tool xtables.Tool) error { return hostfirewall.RemoveMarkMasq(ctx, tool) })
	}
	if s.ipvs {
		failures = errors.Join(failures, xtables.ForEachTool(func(tool xtables.Tool) error { return deleteHairpinRule(ctx, tool) }))
	}
	return failures
}

// deleteHairpinRule removes IPVS mode's own rule from a KUBE-POSTROUTING that stays, where it would pin an ipset.
func deleteHairpinRule(ctx context.Context, tool xtables.Tool) error {
	chains, err := tool.Read(ctx, xtables.NAT, hostfirewall.PostroutingChain)
	if err != nil {
		return err
	}
	var script xtables.Script
	for _, rule := range chains[hostfirewall.PostroutingChain].Rules {
		if strings.Contains(string(rule), "--match-set KUBE-") {
			script.Table(xtables.NAT).Delete(hostfirewall.PostroutingChain, rule)
		}
	}
	return tool.Restore(ctx, &script)
}
