//go:build linux

package nft

import (
	"encoding/binary"
	"slices"
)

// userData is opaque to the kernel, and the nft program needs it
// to print a set. The numbers are those of libnftnl's udata.h and nft's own headers.
type userData []byte

const (
	userDataKeyOrder   = 0
	userDataValueOrder = 1
	userDataKeyType    = 3
	userDataValueType  = 4
	userDataComment    = 0 // of an element

	exprPayload   = 7
	exprMeta      = 9
	exprConntrack = 12
	exprConcat    = 13
	exprNumgen    = 23

	headerTCP       = 8
	headerTransport = 11
	headerIP        = 12
	headerIP6       = 13
)

func (n userData) appendNested(kind uint8, value userData) userData {
	return append(append(n, kind, uint8(len(value))), value...)
}

func (n userData) appendNumber(kind uint8, value uint32) userData {
	return n.appendNested(kind, binary.NativeEndian.AppendUint32(nil, value))
}

func encodeComment(text string) userData {
	return userData{}.appendNested(userDataComment, userData(text+"\x00"))
}

// typeOf describes an expression by its kind and its numbered properties.
func typeOf(kind uint32, properties ...uint32) userData {
	var details userData
	for i, property := range properties {
		details = details.appendNumber(uint8(i), property)
	}
	return userData{}.appendNumber(0, kind).appendNested(1, details)
}

func (t Tuple) typeOf() userData {
	if len(t) == 1 {
		return t[0].typeOf
	}
	var parts userData
	for i, field := range t {
		parts = parts.appendNested(uint8(i), field.typeOf)
	}
	return userData{}.appendNumber(0, exprConcat).appendNested(1, parts)
}

func (t Tuple) byteOrder() uint32 {
	const unknown, host, network = 0, 1, 2
	switch {
	case len(t) != 1:
		return unknown
	case t[0].datatype == typeClassID:
		return host
	}
	return network
}

// encodeUserData declares a set by `typeof` where its key has a bare integer, which `type` cannot name.
func (s *Set) encodeUserData() userData {
	data := userData{}.appendNumber(userDataKeyOrder, s.Key.byteOrder()).appendNumber(userDataValueOrder, s.Value.byteOrder())
	if !slices.ContainsFunc(s.Key, func(f Field) bool { return f.isUntyped }) {
		return data
	}
	data = data.appendNested(userDataKeyType, s.Key.typeOf())
	if s.Value != nil {
		data = data.appendNested(userDataValueType, s.Value.typeOf())
	}
	return data
}
