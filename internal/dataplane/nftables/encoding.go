//go:build linux

package nftables

import (
	"encoding/binary"
	"net/netip"

	"sluice/internal/linux/nft"
	"sluice/internal/netutil"
)

// The length of a key's protocol and port, each in a register of its own.
const transportSize = 8

func appendKey(b []byte, key netutil.Key) []byte {
	if !key.IsNodePort() {
		b = nft.AppendAddr(b, key.Addr)
	}
	return nft.AppendPort(append(b, byte(key.Protocol), 0, 0, 0), key.Port)
}

// parseKey undoes appendKey.
func parseKey(b []byte, family netutil.IPFamily) (key netutil.Key, ok bool) {
	if len(b) < transportSize {
		return netutil.Key{}, false
	}
	addr, transport := b[:len(b)-transportSize], b[len(b)-transportSize:]
	key = netutil.Key{Addr: family.Unspecified(), Protocol: netutil.Protocol(transport[0]), Port: binary.BigEndian.Uint16(transport[4:])}
	if len(addr) == 0 {
		return key, true
	}
	key.Addr, ok = netip.AddrFromSlice(addr)
	return key, ok
}

// appendRange appends a masked prefix's first and last address.
func appendRange(b []byte, prefix netip.Prefix) []byte {
	b = nft.AppendAddr(b, prefix.Addr())
	last := len(b)
	b = nft.AppendAddr(b, prefix.Addr())
	for bit := prefix.Bits(); bit < prefix.Addr().BitLen(); bit++ {
		b[last+bit/8] |= 0x80 >> (bit % 8)
	}
	return b
}
