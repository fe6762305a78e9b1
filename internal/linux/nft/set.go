//go:build linux

package nft

import (
	"slices"
	"time"

	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"

	"sluice/internal/linux/nfnetlink"
)

const (
	// A list of elements is one attribute, whose length has 16 bits.
	maxListSize = 60 << 10
	// The nft program refuses to read back a longer comment.
	maxCommentLength = 127
)

// From the kernel's nf_tables.h.
const (
	flagConcat      = 0x80 // NFT_SET_CONCAT
	attrConcat      = 2    // NFTA_SET_DESC_CONCAT
	attrFieldLength = 1    // NFTA_SET_FIELD_LEN
	attrKeyEnd      = 10   // NFTA_SET_ELEM_KEY_END
)

// Set describes a set, or with Value or Verdicts a map.
type Set struct {
	Table    Table
	Name     string
	Key      Tuple
	Value    Tuple
	Verdicts bool
	// HasIntervals gives each element a KeyEnd. Such a set is not hashed, and each change copies it whole.
	HasIntervals bool
	// DynamicSize, unless 0, lets rules add up to that many elements, each with a timeout unless NoTimeout is set.
	DynamicSize uint32
	NoTimeout   bool
}

func (s *Set) attrs() nfnetlink.Attrs { return s.Table.attrs().Text(unix.NFTA_SET_NAME, s.Name) }

// AddSet adds a set. An existing set of the same name and type is kept, with its elements.
func (tx *Tx) AddSet(s *Set) {
	attrs := s.attrs().
		Uint32(unix.NFTA_SET_ID, uint32(len(tx.messages))).
		Uint32(unix.NFTA_SET_KEY_TYPE, s.Key.datatype()).
		Uint32(unix.NFTA_SET_KEY_LEN, s.Key.size()).
		Bytes(unix.NFTA_SET_USERDATA, s.encodeUserData())
	var flags uint32
	switch {
	case s.Verdicts:
		flags |= unix.NFT_SET_MAP
		attrs = attrs.Uint32(unix.NFTA_SET_DATA_TYPE, unix.NFT_DATA_VERDICT)
	case s.Value != nil:
		flags |= unix.NFT_SET_MAP
		attrs = attrs.Uint32(unix.NFTA_SET_DATA_TYPE, s.Value.datatype()).Uint32(unix.NFTA_SET_DATA_LEN, s.Value.size())
	}
	if s.DynamicSize != 0 {
		flags |= unix.NFT_SET_EVAL
		if !s.NoTimeout {
			flags |= unix.NFT_SET_TIMEOUT
		}
		attrs = attrs.Nested(unix.NFTA_SET_DESC, nfnetlink.Attrs{}.Uint32(unix.NFTA_SET_DESC_SIZE, s.DynamicSize))
	}
	if s.HasIntervals {
		var fields nfnetlink.Attrs
		for _, field := range s.Key {
			fields = fields.Nested(unix.NFTA_LIST_ELEM, nfnetlink.Attrs{}.Uint32(attrFieldLength, field.size))
		}
		flags |= unix.NFT_SET_INTERVAL | flagConcat
		attrs = attrs.Nested(unix.NFTA_SET_DESC, nfnetlink.Attrs{}.Nested(attrConcat, fields))
	}
	tx.sets = append(tx.sets, s)
	tx.add(s.Table, unix.NFT_MSG_NEWSET, netlink.Create, attrs.Uint32(unix.NFTA_SET_FLAGS, flags))
}

// FlushSet deletes a set's elements.
func (tx *Tx) FlushSet(s *Set) { tx.add(s.Table, unix.NFT_MSG_DELSETELEM, 0, s.attrs()) }

// DeleteSet deletes a set that no rule uses.
func (tx *Tx) DeleteSet(s *Set) { tx.add(s.Table, unix.NFT_MSG_DELSET, 0, s.attrs()) }

