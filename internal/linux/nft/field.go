//go:build linux

package nft

import (
	"math"
	"net"

	"golang.org/x/sys/unix"

	"sluice/internal/linux/nfnetlink"
)

// The nft program's numbers for its data types.
const (
	typeFamily   = 2
	typeInteger  = 4
	typeIPAddr   = 7
	typeIP6Addr  = 8
	typeProtocol = 12
	typePort     = 13
	typeMark     = 19
	typeClassID  = 23
	typeBits     = 6 // of each part of a concatenated type
)

// Field is a value that a rule can read.
type Field struct {
	size      uint32
	datatype  uint32
	load      func(register uint32) Rule
	store     Rule // writes the first register to the field, where that is possible
	typeOf    userData
	isUntyped bool // nft sees an integer of no particular type; datatype only has its size
}

// Fields of the packet and its metadata. Mark, Priority, Status and SourceType are in host order.
var (
	Protocol       = meta(unix.NFT_META_L4PROTO, 1, typeProtocol)
	SourcePort     = payload(unix.NFT_PAYLOAD_TRANSPORT_HEADER, 0, 2, typePort, nil)
	DestPort       = payload(unix.NFT_PAYLOAD_TRANSPORT_HEADER, 2, 2, typePort, typeOf(exprPayload, headerTransport, 2))
	Mark           = meta(unix.NFT_META_MARK, 4, typeMark)
	Priority       = meta(unix.NFT_META_PRIORITY, 4, typeClassID)
	InputInterface = meta(unix.NFT_META_IIFNAME, unix.IFNAMSIZ, 0)

	SourceType = addressType(unix.NFTA_FIB_F_SADDR) // such as unix.RTN_LOCAL
	DestType   = addressType(unix.NFTA_FIB_F_DADDR)

	Status           = conntrack(unix.NFT_CT_STATUS, 4, 0, nil)
	OriginalProtocol = conntrack(unix.NFT_CT_PROTOCOL, 1, typeProtocol, nil)
	OriginalDestPort = conntrack(unix.NFT_CT_PROTO_DST, 2, typePort, original)
	ReplySourcePort  = conntrack(unix.NFT_CT_PROTO_SRC, 2, typePort, reply)
	Direction        = conntrack(unix.NFT_CT_DIRECTION, 1, 0, nil) // 0 for the original one
	// IPFamily is the same for all connections of a table, so a dynamic set with this key is a flag.
	IPFamily   = conntrack(unix.NFT_CT_L3PROTOCOL, 1, typeFamily, nil)
	Connection = connectionID()

	TCPFlags           = payload(unix.NFT_PAYLOAD_TRANSPORT_HEADER, 13, 1, 0, nil)
	TCPSequence        = newTCPField(4, 3)
	TCPAcknowledgement = newTCPField(8, 4)
)

// newTCPField takes a field's offset, and nft's number for it.
func newTCPField(offset, id uint32) Field {
	field := payload(unix.NFT_PAYLOAD_TRANSPORT_HEADER, offset, 4, typeInteger, typeOf(exprPayload, headerTCP, id))
	field.isUntyped = true
	return field
}

var (
	original = nfnetlink.Attrs{}.Uint8(unix.NFTA_CT_DIRECTION, 0)
	reply    = nfnetlink.Attrs{}.Uint8(unix.NFTA_CT_DIRECTION, 1)
)

func connectionID() Field {
	const key = 23 // NFT_CT_ID
	field := conntrack(key, 4, typeInteger, nil)
	field.isUntyped, field.typeOf = true, typeOf(exprConntrack, key, math.MaxUint32)
	return field
}

// header is where a family's addresses are, and how nft numbers them.
type header struct {
	size, sourceOffset uint32
	datatype           uint32
	id, sourceID       uint32
	sourceKey          uint32 // in a connection; the destination's is the next
	lengthOffset       uint32
}

func (f Family) header() header {
	if f == IP6 {
		return header{net.IPv6len, 8, typeIP6Addr, headerIP6, 8, unix.NFT_CT_SRC_IP6, 4}
	}
	return header{net.IPv4len, 12, typeIPAddr, headerIP, 11, unix.NFT_CT_SRC_IP, 2}
}

