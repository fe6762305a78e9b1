//go:build linux

package nft

import (
	"encoding/binary"
	"net"
	"net/netip"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"sluice/internal/linux/nfnetlink"
)

// firstRegister is where every statement starts: none relies on an earlier one's registers.
const firstRegister = unix.NFT_REG32_00

// Rule is a sequence of statements. One that does not match, or whose look-up misses, ends the rule.
type Rule []byte

// All joins statements into one rule.
func All(statements ...Rule) Rule { return slices.Concat(statements...) }

func expression(name string, attrs nfnetlink.Attrs) Rule {
	return Rule(nfnetlink.Attrs{}.Nested(unix.NFTA_LIST_ELEM,
		nfnetlink.Attrs{}.Text(unix.NFTA_EXPR_NAME, name).Nested(unix.NFTA_EXPR_DATA, attrs)))
}

// Number encodes a value for a field that is in host order.
func Number(n uint32) []byte { return binary.NativeEndian.AppendUint32(nil, n) }

// Is matches if the field starts with value.
func (f Field) Is(value []byte) Rule { return f.compare(unix.NFT_CMP_EQ, value) }

// IsNot is the opposite of Is.
func (f Field) IsNot(value []byte) Rule { return f.compare(unix.NFT_CMP_NEQ, value) }

// Exceeds matches if a field in network order is greater than value.
func (f Field) Exceeds(value []byte) Rule { return f.compare(unix.NFT_CMP_GT, value) }

func (f Field) compare(op uint32, value []byte) Rule {
	attrs := nfnetlink.Attrs{}.Uint32(unix.NFTA_CMP_SREG, firstRegister).Uint32(unix.NFTA_CMP_OP, op)
	return All(f.load(firstRegister), expression("cmp", appendData(attrs, unix.NFTA_CMP_DATA, value)))
}

// Has matches if a field in host order has any of the bits.
func (f Field) Has(bits uint32) Rule { return f.Masked(Number(bits), Number(0)).IsNot(Number(0)) }

// HasExactly matches if, of the bits in mask, a field in host order has those in bits and no others.
func (f Field) HasExactly(mask, bits uint32) Rule {
	return f.Masked(Number(mask), Number(0)).Is(Number(bits))
}

// SetBits sets bits of Mark.
func (f Field) SetBits(bits uint32) Rule { return f.Set(f.Masked(Number(^bits), Number(bits))) }

// ClearBits clears bits of Mark.
func (f Field) ClearBits(bits uint32) Rule { return f.Set(f.Masked(Number(^bits), Number(0))) }

// Within matches if an address is in a prefix.
func (f Field) Within(prefix netip.Prefix) Rule {
	return f.First(prefix.Bits()).Is(prefix.Masked().Addr().AsSlice())
}

// Outside is the opposite of Within.
func (f Field) Outside(prefix netip.Prefix) Rule {
	return f.First(prefix.Bits()).IsNot(prefix.Masked().Addr().AsSlice())
}

// First is the lowest address of the prefix of that length around an address.
func (f Field) First(length int) Field {
	return f.Masked(net.CIDRMask(length, int(8*f.size)), make([]byte, f.size))
}

// Last is the highest address of the prefix of that length around an address.
func (f Field) Last(length int) Field {
	mask := net.CIDRMask(length, int(8*f.size))
	rest := make([]byte, len(mask))
	for i := range mask {
		rest[i] = ^mask[i]
	}
	return f.Masked(mask, rest)
}

// Set writes a value to Mark, Priority or an address of the packet. It corrects the checksums.
func (f Field) Set(value Field) Rule { return All(value.load(firstRegister), f.store) }

// SetFrom writes what a map holds for a key to Mark or Priority.
func (f Field) SetFrom(s *Set, key Tuple) Rule { return All(s.lookUpInto(key, firstRegister), f.store) }

// Lookup matches if the set has the key.
func (s *Set) Lookup(key Tuple) Rule { return s.lookUp(key, nil) }

// LookupInverted is the opposite of Lookup.
func (s *Set) LookupInverted(key Tuple) Rule {
	return s.lookUp(key, nfnetlink.Attrs{}.Uint32(unix.NFTA_LOOKUP_FLAGS, unix.NFT_LOOKUP_F_INV))
}

// Dispatch follows the verdict that the map holds for a key.
func (s *Set) Dispatch(key Tuple) Rule { return s.lookUpInto(key, unix.NFT_REG_VERDICT) }

func (s *Set) lookUpInto(key Tuple, register uint32) Rule {
	return s.lookUp(key, nfnetlink.Attrs{}.Uint32(unix.NFTA_LOOKUP_DREG, register))
}

func (s *Set) lookUp(key Tuple, attrs nfnetlink.Attrs) Rule {
	return All(key.load(firstRegister),
		expression("lookup", attrs.Text(unix.NFTA_LOOKUP_SET, s.Name).Uint32(unix.NFTA_LOOKUP_SREG, firstRegister)))
}

// DNAT sends the connection to the address that the map holds for a key, and to its port if the map has one.
func (s *Set) DNAT(key Tuple) Rule {
	attrs := nfnetlink.Attrs{}.Uint32(unix.NFTA_NAT_TYPE, unix.NFT_NAT_DNAT).Uint32(unix.NFTA_NAT_FAMILY, uint32(s.Table.Family)).
		Uint32(unix.NFTA_NAT_REG_ADDR_MIN, firstRegister)
	if len(s.Value) > 1 {
		attrs = attrs.Uint32(unix.NFTA_NAT_REG_PROTO_MIN, firstRegister+s.Value[0].countRegisters())
	}
	return All(s.lookUpInto(key, firstRegister), expression("nat", attrs))
}

