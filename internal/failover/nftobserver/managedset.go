//go:build linux

package nftobserver

import (
	"sluice/internal/linux/nft"
	"sluice/internal/model"
)

// managedSet is an nftables set whose elements the process writes. The rules fill the other sets.
type managedSet struct {
	*nft.Set
	elements model.RefCountedSet[string]
}

// updateRef takes a reference to element if isAdded, and otherwise drops one.
func (s *managedSet) updateRef(element []byte, isAdded bool) {
	if isAdded {
		s.elements.AddRefs(string(element), +1)
	} else {
		s.elements.AddRefs(string(element), -1)
	}
}

// writeElements adds the changes since its last call to tx, or all elements if fullSync is true.
func (s *managedSet) writeElements(tx *nft.Tx, fullSync bool) {
	delta := s.elements.FlushDelta()
	if fullSync {
		delta = s.elements.GetFullDelta()
	}
	for _, key := range delta.Removed {
		tx.DeleteElement(s.Set, []byte(key))
	}
	for _, key := range delta.Added {
		tx.AddElement(s.Set, nft.Element{Key: []byte(key)})
	}
}
