package model

import (
	"net/netip"
	"strings"

	"sluice/internal/netutil"
)

// LocalTrafficDetector recognises traffic from pods, by source address or by ingress
// interface. At most one field is set. Where none applies to a family, no client of
// that family is a Pod.
type LocalTrafficDetector struct {
	CIDRs           [netutil.NumFamilies]netip.Prefix
	Interface       string
	InterfacePrefix string
}

// Covers reports whether the detector can recognise pods in a family.
func (d LocalTrafficDetector) Covers(f netutil.IPFamily) bool {
	return d.CIDRs[f].IsValid() || d.Interface != "" || d.InterfacePrefix != ""
}

// Matches reports whether a packet from client that arrives on interfaceName is from a pod.
func (d LocalTrafficDetector) Matches(client netip.Addr, interfaceName string) bool {
	return d.CIDRs[netutil.GetIPFamily(client)].Contains(client) ||
		d.Interface != "" && interfaceName == d.Interface || d.InterfacePrefix != "" && strings.HasPrefix(interfaceName, d.InterfacePrefix)
}

// ClassifySource returns the class of client. interfaceName is its ingress interface, or empty if there is
// none or it is unknown. isNodeAddr says whether the caller knows client as an address of this node.
func (d LocalTrafficDetector) ClassifySource(client netip.Addr, interfaceName string, isNodeAddr bool) TrafficSource {
	switch {
	case d.Matches(client, interfaceName):
		return FromPod
	case isNodeAddr || client.IsLoopback():
		return FromNode
	}
	return FromOutside
}
