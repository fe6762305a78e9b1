package model

import (
	"slices"

	"sluice/internal/netutil"
)

// RangeSet finds the port range that has a destination. The zero value is empty.
type RangeSet struct{ byAddr map[netutil.Key][]netutil.Key }

// Set adds or removes a key. It ignores one that is not a range.
func (s *RangeSet) Set(key netutil.Key, isMember bool) {
	if !key.IsRange() {
		return
	}
	if s.byAddr == nil {
		s.byAddr = map[netutil.Key][]netutil.Key{}
	}
	group := key.WithoutPorts()
	switch index, found := slices.BinarySearchFunc(s.byAddr[group], key, netutil.Key.Compare); {
	case isMember && !found:
		s.byAddr[group] = slices.Insert(s.byAddr[group], index, key)
	case !isMember && found:
		s.byAddr[group] = slices.Delete(s.byAddr[group], index, index+1)
	}
	if len(s.byAddr[group]) == 0 {
		delete(s.byAddr, group)
	}
}

// Find returns the first range that has destination. Its cost grows only with the ranges of that address.
func (s *RangeSet) Find(destination netutil.Key) (key netutil.Key, found bool) {
	for _, key := range s.byAddr[destination.WithoutPorts()] {
		if key.GetPorts().Contains(destination.Port) {
			return key, true
		}
	}
	return netutil.Key{}, false
}
