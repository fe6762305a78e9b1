//go:build linux

package nft

import (
	"encoding/binary"
	"fmt"
	"net/netip"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"sluice/internal/netutil"
)

// format writes an element much as the nft program does.
func (s *Set) format(e Entry) string {
	key := s.Key.format(e.Key())
	if end := e.KeyEnd(); end != nil {
		key += " to " + s.Key.format(end)
	}
	switch {
	case s.Verdicts:
		verdict := e.value().Get(unix.NFTA_DATA_VERDICT)
		return fmt.Sprintf("%s : verdict %d %q", key, int32(verdict.Get(unix.NFTA_VERDICT_CODE).AsUint()), verdict.Get(unix.NFTA_VERDICT_CHAIN).AsText())
	case s.Value != nil:
		return key + " : " + s.Value.format(e.value().Get(unix.NFTA_DATA_VALUE))
	}
	return key
}

func (t Tuple) format(data []byte) string {
	if len(data) != int(4*t.countRegisters()) {
		return fmt.Sprintf("%#x", data)
	}
	parts := make([]string, len(t))
	for i, field := range t {
		parts[i], data = field.format(data[:field.size]), data[4*field.countRegisters():]
	}
	return strings.Join(parts, " . ")
}

func (f Field) format(data []byte) string {
	switch {
	case f.datatype == typeIPAddr || f.datatype == typeIP6Addr:
		addr, _ := netip.AddrFromSlice(data)
		return addr.String()
	case f.datatype == typePort:
		return strconv.Itoa(int(binary.BigEndian.Uint16(data)))
	case f.datatype == typeProtocol && !f.isUntyped:
		return netutil.Protocol(data[0]).String()
	case f.size == 4:
		return strconv.FormatUint(uint64(binary.NativeEndian.Uint32(data)), 10)
	}
	return fmt.Sprintf("%#x", data)
}
