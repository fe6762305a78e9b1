//go:build linux

package hostfirewall

import (
	"context"
	"errors"
	"slices"
	"strings"

	"sluice/internal/dataplane"
	"sluice/internal/dataplane/rollback"
	"sluice/internal/linux/xtables"
	"sluice/internal/netutil"
)

// Sluice provides these chains under kube-proxy's names, with kube-proxy's own jumps to them. CNI portmap
// needs the first two. A returning kube-proxy finds its jumps in place, adds none, and overwrites the chains.
const (
	MarkMasqChain    = "KUBE-MARK-MASQ"
	PostroutingChain = "KUBE-POSTROUTING"
	ServicesChain    = "KUBE-SERVICES"
)

// probeChain comes directly before ServicesChain, and finds out whether kube-proxy has overwritten MarkMasqChain.
const probeChain = "SLUICE-SERVICES"

func (fw *firewall) getMasqueradeMark() uint32 { return 1 << fw.MasqueradeBit }

func (fw *firewall) buildNATLayout(family netutil.IPFamily) xtables.Layout {
	masquerade, service := fw.getMasqueradeMark(), dataplane.GetServiceMark(fw.MasqueradeBit)
	services, probe, probeMatch := buildNFTablesMarkers(masquerade, service)
	detection := rollback.NewRules(family, fw.MasqueradeBit)
	if fw.Translator != NFTables {
		services, probe, probeMatch = detection.BuildResetRules(), detection.BuildProbeRules(fw.Translator == IPVS), ""
	}
	var servicesHooks, probeHooks []xtables.Hook
	for _, from := range []string{"PREROUTING", "OUTPUT"} {
		servicesHooks = append(servicesHooks, xtables.Hook{
			From: from, Jump: xtables.Comment("kubernetes service portals") + " -j " + ServicesChain, Position: afterProbe,
		})
		probeHooks = append(probeHooks, xtables.Hook{
			From: from, Jump: probeMatch + "-j " + probeChain, Position: atKubeProxyJump(ServicesChain), Precedes: ServicesChain,
		})
	}
	layout := xtables.Layout{Table: xtables.NAT, Chains: []xtables.OwnChain{
		{Name: MarkMasqChain, Rules: []xtables.Rule{
			xtables.Rulef("-m mark --mark %#x/%#[1]x %s -j RETURN", service, markerComment),
			xtables.Rulef("-j MARK --set-xmark %#x/%#[1]x", masquerade),
		}},
		{Name: PostroutingChain, Rules: xtables.MasqueradeMarked(masquerade), Hooks: []xtables.Hook{{
			From: "POSTROUTING", Jump: xtables.Comment("kubernetes postrouting rules") + " -j " + PostroutingChain, Position: xtables.First,
		}}},
		{Name: ServicesChain, Rules: services, Hooks: servicesHooks},
		{Name: probeChain, Rules: probe, Hooks: probeHooks},
	}}
	if fw.Translator == IPVS {
		rule := markerComment + " " + detection.BuildIPVSProbeRule()
		layout.Chains = append(layout.Chains, xtables.OwnChain{Name: rollback.IPVSProbeChain, Rules: []xtables.Rule{rule}})
	}
	return layout
}

// markerComment is on a rule of Sluice's in each chain that kube-proxy overwrites.
var markerComment = xtables.Comment(markerText)

const markerText = "sluice rollback marker"

// buildNFTablesMarkers returns the rules for a data plane that translates in nftables, after iptables' nat table.
// It gives Service packets the service mark, and reads the answer from both marks; see its rollbackFlags.
func buildNFTablesMarkers(masquerade, service uint32) (services, probe []xtables.Rule, probeMatch xtables.Rule) {
	matchService := xtables.Rulef("-m mark --mark %#x/%#[1]x ", service)
	return []xtables.Rule{
			// kube-proxy's nftables mode deletes the jump to this chain when it starts, and then the mark stays.
			matchService + xtables.Rulef("-j MARK --set-xmark 0x0/%#x", masquerade),
			// Later rules must not see a Service packet, which kube-proxy would have translated here.
			matchService + markerComment + " -j ACCEPT",
		}, []xtables.Rule{
			xtables.Rulef("-j MARK --set-xmark 0x0/%#x", masquerade),
			"-j " + MarkMasqChain, // only kube-proxy's version marks this packet
			xtables.Rulef("-m mark --mark %#x/%#[1]x -j MARK --set-xmark 0x0/%#x", masquerade, service),
			xtables.Rulef("-j MARK --set-xmark %#x/0x0", masquerade),
		}, matchService
}

