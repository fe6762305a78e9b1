package dataplane

import (
	"sluice/internal/model"
	"sluice/internal/netutil"
)

// RuleStats describes the work of a data plane that is made of iptables rules.
type RuleStats struct {
	Tables        []RuleCount
	FailedChanges [netutil.NumFamilies]uint64 // partial syncs only
}

// RuleCount is the number of rules in a table, and of those in the latest write to it.
type RuleCount struct {
	Family      netutil.IPFamily
	Table       string
	Total, Last int
}

// RuleReporter is a data plane that is made of iptables rules. Any goroutine may call it.
type RuleReporter interface{ RuleStats() RuleStats }

// ResetGuard is an auxiliary data plane that drops invalid TCP resets. Any goroutine may call it.
type ResetGuard interface{ DroppedResets() uint64 }

// ConnectionCounter is the auxiliary data plane for localhost NodePorts. Any goroutine may call it.
type ConnectionCounter interface{ CountConnections() uint64 }

// FormatPodMatch matches the packets of pods. It is empty if the detector does not cover the family.
func FormatPodMatch(pods model.LocalTrafficDetector, family netutil.IPFamily) string {
	const maxLinkName = 15
	switch {
	case pods.CIDRs[family].IsValid():
		return "-s " + pods.CIDRs[family].Masked().String()
	case pods.Interface != "":
		return "-i " + pods.Interface
	case len(pods.InterfacePrefix) == maxLinkName:
		return "-i " + pods.InterfacePrefix
	case pods.InterfacePrefix != "":
		return "-i " + pods.InterfacePrefix + "+"
	}
	return ""
}
