//go:build linux

package nfnetlink

import (
	"encoding/binary"
	"iter"

	"golang.org/x/sys/unix"
)

const (
	attrHeaderSize = 4
	attrTypeMask   = ^uint16(unix.NLA_F_NESTED | unix.NLA_F_NET_BYTEORDER)
)

// Attrs is a sequence of encoded netlink attributes. It is written by appending and
// read in place, with no allocation for each attribute: a start writes, and a
// conntrack dump reads, hundreds of thousands of them.
type Attrs []byte

// Bytes appends an attribute. The value must be shorter than 64 KiB.
func (a Attrs) Bytes(kind uint16, value []byte) Attrs {
	a, start := a.open(kind)
	return append(a, value...).Close(start)
}

// Text appends a NUL-terminated string.
func (a Attrs) Text(kind uint16, value string) Attrs {
	a, start := a.open(kind)
	return append(append(a, value...), 0).Close(start)
}

// Uint8 appends one byte.
func (a Attrs) Uint8(kind uint16, value uint8) Attrs { return a.Bytes(kind, []byte{value}) }

// Uint32 appends a number in network order, as netfilter requires.
func (a Attrs) Uint32(kind uint16, value uint32) Attrs {
	a, start := a.open(kind)
	return Attrs(binary.BigEndian.AppendUint32(a, value)).Close(start)
}

// Uint64 is like Uint32.
func (a Attrs) Uint64(kind uint16, value uint64) Attrs {
	a, start := a.open(kind)
	return Attrs(binary.BigEndian.AppendUint64(a, value)).Close(start)
}

// Nested appends an attribute that holds others.
func (a Attrs) Nested(kind uint16, inner Attrs) Attrs { return a.Bytes(kind|unix.NLA_F_NESTED, inner) }

// Open starts a nested attribute in place. What is appended before Close(start) is inside it.
func (a Attrs) Open(kind uint16) (_ Attrs, start int) { return a.open(kind | unix.NLA_F_NESTED) }

func (a Attrs) open(kind uint16) (_ Attrs, start int) {
	return binary.NativeEndian.AppendUint16(append(a, 0, 0), kind), len(a)
}

// Close ends the attribute that begins at start.
func (a Attrs) Close(start int) Attrs {
	binary.NativeEndian.PutUint16(a[start:], uint16(len(a)-start))
	return append(a, make([]byte, Align(len(a))-len(a))...)
}

// Align rounds a length up to the 4-byte boundary that netlink and nftables keep.
func Align(length int) int { return (length + 3) &^ 3 }

// All yields each attribute's kind and value. It stops at a malformed one.
func (a Attrs) All() iter.Seq2[uint16, Attrs] {
	return func(yield func(uint16, Attrs) bool) {
		for rest := a; len(rest) >= attrHeaderSize; {
			length := int(binary.NativeEndian.Uint16(rest))
			if length < attrHeaderSize || length > len(rest) {
				return
			}
			if !yield(binary.NativeEndian.Uint16(rest[2:])&attrTypeMask, rest[attrHeaderSize:length]) {
				return
			}
			rest = rest[min(Align(length), len(rest)):]
		}
	}
}

// Get returns the value of the first attribute of a kind, or nil.
func (a Attrs) Get(kind uint16) Attrs {
	for found, value := range a.All() {
		if found == kind {
			return value
		}
	}
	return nil
}

// AsText reads a value as a string.
func (a Attrs) AsText() string { return unix.ByteSliceToString(a) }

// AsUint reads a value as a number in network order. A missing value is 0.
func (a Attrs) AsUint() (n uint64) {
	for _, b := range a {
		n = n<<8 | uint64(b)
	}
	return n
}
