//go:build linux

package ipvs

import (
	"context"
	"fmt"
	"math/rand/v2"
	"net/netip"
	"slices"
	"strings"

	"sluice/internal/dataplane"
	"sluice/internal/dataplane/rollback"
	"sluice/internal/linux/xtables"
	"sluice/internal/model"
	"sluice/internal/netutil"
)

// The chains of the nat table, which sees only a connection's first packet.
const (
	chainEntry      = "SLUICE-IPVS"
	chainServer     = "SLUICE-IPVS-SERVER"
	chainClosed     = "SLUICE-IPVS-CLOSED"
	chainPod        = "SLUICE-IPVS-POD"
	chainNode       = "SLUICE-IPVS-NODE"
	chainInside     = "SLUICE-IPVS-INSIDE"
	chainDrop       = "SLUICE-IPVS-DROP"
	chainRedirects  = "SLUICE-IPVS-DETOURS"
	chainDedicated  = "SLUICE-IPVS-DEDICATED"
	chainPorts      = "SLUICE-IPVS-PORTS"
	chainRanges     = "SLUICE-IPVS-RANGES"
	chainMasquerade = "SLUICE-IPVS-MASQ"
	chainVersion    = "SLUICE-IPVS-VERSION"
)

// The chains of the filter table.
const (
	chainGuard  = "SLUICE-IPVS-GUARD"
	chainOpen   = "SLUICE-IPVS-OPEN"
	chainOnward = "SLUICE-IPVS-ONWARD"
	chainReject = "SLUICE-IPVS-REJECT"
)

// chainSuperseded, in both tables, replaces the other rules after a rollback to kube-proxy.
const chainSuperseded = "SLUICE-IPVS-SUPERSEDED"

const masqueradeJump = "-j " + chainMasquerade

const (
	fromNode = "-m addrtype --src-type LOCAL"
	toNode   = "-m addrtype --dst-type LOCAL"
	isNew    = "-m conntrack --ctstate NEW"
)

// ruleset builds one family's rules, as iptables-save prints them.
type ruleset struct {
	reservedAddrs
	family   netutil.IPFamily
	pods     model.LocalTrafficDetector
	mark     uint32
	rollback rollback.Rules
}

func (d *DataPlane) getTool(family netutil.IPFamily) xtables.Tool {
	return xtables.Tool{Family: family, Backend: d.backend}
}

func (d *DataPlane) newRuleset(family netutil.IPFamily) ruleset {
	return ruleset{getReservedAddrs(family), family, d.desired.pods, 1 << d.options.MasqueradeBit, rollback.NewRules(family, d.options.MasqueradeBit)}
}

// buildLayouts has the filter table first: it guards the addresses to which the nat table leads.
func (d *DataPlane) buildLayouts(family netutil.IPFamily) []xtables.Layout {
	r := d.newRuleset(family)
	return []xtables.Layout{r.buildFilterLayout(), r.buildNATLayout()}
}

// buildExpectedLayouts adds the chains of dedicated frontends to those of buildLayouts.
func (d *DataPlane) buildExpectedLayouts(family netutil.IPFamily) []xtables.Layout {
	layouts := d.buildLayouts(family)
	nat := &layouts[len(layouts)-1]
	for ref, rules := range d.actual.dedicated.chains {
		if ref.family == family {
			nat.Chains = append(nat.Chains, xtables.OwnChain{Name: ref.name, Rules: rules})
		}
	}
	return layouts
}

// newRule joins those parts that are not empty.
func newRule(parts ...string) xtables.Rule {
	return xtables.Rule(strings.Join(slices.DeleteFunc(parts, func(part string) bool { return part == "" }), " "))
}

func newHooks(jump xtables.Rule, position func([]xtables.Rule) int, chains ...string) (all []xtables.Hook) {
	for _, from := range chains {
		all = append(all, xtables.Hook{From: from, Jump: jump, Position: position})
	}
	return all
}

// matchSet matches a packet whose destination is in a set.
func (r ruleset) matchSet(set setRole) string {
	fields := "dst"
	if set == allowedSources {
		fields = "dst,dst,src"
	} else if set <= redirected {
		fields = "dst,dst"
	}
	return fmt.Sprintf("-m set --match-set %s %s", set.set(r.family).Name, fields)
}

func (r ruleset) matchNotInSet(set setRole) string {
	return strings.Replace(r.matchSet(set), "--", "! --", 1)
}

// The counters of the set of servers are for rejections alone.
func (r ruleset) isServer() string   { return r.matchSet(owned) + " ! --update-counters" }
func (r ruleset) isRejected() string { return r.matchSet(rejecting) + " " + r.matchSet(owned) }
func (r ruleset) isDeniedSource() string {
	return r.matchSet(restricted) + " " + r.matchNotInSet(allowedSources)
}

