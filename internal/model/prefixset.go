package model

import (
	"maps"
	"net/netip"
	"slices"

	"sluice/internal/netutil"
)

// PrefixSet is a sorted list of disjoint prefixes, such as a plan's NodePortRanges.
type PrefixSet []netip.Prefix

// Apply changes the set.
func (s *PrefixSet) Apply(delta Delta[netip.Prefix]) {
	if delta.Empty() {
		return
	}
	members := map[netip.Prefix]struct{}{}
	Delta[netip.Prefix]{Added: *s}.ApplyTo(members)
	delta.ApplyTo(members)
	*s = netutil.MakeDisjoint(slices.Collect(maps.Keys(members)))
}

// Contains reports whether a prefix of the set contains addr.
func (s PrefixSet) Contains(addr netip.Addr) bool { return netutil.DisjointContains(s, addr) }