// Element is a member of a set. In a key or value of several fields, each is padded to 4 bytes.
type Element struct {
	Key, Value []byte
	KeyEnd     []byte  // the highest value of each field, in a set with intervals
	Verdict    Verdict // in place of Value, for a map of verdicts
	Comment    string
	Timeout    time.Duration // unless 0, for a set whose elements expire
}

// Clone returns the key, the value and the remaining timeout of an entry.
func (e Entry) Clone() Element {
	return Element{Key: slices.Clone(e.Key()), Value: slices.Clone(e.value().Get(unix.NFTA_DATA_VALUE)), Timeout: e.Remaining()}
}

// AddElement adds an element. It copies the bytes.
func (tx *Tx) AddElement(s *Set, e Element) { tx.additions.add(s, e) }

// DeleteElement deletes an element, which must exist.
func (tx *Tx) DeleteElement(s *Set, key []byte) { tx.deletions.add(s, Element{Key: key}) }

// DeleteInterval is DeleteElement for a set with intervals.
func (tx *Tx) DeleteInterval(s *Set, key, keyEnd []byte) {
	tx.deletions.add(s, Element{Key: key, KeyEnd: keyEnd})
}

// elementLists groups elements by set, to send few and large messages.
type elementLists struct {
	lists []elementList
	size  int
	spare []nfnetlink.Attrs // the buffers of earlier commits, which would be most of a full sync's garbage
}

type elementList struct {
	set   *Set
	attrs nfnetlink.Attrs
	start int // of the open attribute that holds the elements
}

func (l *elementLists) listFor(s *Set) *elementList {
	for i := range slices.Backward(l.lists) {
		if list := &l.lists[i]; list.set == s && len(list.attrs) < maxListSize {
			return list
		}
	}
	attrs := s.attrs()
	if len(l.spare) > 0 {
		attrs, l.spare = append(l.spare[0][:0], attrs...), l.spare[1:]
	}
	attrs, start := attrs.Open(unix.NFTA_SET_ELEM_LIST_ELEMENTS)
	l.lists = append(l.lists, elementList{s, attrs, start})
	return &l.lists[len(l.lists)-1]
}

func (l *elementLists) add(s *Set, e Element) {
	list := l.listFor(s)
	a, start := list.attrs.Open(unix.NFTA_LIST_ELEM)
	a = appendData(a, unix.NFTA_SET_ELEM_KEY, e.Key)
	if e.KeyEnd != nil {
		a = appendData(a, attrKeyEnd, e.KeyEnd)
	}
	if e.Value != nil {
		a = appendData(a, unix.NFTA_SET_ELEM_DATA, e.Value)
	} else if e.Verdict != (Verdict{}) {
		a = a.Nested(unix.NFTA_SET_ELEM_DATA, e.Verdict.data())
	}
	if e.Timeout != 0 {
		a = a.Uint64(unix.NFTA_SET_ELEM_TIMEOUT, uint64(e.Timeout.Milliseconds()))
	}
	if e.Comment != "" {
		a = a.Bytes(unix.NFTA_SET_ELEM_USERDATA, encodeComment(e.Comment[:min(len(e.Comment), maxCommentLength)]))
	}
	list.attrs = a.Close(start)
	l.size += len(list.attrs) - start
}

// drain returns messages that are valid until the next add.
func (l *elementLists) drain(messages []nfnetlink.Message, command uint8, flags netlink.HeaderFlags) []nfnetlink.Message {
	for _, list := range l.lists {
		message := list.set.Table.message(command, list.attrs.Close(list.start))
		message.Flags = flags
		messages, l.spare = append(messages, message), append(l.spare, list.attrs)
	}
	l.lists, l.size = nil, 0
	return messages
}

func appendData(a nfnetlink.Attrs, kind uint16, value []byte) nfnetlink.Attrs {
	a, start := a.Open(kind)
	return a.Bytes(unix.NFTA_DATA_VALUE, value).Close(start)
}
