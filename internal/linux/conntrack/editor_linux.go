package conntrack

import (
	"encoding/binary"
	"errors"
	"net/netip"
	"syscall"

	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"

	"sluice/internal/linux/kernel"
	"sluice/internal/linux/nfnetlink"
	"sluice/internal/netutil"
)

// From linux/netfilter/nfnetlink_conntrack.h, nf_conntrack_common.h and nf_conntrack_tcp.h.
const (
	commandNew = 0

	attrSourceNAT, attrTimeout, attrMark, attrDestinationNAT = 6, 7, 8, 13
	natMinAddress4, natPorts, natMinAddress6, natMinPort     = 1, 3, 4, 1
	tcpFlagsOriginal, tcpFlagsReply                          = 4, 5

	statusAssured, statusConfirmed = 1 << 2, 1 << 3

	tcpBeLiberal = 0x08
	// IP_CT_TCP_FLAG_DATA_UNACKNOWLEDGED and IP_CT_TCP_FLAG_MAXACK_SET, which describe the tracked window.
	tcpWindowFlags = 0x10 | 0x20
)

// Tuple is the addresses and ports of one direction of a connection.
type Tuple struct{ Source, Destination netip.AddrPort }

// Editor changes conntrack entries, for one goroutine. Its zero value is ready.
type Editor struct{ reader, writer nfnetlink.Conn }

// Close closes the sockets.
func (e *Editor) Close() { _, _ = e.reader.Close(), e.writer.Close() }

// DisableWindowTracking lets the TCP connection with the tuple original survive segments that bypass conntrack.
func (e *Editor) DisableWindowTracking(original Tuple) error {
	flagsAndMask := []byte{tcpBeLiberal, tcpBeLiberal | tcpWindowFlags}
	state := nfnetlink.Attrs{}.Nested(stateOfTCP, nfnetlink.Attrs{}.Bytes(tcpFlagsOriginal, flagsAndMask).Bytes(tcpFlagsReply, flagsAndMask))
	attrs := nfnetlink.Attrs{}.Nested(attrOriginal, original.encode(netutil.TCP)).Nested(attrState, state)
	return ignoreError(e.writer.Do(newRequest(commandNew, netutil.GetIPFamily(original.Source.Addr()), attrs)), syscall.ENOENT)
}

// ClearStaleWindowFlags repeats DisableWindowTracking for every connection that has had it.
func (e *Editor) ClearStaleWindowFlags() (err error) {
	for _, family := range []netutil.IPFamily{netutil.IPv4, netutil.IPv6} {
		dumpErr := e.reader.Dump(newRequest(commandGet, family, nil), func(entry nfnetlink.Message) {
			if flags := entry.Attrs.Get(attrState).Get(stateOfTCP).Get(tcpFlagsOriginal); len(flags) > 0 && flags[0]&tcpBeLiberal != 0 {
				err = errors.Join(err, e.DisableWindowTracking(parseTuple(entry.Attrs.Get(attrOriginal), family)))
			}
		})
		err = errors.Join(err, dumpErr)
	}
	return err
}

// AdoptUDPFlows takes over a translation that was made before conntrack saw the packets. It replaces each entry
// whose original tuple is a key of originals with one that translates the key's value to the same reply tuple.
func (e *Editor) AdoptUDPFlows(family netutil.IPFamily, originals map[Tuple]Tuple) (err error) {
	dumpErr := e.reader.Dump(newRequest(commandGet, family, buildDumpFilter(netutil.UDP, 0)), func(entry nfnetlink.Message) {
		original, found := originals[parseTuple(entry.Attrs.Get(attrOriginal), family)]
		if !found {
			return
		}
		reply := parseTuple(entry.Attrs.Get(attrReply), family)
		attrs := nfnetlink.Attrs{}.
			Nested(attrOriginal, original.encode(netutil.UDP)).
			Nested(attrReply, Tuple{original.Destination, original.Source}.encode(netutil.UDP)).
			Nested(attrDestinationNAT, encodeNAT(reply.Source)).
			Nested(attrSourceNAT, encodeNAT(reply.Destination)).
			Uint32(attrStatus, uint32(entry.Attrs.Get(attrStatus).AsUint())&(kernel.StatusSeenReply|statusAssured|statusConfirmed)).
			Uint32(attrTimeout, uint32(entry.Attrs.Get(attrTimeout).AsUint())).
			Uint32(attrMark, uint32(entry.Attrs.Get(attrMark).AsUint()))
		creation := newRequest(commandNew, family, attrs)
		creation.Flags = netlink.Create | netlink.Excl
		err = errors.Join(err, ignoreError(e.writer.Do(newDeleteRequest(entry)), syscall.ENOENT), ignoreError(e.writer.Do(creation), syscall.EEXIST))
	})
	return errors.Join(err, dumpErr)
}

func ignoreError(err, expected error) error {
	if errors.Is(err, expected) {
		return nil
	}
	return err
}

func newRequest(command uint8, family netutil.IPFamily, attrs nfnetlink.Attrs) nfnetlink.Message {
	return nfnetlink.Message{
		Subsystem: unix.NFNL_SUBSYS_CTNETLINK, Command: command, Attrs: attrs,
		Family: [...]uint8{netutil.IPv4: unix.AF_INET, netutil.IPv6: unix.AF_INET6}[family],
	}
}

var sourceAttrs = [...]uint16{netutil.IPv4: addressSource4, netutil.IPv6: addressSource6}

func parseTuple(tuple nfnetlink.Attrs, family netutil.IPFamily) Tuple {
	return Tuple{parseAddrPort(tuple, sourceAttrs[family], transportSourcePort), parseAddrPort(tuple, sourceAttrs[family]+1, transportDestPort)}
}

func (t Tuple) encode(protocol netutil.Protocol) nfnetlink.Attrs {
	sourceAttr := sourceAttrs[netutil.GetIPFamily(t.Source.Addr())]
	return nfnetlink.Attrs{}.
		Nested(tupleAddresses, nfnetlink.Attrs{}.Bytes(sourceAttr, t.Source.Addr().AsSlice()).Bytes(sourceAttr+1, t.Destination.Addr().AsSlice())).
		Nested(tupleTransport, nfnetlink.Attrs{}.Uint8(transportProtocol, uint8(protocol)).
			Bytes(transportSourcePort, encodePort(t.Source)).Bytes(transportDestPort, encodePort(t.Destination)))
}

func encodeNAT(to netip.AddrPort) nfnetlink.Attrs {
	addressAttr := [...]uint16{netutil.IPv4: natMinAddress4, netutil.IPv6: natMinAddress6}[netutil.GetIPFamily(to.Addr())]
	return nfnetlink.Attrs{}.Bytes(addressAttr, to.Addr().AsSlice()).Nested(natPorts, nfnetlink.Attrs{}.Bytes(natMinPort, encodePort(to)))
}

func encodePort(endpoint netip.AddrPort) []byte {
	return binary.BigEndian.AppendUint16(nil, endpoint.Port())
}
