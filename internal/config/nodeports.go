package config

import (
	"fmt"
	"net/netip"
	"slices"

	"sluice/internal/model"
	"sluice/internal/netutil"
)

// The keywords of nodePortAddresses.
const (
	primaryKeyword   = "primary"
	localhostKeyword = "localhost"
	allKeyword       = "all"
)

func (l *loader) resolveNodePortAddresses(mode Mode) (selection model.NodePortAddresses) {
	if mode == NFTables && len(l.NodePortAddresses) == 0 {
		l.NodePortAddresses = []string{primaryKeyword}
	}
	for _, entry := range l.NodePortAddresses {
		switch entry {
		case primaryKeyword:
			selection.Primary = true
		case localhostKeyword:
			selection.CIDRs = append(selection.CIDRs, netutil.IPv4.Loopback(), netutil.IPv6.Loopback())
		case allKeyword:
			selection.CIDRs = append(selection.CIDRs, netip.PrefixFrom(netutil.IPv4.Unspecified(), 0), netip.PrefixFrom(netutil.IPv6.Unspecified(), 0))
		default:
			if cidr, err := netutil.ParsePrefixSloppy(entry); err == nil {
				selection.CIDRs = append(selection.CIDRs, cidr)
			} else {
				l.addError(&l.NodePortAddresses, fmt.Errorf("%w, nor one of the keywords primary, localhost and all", err))
			}
		}
	}
	return selection
}

// resolveLocalhostNodePorts combines kube-proxy's two rules. Its iptables mode serves IPv4 loopback if any
// entry covers it. Its nftables mode needs localhostNodePortsGate and an entry that names a loopback address.
func (l *loader) resolveLocalhostNodePorts(mode Mode, selection model.NodePortAddresses) (enabled [netutil.NumFamilies]bool) {
	if slices.Contains(likeIPTables, mode) && *l.IPTables.LocalhostNodePorts {
		enabled[netutil.IPv4] = selection.All(netutil.IPv4) || slices.ContainsFunc(selection.CIDRs, netutil.IPv4.Loopback().Overlaps)
	}
	if mode != IPTables && mode != IPVS && l.isGateEnabled(localhostNodePortsGate, l.FeatureGates[allAlphaGate]) {
		for _, cidr := range selection.CIDRs {
			if cidr.Addr().IsLoopback() {
				enabled[netutil.GetIPFamily(cidr.Addr())] = true
			}
		}
	}
	return enabled
}
