package model

import (
	"maps"
	"slices"
)

// RefCountedSet is a set that counts the references to each member, and records its own changes. The zero value is empty.
type RefCountedSet[T comparable] struct {
	counts    map[T]int32
	wasMember map[T]bool // at the last FlushDelta, for each member modified since
}

// AddRefs adds increment, which may be negative, to the reference count of member.
func (s *RefCountedSet[T]) AddRefs(member T, increment int32) {
	if s.counts == nil {
		s.counts = map[T]int32{}
	}
	if s.wasMember == nil {
		s.wasMember = map[T]bool{}
	}
	count := s.counts[member]
	if _, modified := s.wasMember[member]; !modified {
		s.wasMember[member] = count > 0
	}
	if count+increment == 0 {
		delete(s.counts, member)
	} else {
		s.counts[member] = count + increment
	}
}

// ReplaceRefs drops one reference to each of removed, and takes one to each of added.
func (s *RefCountedSet[T]) ReplaceRefs(removed, added []T) {
	if slices.Equal(removed, added) {
		return
	}
	for _, member := range removed {
		s.AddRefs(member, -1)
	}
	for _, member := range added {
		s.AddRefs(member, +1)
	}
}

// SetMembers replaces all members.
func (s *RefCountedSet[T]) SetMembers(members []T) {
	for member, count := range s.counts {
		s.AddRefs(member, -count)
	}
	s.ReplaceRefs(nil, members)
}

// FlushDelta returns the change since its last call.
func (s *RefCountedSet[T]) FlushDelta() (delta Delta[T]) {
	for member, wasMember := range s.wasMember {
		switch isMember := s.Contains(member); {
		case isMember && !wasMember:
			delta.Added = append(delta.Added, member)
		case wasMember && !isMember:
			delta.Removed = append(delta.Removed, member)
		}
	}
	s.wasMember = nil
	return delta
}

// GetFullDelta returns the change from the empty set.
func (s *RefCountedSet[T]) GetFullDelta() Delta[T] { return Delta[T]{Added: s.ListMembers()} }

// ListMembers returns the members in no order.
func (s *RefCountedSet[T]) ListMembers() []T { return slices.Collect(maps.Keys(s.counts)) }

// Contains reports whether member has a reference.
func (s *RefCountedSet[T]) Contains(member T) bool { return s.counts[member] > 0 }