func (r ruleset) formatDrop() string    { return xtables.DNAT(netip.AddrPortFrom(r.drop, 0)) }
func (r ruleset) formatReject() string  { return xtables.DNAT(netip.AddrPortFrom(r.reject, 0)) }
func (r ruleset) formatSetMark() string { return fmt.Sprintf("-j MARK --set-xmark %#x/%#[1]x", r.mark) }

// buildOldSocketRule masquerades the sockets that are still open from when the node, under kube-proxy, dialled a Service address from that address.
func (r ruleset) buildOldSocketRule() xtables.Rule {
	return newRule("-m set --match-set", localAddrs.set(r.family).Name, "src", r.formatSetMark())
}

// buildNATLayout treats each class of client as the plan says. IPVS takes the node's own packets
// before the filter table sees them, so those that must not reach it are sent to a reserved address.
func (r ruleset) buildNATLayout() xtables.Layout {
	drop, reject, mark := r.formatDrop(), r.formatReject(), r.formatSetMark()
	server := []xtables.Rule{
		newRule(r.matchSet(closed), "-g", chainClosed),
		newRule(r.isDeniedSource(), "-g", chainDrop),
		newRule(fromNode, r.isRejected(), reject),
		newRule(r.matchSet(rejecting), "-j RETURN"),
	}
	if r.pods.CIDRs[r.family].Bits() == 0 { // iptables-save leaves such a match out
		server = append(server, newRule("-g", chainPod))
	} else if r.pods.Covers(r.family) {
		server = append(server, newRule(dataplane.FormatPodMatch(r.pods, r.family), "-g", chainPod))
	}
	server = append(server, newRule(fromNode, "-g", chainNode), newRule(r.matchSet(masqueradeOutside), mark), newRule(r.matchSet(droppingOutside), "-g", chainDrop))

	return xtables.Layout{Table: xtables.NAT, Chains: []xtables.OwnChain{
		{Name: chainEntry, Hooks: newHooks("-j "+chainEntry, xtables.AfterKubeServices, "PREROUTING", "OUTPUT"), Rules: []xtables.Rule{
			newRule(r.rollback.IsSupersededAtEntry(), "-g", chainSuperseded),
			newRule(r.matchSet(dedicatedAddrs), "-j", chainDedicated),
			newRule(r.isServer(), "-j", chainServer),
			// These skip later rules, such as a hostPort's, since IPVS sees a packet only after the nat table.
			newRule(r.matchSet(localAddrs), toNode, "-j ACCEPT"),
			newRule(r.isServer(), r.matchNotInSet(closed), r.matchNotInSet(rejecting), "-j ACCEPT"),
		}},
		{Name: chainServer, Rules: server},
		{Name: chainSuperseded, Rules: r.buildSupersededNATRules()},
		{Name: chainClosed, Rules: []xtables.Rule{
			newRule("-m addrtype ! --src-type LOCAL -j RETURN"),
			newRule(r.matchSet(clusterIPs), reject),
			newRule(r.matchNotInSet(localAddrs), toNode, reject),
			newRule(drop),
		}},
		{Name: chainPod, Rules: []xtables.Rule{newRule(r.matchSet(masqueradePod), mark), newRule("-g", chainInside)}},
		{Name: chainNode, Rules: []xtables.Rule{
			newRule(r.matchSet(masqueradeNode), mark),
			r.buildOldSocketRule(),
			newRule("-g", chainInside),
		}},
		{Name: chainInside, Rules: []xtables.Rule{newRule(r.matchSet(droppingInside), "-g", chainDrop), newRule(r.matchSet(redirected), "-g", chainRedirects)}},
		{Name: chainDrop, Rules: []xtables.Rule{newRule(r.matchSet(dropCounters)), newRule(drop)}},
		{Name: chainRedirects, AnyRules: true},
		{Name: chainDedicated, Rules: []xtables.Rule{
			newRule("-j", chainPorts),
			newRule(r.isServer(), r.matchNotInSet(closed), "-j RETURN"),
			newRule("-j", chainRanges),
		}},
		{Name: chainPorts, AnyRules: true},
		{Name: chainRanges, AnyRules: true},
		{Name: chainMasquerade, Hooks: newHooks(masqueradeJump, xtables.BeforeKubePostrouting, "POSTROUTING"), Rules: append([]xtables.Rule{
			newRule(r.rollback.HasProbeMark(), r.rollback.IsSuperseded(), "-j RETURN"),
			newRule("! -o lo", xtables.Hairpin(r.family), mark),
		}, xtables.MasqueradeMarked(r.mark)...)},
	}}
}

