//go:build linux

package nftables

import (
	"net/netip"
	"slices"

	"sluice/internal/linux/nft"
	"sluice/internal/model"
	"sluice/internal/netutil"
)

func (d *DataPlane) addClusterIP(tx *nft.Tx, addr netip.Addr) {
	tx.AddElement(d.getRuleset(addr).clusterIPs, nft.Element{Key: addr.AsSlice()})
}

func (d *DataPlane) removeClusterIP(tx *nft.Tx, addr netip.Addr) {
	tx.DeleteElement(d.getRuleset(addr).clusterIPs, addr.AsSlice())
}

func (d *DataPlane) addNodePortAddr(tx *nft.Tx, addr netip.Addr) {
	tx.AddElement(d.getRuleset(addr).nodePortAddrs, nft.Element{Key: addr.AsSlice()})
}

// writeNodeAddresses writes the parts of a change that say where NodePorts answer, and which addresses
// are unassigned. It also adds the lookup of port ranges with the first one, and deletes it with the last.
func (d *DataPlane) writeNodeAddresses(tx *nft.Tx, c *model.Change) {
	for _, addr := range c.NodePortAddrs.Removed {
		tx.DeleteElement(d.getRuleset(addr).nodePortAddrs, addr.AsSlice())
	}
	for _, addr := range c.NodePortAddrs.Added {
		d.addNodePortAddr(tx, addr)
	}
	for family, r := range d.rulesets {
		if delta := filterFamily(c.ServiceRanges, family); !delta.Empty() {
			delta.ApplyTo(r.serviceRanges)
			r.writeUnassignedChain(tx)
		}
		delta := filterFamily(c.NodePortRanges, family)
		delta.ApplyTo(r.nodePortRanges)
		isStale := !delta.Empty() || r.looksUpRanges != (r.rangeCount > 0)
		r.looksUpRanges = r.rangeCount > 0
		if isStale && r.isHooked {
			r.rewriteLookupRules(tx)
		}
	}
}

func filterFamily(delta model.Delta[netip.Prefix], family netutil.IPFamily) model.Delta[netip.Prefix] {
	filter := func(prefixes []netip.Prefix) []netip.Prefix {
		return slices.DeleteFunc(slices.Clone(prefixes), func(p netip.Prefix) bool { return netutil.GetIPFamily(p.Addr()) != family })
	}
	return model.Delta[netip.Prefix]{Added: filter(delta.Added), Removed: filter(delta.Removed)}
}
