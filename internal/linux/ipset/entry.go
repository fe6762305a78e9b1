//go:build linux

package ipset

import (
	"encoding/binary"
	"net/netip"

	"golang.org/x/sys/unix"

	"sluice/internal/linux/nfnetlink"
	"sluice/internal/netutil"
)

// The attributes of an entry.
const (
	entryAddr       = 1
	entryBits       = 3
	entryPort       = 4
	entryLastPort   = 5
	entryProtocol   = 7
	entrySecondAddr = 20
	entrySecondBits = 21
	entryPackets    = 25
)

// Entry is a member of a set. Where the set's type has no address, Addr is the
// unspecified one of its family. The other parts that it lacks are zero.
type Entry struct {
	netutil.Key
	Net netip.Prefix // never of length 0, which the kernel cannot store
}

func (e Entry) append(attrs nfnetlink.Attrs, t Type) nfnetlink.Attrs {
	attrs, start := attrs.Open(attrData)
	switch t {
	case Addrs:
		attrs = appendAddr(attrs, entryAddr, e.Addr)
	case Nets:
		attrs = appendAddr(attrs, entryAddr, e.Net.Addr()).Uint8(entryBits, uint8(e.Net.Bits()))
	case Ports:
		attrs = appendPort(attrs, entryPort, e.Port)
	case AddrPortNets:
		attrs = appendAddr(attrs, entrySecondAddr, e.Net.Addr()).Uint8(entrySecondBits, uint8(e.Net.Bits()))
		fallthrough
	case AddrPorts:
		attrs = appendPort(appendAddr(attrs, entryAddr, e.Addr), entryPort, e.Port).Uint8(entryProtocol, uint8(e.Protocol))
	}
	return attrs.Close(start)
}

func appendAddr(attrs nfnetlink.Attrs, kind uint16, addr netip.Addr) nfnetlink.Attrs {
	attrs, start := attrs.Open(kind)
	return attrs.Bytes([...]uint16{netutil.IPv4: 1, netutil.IPv6: 2}[netutil.GetIPFamily(addr)]|unix.NLA_F_NET_BYTEORDER, addr.AsSlice()).Close(start)
}

func appendPort(attrs nfnetlink.Attrs, kind, port uint16) nfnetlink.Attrs {
	return attrs.Bytes(kind|unix.NLA_F_NET_BYTEORDER, binary.BigEndian.AppendUint16(nil, port))
}

func parseEntry(data nfnetlink.Attrs, s Set) (e Entry, packets uint64) {
	addr := func(kind uint16) netip.Addr {
		for _, raw := range data.Get(kind).All() {
			parsed, _ := netip.AddrFromSlice(raw)
			return parsed
		}
		return s.Family.Unspecified()
	}
	e.Key = netutil.Key{Addr: addr(entryAddr), Port: uint16(data.Get(entryPort).AsUint()), Protocol: netutil.Protocol(data.Get(entryProtocol).AsUint())}
	switch s.Type {
	case Nets:
		e.Addr, e.Net = s.Family.Unspecified(), netip.PrefixFrom(e.Addr, int(data.Get(entryBits).AsUint()))
	case AddrPortNets:
		e.Net = netip.PrefixFrom(addr(entrySecondAddr), int(data.Get(entrySecondBits).AsUint()))
	}
	return e, data.Get(entryPackets).AsUint()
}