// buildFilterLayout gives the verdicts, after every NAT hook has had its turn.
func (r ruleset) buildFilterLayout() xtables.Layout {
	to := func(addr fmt.Stringer) string { return "-d " + addr.String() }
	return xtables.Layout{Table: xtables.Filter, Chains: []xtables.OwnChain{
		{Name: chainGuard, Hooks: newHooks(isNew+" -j "+chainGuard, xtables.BeforeKubeFilters, "INPUT"), Rules: []xtables.Rule{
			newRule(r.rollback.IsSuperseded(), "-g", chainSuperseded),
			newRule(r.isServer(), r.matchNotInSet(closed), "-g", chainOpen),
			newRule(to(toHostPrefix(r.internal)), "-m conntrack --ctstate DNAT -j RETURN"),
			newRule(to(getDedicatedPrefix(r.family)), "-m conntrack --ctstate DNAT -j RETURN"),
			newRule(to(toHostPrefix(r.reject)), "-m conntrack --ctstate DNAT -g", chainReject),
			newRule(to(r.prefix()), "-j DROP"),
			newRule(r.matchSet(clusterIPs), "-g", chainReject),
			newRule("-p tcp", r.matchSet(localAddrs), r.matchSet(healthPorts), r.matchNotInSet(closed), "-j RETURN"), // some balancers probe their own address
			newRule(r.matchSet(localAddrs), "-j DROP"),
			newRule(r.matchSet(closed), "-g", chainReject),
		}},
		{Name: chainSuperseded, Rules: r.buildSupersededFilterRules()},
		{Name: chainOpen, Rules: []xtables.Rule{
			newRule(r.isDeniedSource(), "-j DROP"), // again, for a flow that passed the nat table before the Service was there
			newRule(r.isRejected(), "-g", chainReject),
		}},
		{Name: chainOnward, Hooks: newHooks(isNew+" -j "+chainOnward, xtables.BeforeKubeFilters, "FORWARD", "OUTPUT"), Rules: []xtables.Rule{
			r.rollback.BuildSyncDetector(),
			newRule(to(toHostPrefix(r.reject)), "-g", chainReject),
			newRule(to(toHostPrefix(r.drop)), "-j DROP"),
			newRule(r.matchSet(serviceRanges), r.rollback.IsSuperseded(), "-j RETURN"),
			newRule(r.matchSet(serviceRanges), "-m addrtype ! --dst-type LOCAL -j DROP"),
		}},
		{Name: chainReject, Rules: []xtables.Rule{
			"-p tcp -j REJECT --reject-with tcp-reset",
			newRule("-j REJECT --reject-with", [...]string{"icmp-port-unreachable", "icmp6-port-unreachable"}[r.family]),
		}},
	}}
}

func (d *DataPlane) writeRules(ctx context.Context, addEntryJumps bool) error {
	d.ruleChecker = xtables.Checker{}
	for _, family := range d.desired.families {
		layouts := d.buildLayouts(family)
		for _, layout := range layouts {
			if first := &layout.Chains[0]; first.Name == chainEntry && !addEntryJumps {
				first.Hooks = nil
			}
		}
		if err := d.getTool(family).Install(ctx, layouts...); err != nil {
			return err
		}
	}
	return nil
}

// commitScripts applies each family's edits of the nat table, with a new version.
func (d *DataPlane) commitScripts(ctx context.Context, scripts *[netutil.NumFamilies]xtables.Script) error {
	for _, family := range d.desired.families {
		script := &scripts[family]
		if !script.Empty() {
			d.ruleChecker = xtables.Checker{} // or drift that restores the number of rules would pass
		}
		if version := d.natVersions[family]; version != nil && (!script.Empty() || !version.IsWritten()) {
			version.Update(script, rand.Uint64())
		}
		if err := d.getTool(family).Restore(ctx, script); err != nil {
			return err
		}
	}
	return nil
}

// moveMasqueradeJumps corrects the position that an earlier release gave these jumps.
func (d *DataPlane) moveMasqueradeJumps(ctx context.Context) error {
	for _, family := range d.desired.families {
		chains, err := d.getTool(family).Read(ctx, xtables.NAT, "POSTROUTING")
		if err != nil {
			return err
		}
		var script xtables.Script
		xtables.MoveToKubePostrouting(script.Table(xtables.NAT), chains["POSTROUTING"].Rules, masqueradeJump)
		if err := d.getTool(family).Restore(ctx, &script); err != nil {
			return err
		}
	}
	return nil
}

func (d *DataPlane) checkRules(ctx context.Context) error {
	for _, family := range d.desired.families {
		for _, layout := range d.buildExpectedLayouts(family) {
			read, err := d.ruleChecker.Check(ctx, d.getTool(family), layout)
			if err != nil {
				return err
			}
			if !read.Has(chainRedirects) {
				continue
			}
			if differences := d.compareUnorderedChains(family, read); len(differences) > 0 {
				d.ruleChecker = xtables.Checker{} // it has recorded the table as verified
				return fmt.Errorf("%s: %s", d.getTool(family), differences[0])
			}
		}
	}
	return nil
}
