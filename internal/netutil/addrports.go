package netutil

import (
	"net/netip"
	"slices"
)

// SortUnique returns the union of lists as a new sorted slice.
func SortUnique(lists ...[]netip.AddrPort) []netip.AddrPort {
	all := slices.Concat(lists...)
	slices.SortFunc(all, netip.AddrPort.Compare)
	return slices.Compact(all)
}

// ContainsSorted reports whether sorted contains addrPort, by binary search.
func ContainsSorted(sorted []netip.AddrPort, addrPort netip.AddrPort) bool {
	_, found := slices.BinarySearchFunc(sorted, addrPort, netip.AddrPort.Compare)
	return found
}