// Source is the packet's source address.
func (f Family) Source() Field { return f.address(0) }

// Dest is the packet's destination address.
func (f Family) Dest() Field { return f.address(1) }

func (f Family) address(index uint32) Field {
	h := f.header()
	offset := h.sourceOffset + index*h.size
	field := payload(unix.NFT_PAYLOAD_NETWORK_HEADER, offset, h.size, h.datatype, typeOf(exprPayload, h.id, h.sourceID+index))
	attrs := payloadAttrs(unix.NFT_PAYLOAD_NETWORK_HEADER, offset, h.size).
		Uint32(unix.NFTA_PAYLOAD_CSUM_FLAGS, unix.NFT_PAYLOAD_L4CSUM_PSEUDOHDR)
	if f == IP {
		const checksumOffset = 10
		attrs = attrs.Uint32(unix.NFTA_PAYLOAD_CSUM_TYPE, unix.NFT_PAYLOAD_CSUM_INET).Uint32(unix.NFTA_PAYLOAD_CSUM_OFFSET, checksumOffset)
	}
	field.store = newLoader("payload", unix.NFTA_PAYLOAD_SREG, attrs)(firstRegister)
	return field
}

// OriginalDest is the connection's destination address before NAT.
func (f Family) OriginalDest() Field { return f.connectionAddress(1, original) }

// OriginalSource is the connection's source address before NAT.
func (f Family) OriginalSource() Field { return f.connectionAddress(0, original) }

// ReplySource is the connection's destination address after NAT.
func (f Family) ReplySource() Field { return f.connectionAddress(0, reply) }

// ReplyDest is the connection's source address after NAT.
func (f Family) ReplyDest() Field { return f.connectionAddress(1, reply) }

func (f Family) connectionAddress(index uint32, direction nfnetlink.Attrs) Field {
	h := f.header()
	return conntrack(h.sourceKey+index, h.size, h.datatype, direction)
}

// Length is the length field of the IP header.
func (f Family) Length() Field {
	return payload(unix.NFT_PAYLOAD_NETWORK_HEADER, f.header().lengthOffset, 2, 0, nil)
}

// AddressBytes pairs each byte of the source address with the same byte of the destination.
func (f Family) AddressBytes() []Tuple {
	h := f.header()
	headerByte := func(offset uint32) Field {
		const networkHeader = 2
		field := payload(unix.NFT_PAYLOAD_NETWORK_HEADER, offset, 1, typeProtocol, typeOf(exprPayload, 0, 0, networkHeader, offset*8, 8))
		field.isUntyped = true
		return field
	}
	pairs := make([]Tuple, h.size)
	for i := range h.size {
		pairs[i] = Tuple{headerByte(h.sourceOffset + i), headerByte(h.sourceOffset + h.size + i)}
	}
	return pairs
}

// Random is a number below n, in host order.
func Random(n uint32) Field {
	return Field{
		size: 4, datatype: typeMark, isUntyped: true, typeOf: typeOf(exprNumgen, unix.NFT_NG_RANDOM, n, 0),
		load: newLoader("numgen", unix.NFTA_NG_DREG,
			nfnetlink.Attrs{}.Uint32(unix.NFTA_NG_TYPE, unix.NFT_NG_RANDOM).Uint32(unix.NFTA_NG_MODULUS, n)),
	}
}

// Constant is a fixed value. The nft program cannot read one back as a part of a longer tuple.
func Constant(value []byte) Field {
	return Field{
		size: uint32(len(value)),
		load: newLoader("immediate", unix.NFTA_IMMEDIATE_DREG, appendData(nil, unix.NFTA_IMMEDIATE_DATA, value)),
	}
}

// Hashed is the Hash of the tuple's bytes, in host order.
func (t Tuple) Hashed() Field { return t.HashedBelow(math.MaxUint32) }