// afterProbe is directly after the jump to probeChain, or at the top, but never after a data plane's jump.
func afterProbe(rules []xtables.Rule) int {
	if index := findJump(rules, probeChain); index >= 0 {
		return index + 1
	}
	index := slices.IndexFunc(rules, func(rule xtables.Rule) bool { return strings.HasPrefix(rule.Target(), "SLUICE-") })
	if index >= 0 {
		return index
	}
	return countLeadingJumps(rules)
}

// MarkerState says who owns the chains or the table that have kube-proxy's names.
type MarkerState uint8

// The states.
const (
	NoMarker          MarkerState = iota // Sluice has written none there
	MarkerIntact                         // they hold only Sluice's rules
	MarkerOverwritten                    // kube-proxy has synced since. Sluice decides no connection until the host rules are written again
)

// ReadChainMarker returns the state of a tool's nat table. With the nft back end it starts a process only where there is a marker.
func ReadChainMarker(ctx context.Context, tool xtables.Tool) (MarkerState, error) {
	if found, err := tool.FilterExisting(ctx, xtables.NAT, probeChain); len(found) == 0 {
		return NoMarker, err
	}
	chains, err := tool.Read(ctx, xtables.NAT, MarkMasqChain)
	if rules := chains[MarkMasqChain].Rules; len(rules) > 0 && !strings.Contains(string(rules[0]), string(markerComment)) {
		return MarkerOverwritten, err
	}
	return MarkerIntact, err
}

// HasUnclaimedJumps reports whether kube-proxy has neither overwritten nor unhooked ServicesChain, in any family or back end.
func HasUnclaimedJumps(ctx context.Context) bool {
	return slices.ContainsFunc(xtables.All(), func(tool xtables.Tool) bool {
		if state, _ := ReadChainMarker(ctx, tool); state != MarkerIntact { // a table that cannot be read has no marker
			return false
		}
		chains, _ := tool.Read(ctx, xtables.NAT, "OUTPUT")
		return findJump(chains["OUTPUT"].Rules, ServicesChain) >= 0
	})
}

// removeNATChains leaves what kube-proxy has taken back.
func removeNATChains(ctx context.Context, tool xtables.Tool) error {
	state, err := ReadChainMarker(ctx, tool)
	if err != nil {
		return err
	}
	chains := map[MarkerState][]string{MarkerIntact: {probeChain, ServicesChain}, MarkerOverwritten: {probeChain}}[state]
	if err := tool.RemoveChains(ctx, xtables.NAT, chains...); err != nil {
		return err
	}
	return errors.Join(removeIPVSProbe(ctx, tool), RemoveMarkMasq(ctx, tool))
}

// HasIPVSProbe reports whether rollback.IPVSProbeChain is Sluice's version, and not kube-proxy's. It starts no process.
func HasIPVSProbe(tool xtables.Tool) (bool, error) {
	rules, err := tool.Counters(xtables.NAT, rollback.IPVSProbeChain)
	return len(rules) > 0 && rules[0].Comment == markerText, err
}

func removeIPVSProbe(ctx context.Context, tool xtables.Tool) error {
	if isOwn, err := HasIPVSProbe(tool); !isOwn {
		return err
	}
	return tool.RemoveChains(ctx, xtables.NAT, rollback.IPVSProbeChain)
}

// RemoveMarkMasq deletes KUBE-MARK-MASQ and KUBE-POSTROUTING, unless KUBE-SERVICES exists or any rule jumps to the former.
func RemoveMarkMasq(ctx context.Context, tool xtables.Tool) error {
	found, err := tool.FilterExisting(ctx, xtables.NAT, MarkMasqChain, PostroutingChain, ServicesChain)
	if len(found) == 0 || slices.Contains(found, ServicesChain) {
		return err
	}
	chains, err := tool.Save(ctx, xtables.NAT, func(string) bool { return true })
	if err != nil {
		return err
	}
	if chains.Targets()[MarkMasqChain] {
		return removeMarkerRule(ctx, tool, chains[MarkMasqChain])
	}
	delete(chains, "POSTROUTING")
	if chains.Targets()[PostroutingChain] {
		return removeMarkerRule(ctx, tool, chains[MarkMasqChain])
	}
	return tool.RemoveChains(ctx, xtables.NAT, MarkMasqChain, PostroutingChain)
}

func removeMarkerRule(ctx context.Context, tool xtables.Tool, markMasq xtables.Chain) error {
	var script xtables.Script
	for _, rule := range markMasq.Rules {
		if strings.Contains(string(rule), string(markerComment)) {
			script.Table(xtables.NAT).Delete(MarkMasqChain, rule)
		}
	}
	return tool.Restore(ctx, &script)
}
