//go:build linux

// Package rollback builds the iptables rules by which the iptables and IPVS modes stop
// deciding once a returning kube-proxy has synced. They work with no Sluice process running.
//
// A new connection passes SLUICE-SERVICES, KUBE-SERVICES and the mode's entry chain, in this order.
// The first sets the probe mark, which is the service mark. Sluice's version of the second clears it, so a packet
// that still has the mark shows that kube-proxy has rewritten or unhooked KUBE-SERVICES.
//
//   - kube-proxy's iptables and IPVS modes rewrite KUBE-MARK-MASQ in the commit of their
//     first sync. Only their version of that chain marks a packet that has the probe mark.
//   - Its nftables mode unhooks KUBE-SERVICES when it starts, before it has rules. Its chains run
//     before the nat table, so it has synced when a translated connection lacks the probe mark.
//
// The result is stored in flags. A flag is a list of the recent match with a mask of zero, which all packets of a family share.
package rollback

import (
	"fmt"

	"sluice/internal/dataplane"
	"sluice/internal/linux/xtables"
	"sluice/internal/netutil"
)

// The flags.
const (
	startedFlag    = "SLUICE-ROLLBACK-STARTED"    // kube-proxy has changed KUBE-SERVICES
	supersededFlag = "SLUICE-ROLLBACK-SYNCED"     // kube-proxy has synced; implies startedFlag
	staleIPVSFlag  = "SLUICE-ROLLBACK-STALE-IPVS" // kube-proxy does not manage the virtual servers
)

// checkRefreshed tests a flag that the same packet would have just set.
const checkRefreshed = "--rcheck --seconds 2"

// IPVSProbeChain is a chain of the nat table that kube-proxy flushes exactly when it
// takes charge of the virtual servers: in IPVS mode at a sync, and in nftables mode when it deletes them.
const IPVSProbeChain = "KUBE-NODE-PORT"

// Rules builds the rules and matches of one family.
type Rules struct {
	family                    netutil.IPFamily
	masqueradeMark, probeMark uint32
}

// NewRules returns the rules for a family and a --masquerade-bit.
func NewRules(family netutil.IPFamily, masqueradeBit uint8) Rules {
	return Rules{family: family, masqueradeMark: 1 << masqueradeBit, probeMark: dataplane.GetServiceMark(masqueradeBit)}
}

func (r Rules) accessFlag(command, flag string) string {
	return xtables.Recent(command, flag, r.family.Unspecified())
}

func matchMark(mark uint32) string { return fmt.Sprintf("-m mark --mark %#x/%#[1]x", mark) }

func clearMark(mark uint32) string { return fmt.Sprintf("-j MARK --set-xmark 0x0/%#x", mark) }

// HasProbeMark matches a first packet that did not pass Sluice's version of KUBE-SERVICES.
func (r Rules) HasProbeMark() string { return matchMark(r.probeMark) }

// LacksProbeMark is the inverse of HasProbeMark.
func (r Rules) LacksProbeMark() string {
	return fmt.Sprintf("-m mark ! --mark %#x/%#[1]x", r.probeMark)
}

// ClearProbeMark is the target that clears the probe mark.
func (r Rules) ClearProbeMark() string { return clearMark(r.probeMark) }

// IsSuperseded matches every packet once kube-proxy has synced. It takes a global lock, so HasProbeMark precedes it where that is enough.
func (r Rules) IsSuperseded() string { return r.accessFlag("--rcheck", supersededFlag) }

// IsSupersededAtEntry is IsSuperseded for the first rule of a mode's entry chain in the nat table. It also records kube-proxy's start.
func (r Rules) IsSupersededAtEntry() string {
	return fmt.Sprint(r.HasProbeMark(), " ", r.accessFlag("--set", startedFlag), " ", r.IsSuperseded())
}

// IsProbeRemoved matches, where IsSuperseded does, if the nat table no longer sets the probe mark, as after a flush.
func (r Rules) IsProbeRemoved() string { return r.accessFlag("! "+checkRefreshed, startedFlag) }

// HasStaleVirtualServers matches, where IsSuperseded does, if the virtual servers are still those that Sluice left.
func (r Rules) HasStaleVirtualServers() string {
	return r.accessFlag(checkRefreshed, staleIPVSFlag)
}

// BuildSyncDetector returns the rule, for new connections in the filter table, that detects the sync of kube-proxy's nftables mode.
func (r Rules) BuildSyncDetector() xtables.Rule {
	return xtables.Rulef("-m conntrack --ctstate DNAT %s %s %s", r.LacksProbeMark(), r.accessFlag("--rcheck", startedFlag), r.accessFlag("--set", supersededFlag))
}

// BuildProbeRules returns the rules of SLUICE-SERVICES. With probeIPVS they jump to IPVSProbeChain.
func (r Rules) BuildProbeRules(probeIPVS bool) []xtables.Rule {
	masqueraded := matchMark(r.masqueradeMark)
	rules := []xtables.Rule{
		xtables.Rulef("-j MARK --set-xmark %#x/%#[1]x", r.probeMark),
		xtables.Rulef("%s -j RETURN", masqueraded), // an earlier rule's mark must stay, and would pass for kube-proxy's
		"-j KUBE-MARK-MASQ",
		xtables.Rulef("%s %s %s", masqueraded, r.accessFlag("--set", startedFlag), r.accessFlag("--set", supersededFlag)),
	}
	if probeIPVS {
		rules = append(rules, xtables.Rulef("%s -j %s", r.IsSuperseded(), IPVSProbeChain))
	}
	return append(rules, xtables.Rule(clearMark(r.masqueradeMark)))
}

// BuildResetRules returns the rules of Sluice's version of KUBE-SERVICES, which undo an earlier rollback.
func (r Rules) BuildResetRules() []xtables.Rule {
	return []xtables.Rule{
		xtables.Rule(r.ClearProbeMark()),
		xtables.Rulef("%s %s", r.accessFlag("--remove", startedFlag), r.accessFlag("--remove", supersededFlag)),
	}
}

// BuildIPVSProbeRule returns the rule of Sluice's version of IPVSProbeChain.
func (r Rules) BuildIPVSProbeRule() xtables.Rule {
	return xtables.Rule(r.accessFlag("--set", staleIPVSFlag))
}
