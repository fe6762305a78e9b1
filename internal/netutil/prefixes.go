package netutil

import (
	"net/netip"
	"slices"
)

// ContainsAddr reports whether any of prefixes contains addr.
func ContainsAddr(prefixes []netip.Prefix, addr netip.Addr) bool {
	return slices.ContainsFunc(prefixes, func(p netip.Prefix) bool { return p.Contains(addr) })
}

// MakeDisjoint sorts masked prefixes and drops those that lie inside another.
func MakeDisjoint(prefixes []netip.Prefix) []netip.Prefix {
	slices.SortFunc(prefixes, netip.Prefix.Compare)
	kept := prefixes[:0]
	for _, prefix := range prefixes {
		if len(kept) == 0 || !kept[len(kept)-1].Overlaps(prefix) {
			kept = append(kept, prefix)
		}
	}
	return kept
}

// DisjointContains is ContainsAddr in logarithmic time, for a result of MakeDisjoint.
func DisjointContains(sorted []netip.Prefix, addr netip.Addr) bool {
	i, found := slices.BinarySearchFunc(sorted, addr, func(p netip.Prefix, addr netip.Addr) int { return p.Addr().Compare(addr) })
	return found || i > 0 && sorted[i-1].Contains(addr)
}

// HostPrefix returns the /32 or /128 prefix of addr.
func HostPrefix(addr netip.Addr) netip.Prefix { return netip.PrefixFrom(addr, addr.BitLen()) }

// SubtractPrefixes returns the fewest prefixes that cover prefix without the excluded ones, which are a result of MakeDisjoint.
func SubtractPrefixes(prefix netip.Prefix, excluded []netip.Prefix) []netip.Prefix {
	first := slices.IndexFunc(excluded, prefix.Overlaps)
	if first < 0 {
		return []netip.Prefix{prefix}
	}
	if excluded[first].Bits() <= prefix.Bits() {
		return nil
	}
	end := first
	for end < len(excluded) && prefix.Overlaps(excluded[end]) {
		end++
	}
	upperAddr := prefix.Addr().AsSlice()
	upperAddr[prefix.Bits()/8] |= 0x80 >> (prefix.Bits() % 8)
	upper, _ := netip.AddrFromSlice(upperAddr)
	return append(SubtractPrefixes(netip.PrefixFrom(prefix.Addr(), prefix.Bits()+1), excluded[first:end]),
		SubtractPrefixes(netip.PrefixFrom(upper, prefix.Bits()+1), excluded[first:end])...)
}