// DynsetUpdateValue adds an element to a dynamic map. If the key is there, its timeout restarts and its value stays.
func (s *Set) DynsetUpdateValue(key Tuple, value Field, timeout time.Duration) Rule {
	return s.buildDynset(key, Tuple{value}, unix.NFT_DYNSET_OP_UPDATE, encodeTimeout(timeout))
}

// DynsetUpdate adds a key to a dynamic set, or restarts its timeout.
func (s *Set) DynsetUpdate(key Tuple, timeout time.Duration) Rule {
	return s.buildDynset(key, nil, unix.NFT_DYNSET_OP_UPDATE, encodeTimeout(timeout))
}

// DynsetAddWithTimeout adds a key to a dynamic set. If it is there, its timeout runs on.
func (s *Set) DynsetAddWithTimeout(key Tuple, timeout time.Duration) Rule {
	return s.buildDynset(key, nil, unix.NFT_DYNSET_OP_ADD, encodeTimeout(timeout))
}

// DynsetAdd adds a key to a dynamic set without timeouts.
func (s *Set) DynsetAdd(key Tuple) Rule { return s.buildDynset(key, nil, unix.NFT_DYNSET_OP_ADD, nil) }

// DynsetCount counts the packet under a key of a dynamic set without timeouts.
func (s *Set) DynsetCount(key Tuple) Rule {
	counter := nfnetlink.Attrs{}.Text(unix.NFTA_EXPR_NAME, "counter")
	return s.buildDynset(key, nil, unix.NFT_DYNSET_OP_ADD, nfnetlink.Attrs{}.Nested(unix.NFTA_DYNSET_EXPR, counter))
}

// DynsetDelete deletes a key from a dynamic set or map, if it is there.
func (s *Set) DynsetDelete(key Tuple) Rule {
	const opDelete = 2 // NFT_DYNSET_OP_DELETE
	if s.Value == nil {
		return s.buildDynset(key, nil, opDelete, nil)
	}
	return s.buildDynset(key, Tuple{Constant(make([]byte, s.Value.size()))}, opDelete, nil) // the kernel requires a value even for a deletion
}

func encodeTimeout(timeout time.Duration) nfnetlink.Attrs {
	return nfnetlink.Attrs{}.Uint64(unix.NFTA_DYNSET_TIMEOUT, uint64(timeout.Milliseconds()))
}

// buildDynset ends the rule if the set is full.
func (s *Set) buildDynset(key, value Tuple, op uint32, attrs nfnetlink.Attrs) Rule {
	attrs = attrs.Uint32(unix.NFTA_DYNSET_OP, op).Text(unix.NFTA_DYNSET_SET_NAME, s.Name).Uint32(unix.NFTA_DYNSET_SREG_KEY, firstRegister)
	if value != nil {
		attrs = attrs.Uint32(unix.NFTA_DYNSET_SREG_DATA, firstRegister+key.countRegisters())
	}
	return All(key.With(value...).load(firstRegister), expression("dynset", attrs))
}

// Masquerade gives the connection the outgoing interface's address, and a random port:
// with sequential ones, parallel connections race for the same port and lose a packet.
func Masquerade() Rule {
	return expression("masq", nfnetlink.Attrs{}.Uint32(unix.NFTA_MASQ_FLAGS, unix.NF_NAT_RANGE_PROTO_RANDOM_FULLY))
}

// Reject returns the rules that answer TCP with a reset, and all else with ICMP port unreachable.
func (f Family) Reject() []Rule {
	code := uint8(3)
	if f == IP6 {
		code = 4
	}
	reject := func(kind uint32) nfnetlink.Attrs { return nfnetlink.Attrs{}.Uint32(unix.NFTA_REJECT_TYPE, kind) }
	return []Rule{
		All(Protocol.Is([]byte{unix.IPPROTO_TCP}), expression("reject", reject(unix.NFT_REJECT_TCP_RST))),
		expression("reject", reject(unix.NFT_REJECT_ICMP_UNREACH).Uint8(unix.NFTA_REJECT_ICMP_CODE, code)),
	}
}

// Verdict ends a rule and says where the packet goes on.
type Verdict struct {
	code  int32
	chain string
}

// Jump goes to a chain, and comes back at its end.
func (c Chain) Jump() Verdict { return Verdict{unix.NFT_JUMP, c.Name} }

// Goto goes to a chain and does not return.
func (c Chain) Goto() Verdict { return Verdict{unix.NFT_GOTO, c.Name} }

// Return leaves the chain.
func Return() Rule { return Verdict{code: unix.NFT_RETURN}.Rule() }

// Drop drops the packet.
func Drop() Rule { return Verdict{code: verdictDrop}.Rule() }

// Accept ends the base chain. Other base chains still see the packet.
func Accept() Rule { return Verdict{code: verdictAccept}.Rule() }

const verdictDrop, verdictAccept = 0, 1 // NF_DROP, NF_ACCEPT

// Rule is the verdict as a statement.
func (v Verdict) Rule() Rule {
	return expression("immediate", nfnetlink.Attrs{}.
		Uint32(unix.NFTA_IMMEDIATE_DREG, unix.NFT_REG_VERDICT).Nested(unix.NFTA_IMMEDIATE_DATA, v.data()))
}

func (v Verdict) data() nfnetlink.Attrs {
	attrs := nfnetlink.Attrs{}.Uint32(unix.NFTA_VERDICT_CODE, uint32(v.code))
	if v.chain != "" {
		attrs = attrs.Text(unix.NFTA_VERDICT_CHAIN, v.chain)
	}
	return nfnetlink.Attrs{}.Nested(unix.NFTA_DATA_VERDICT, attrs)
}
