//go:build linux

package nft

import (
	"encoding/binary"
	"net/netip"
)

// AppendAddr encodes an address as a part of a key or value.
func AppendAddr(b []byte, addr netip.Addr) []byte {
	b, _ = addr.AppendBinary(b) // it cannot fail
	return b
}

// AppendPort encodes a port, in a register of its own.
func AppendPort(b []byte, port uint16) []byte {
	return append(binary.BigEndian.AppendUint16(b, port), 0, 0)
}

// AppendAddrPort encodes an address and then a port.
func AppendAddrPort(b []byte, end netip.AddrPort) []byte {
	return AppendPort(AppendAddr(b, end.Addr()), end.Port())
}

// CutAddrPort reads what AppendAddrPort wrote, from the start of b.
func (f Family) CutAddrPort(b []byte) (end netip.AddrPort, rest []byte) {
	size := int(f.header().size)
	if len(b) < size+4 {
		return netip.AddrPort{}, nil
	}
	addr, _ := netip.AddrFromSlice(b[:size])
	return netip.AddrPortFrom(addr, binary.BigEndian.Uint16(b[size:])), b[size+4:]
}