// HashedBelow scales the hash to a number below n, so it depends on the hash's high bits.
func (t Tuple) HashedBelow(n uint32) Field {
	return Field{size: 4, datatype: typeMark, load: func(register uint32) Rule {
		return All(t.load(register), expression("hash", nfnetlink.Attrs{}.
			Uint32(unix.NFTA_HASH_SREG, register).Uint32(unix.NFTA_HASH_DREG, register).Uint32(unix.NFTA_HASH_LEN, t.size()).
			Uint32(unix.NFTA_HASH_MODULUS, n).Uint32(unix.NFTA_HASH_SEED, hashSeed)))
	}}
}

// Masked is (field & mask) ^ flip.
func (f Field) Masked(mask, flip []byte) Field {
	load := f.load
	f.load = func(register uint32) Rule {
		attrs := nfnetlink.Attrs{}.Uint32(unix.NFTA_BITWISE_SREG, register).Uint32(unix.NFTA_BITWISE_DREG, register).
			Uint32(unix.NFTA_BITWISE_LEN, f.size)
		attrs = appendData(appendData(attrs, unix.NFTA_BITWISE_MASK, mask), unix.NFTA_BITWISE_XOR, flip)
		return All(load(register), expression("bitwise", attrs))
	}
	return f
}

func newLoader(name string, registerAttr uint16, attrs nfnetlink.Attrs) func(uint32) Rule {
	return func(register uint32) Rule {
		return expression(name, append(nfnetlink.Attrs{}.Uint32(registerAttr, register), attrs...))
	}
}

func payload(base, offset, size, datatype uint32, typeOf userData) Field {
	return Field{size: size, datatype: datatype, typeOf: typeOf, load: newLoader("payload", unix.NFTA_PAYLOAD_DREG, payloadAttrs(base, offset, size))}
}

func payloadAttrs(base, offset, size uint32) nfnetlink.Attrs {
	return nfnetlink.Attrs{}.Uint32(unix.NFTA_PAYLOAD_BASE, base).Uint32(unix.NFTA_PAYLOAD_OFFSET, offset).Uint32(unix.NFTA_PAYLOAD_LEN, size)
}

func meta(key, size, datatype uint32) Field {
	attrs := nfnetlink.Attrs{}.Uint32(unix.NFTA_META_KEY, key)
	return Field{
		size: size, datatype: datatype, typeOf: typeOf(exprMeta, key),
		load:  newLoader("meta", unix.NFTA_META_DREG, attrs),
		store: newLoader("meta", unix.NFTA_META_SREG, attrs)(firstRegister),
	}
}

func conntrack(key, size, datatype uint32, direction nfnetlink.Attrs) Field {
	attrs := append(nfnetlink.Attrs{}.Uint32(unix.NFTA_CT_KEY, key), direction...)
	return Field{size: size, datatype: datatype, load: newLoader("ct", unix.NFTA_CT_DREG, attrs)}
}

func addressType(which uint32) Field {
	return Field{size: 4, load: newLoader("fib", unix.NFTA_FIB_DREG,
		nfnetlink.Attrs{}.Uint32(unix.NFTA_FIB_RESULT, unix.NFT_FIB_RESULT_ADDRTYPE).Uint32(unix.NFTA_FIB_FLAGS, which))}
}

// Tuple is fields side by side, each padded to a register of 4 bytes.
type Tuple []Field

// With returns a longer tuple.
func (t Tuple) With(fields ...Field) Tuple { return append(t[:len(t):len(t)], fields...) }

func (f Field) countRegisters() uint32 { return (f.size + 3) / 4 }

func (t Tuple) countRegisters() (n uint32) {
	for _, field := range t {
		n += field.countRegisters()
	}
	return n
}

func (t Tuple) size() uint32 {
	if len(t) == 1 {
		return t[0].size
	}
	return 4 * t.countRegisters()
}

func (t Tuple) datatype() (datatype uint32) {
	for _, field := range t {
		datatype = datatype<<typeBits | field.datatype
	}
	return datatype
}

func (t Tuple) load(register uint32) (rule Rule) {
	for _, field := range t {
		rule = append(rule, field.load(register)...)
		register += field.countRegisters()
	}
	return rule
}
