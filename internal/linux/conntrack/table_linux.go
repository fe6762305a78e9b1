package conntrack

import (
	"encoding/binary"
	"errors"
	"net/netip"
	"syscall"

	"golang.org/x/sys/unix"

	"sluice/internal/linux/kernel"
	"sluice/internal/linux/nfnetlink"
	"sluice/internal/netutil"
)

// From linux/netfilter/nfnetlink_conntrack.h and net/netfilter/nf_internals.h.
const (
	commandGet    = 1
	commandDelete = 2

	attrOriginal   = 1
	attrReply      = 2
	attrStatus     = 3
	attrState      = 4
	attrID         = 12
	attrZone       = 18
	attrFilter     = 25
	attrStatusMask = 26

	stateOfTCP, tcpState, tcpSYNSent = 1, 1, 1

	tupleAddresses = 1
	tupleTransport = 2

	addressSource4 = 1 // each destination is the next number
	addressSource6 = 3

	transportProtocol   = 1
	transportSourcePort = 2
	transportDestPort   = 3

	filterOriginal = 1
	byProtocol     = 1 << 3
	byDestPort     = 1 << 5
)

// Table is the kernel's connection table. A socket cannot send while it reads a dump, hence two.
type Table struct{ reader, writer nfnetlink.Conn }

// Close closes the sockets.
func (t *Table) Close() { _, _ = t.reader.Close(), t.writer.Close() }

// DeleteFlows deletes the stale flows of a scope, among those to a port, or to any if that is 0.
func (t *Table) DeleteFlows(scope Scope, port uint16, stale func(Flow) bool) (deleted int, err error) {
	request := nfnetlink.Message{Subsystem: unix.NFNL_SUBSYS_CTNETLINK, Command: commandGet, Family: unix.AF_INET, Attrs: buildDumpFilter(scope.Protocol, port)}
	if scope.Family == netutil.IPv6 {
		request.Family = unix.AF_INET6
	}
	var deleteErr error
	err = t.reader.Dump(request, func(entry nfnetlink.Message) {
		if f, ok := parseFlow(entry.Attrs, scope); !ok || !stale(f) {
			return
		}
		switch err := t.writer.Do(newDeleteRequest(entry)); {
		case err == nil:
			deleted++
		case !errors.Is(err, syscall.ENOENT): // it has expired meanwhile
			deleteErr = err
		}
	})
	return deleted, errors.Join(err, deleteErr)
}

// buildDumpFilter makes the kernel skip most unrelated flows. It leaves addresses out, since many
// kernels invert that test for IPv6. Kernels before 5.8 ignore it.
func buildDumpFilter(protocol netutil.Protocol, port uint16) nfnetlink.Attrs {
	flags, transport := uint32(byProtocol), nfnetlink.Attrs{}.Uint8(transportProtocol, uint8(protocol))
	if port != 0 {
		flags, transport = flags|byDestPort, transport.Bytes(transportDestPort, binary.BigEndian.AppendUint16(nil, port))
	}
	var unanswered nfnetlink.Attrs
	if protocol == netutil.TCP {
		unanswered = unanswered.Uint32(attrStatus, 0).Uint32(attrStatusMask, kernel.StatusSeenReply)
	}
	return unanswered.
		Nested(attrOriginal, nfnetlink.Attrs{}.Nested(tupleTransport, transport)).
		Nested(attrFilter, nfnetlink.Attrs{}.Bytes(filterOriginal, binary.NativeEndian.AppendUint32(nil, flags)))
}

func parseFlow(entry nfnetlink.Attrs, scope Scope) (f Flow, ok bool) {
	original, source := entry.Get(attrOriginal), uint16(addressSource4)
	if original.Get(tupleTransport).Get(transportProtocol).AsUint() != uint64(scope.Protocol) ||
		scope.Protocol == netutil.TCP && entry.Get(attrState).Get(stateOfTCP).Get(tcpState).AsUint() != tcpSYNSent {
		return Flow{}, false
	}
	if scope.Family == netutil.IPv6 {
		source = addressSource6
	}
	f = Flow{
		Protocol:    scope.Protocol,
		Destination: parseAddrPort(original, source+1, transportDestPort),
		ReplySource: parseAddrPort(entry.Get(attrReply), source, transportSourcePort),
	}
	return f, f.Destination.IsValid() && f.ReplySource.IsValid()
}

func parseAddrPort(tuple nfnetlink.Attrs, addressAttr, portAttr uint16) netip.AddrPort {
	addr, _ := netip.AddrFromSlice(tuple.Get(tupleAddresses).Get(addressAttr))
	return netip.AddrPortFrom(addr, uint16(tuple.Get(tupleTransport).Get(portAttr).AsUint()))
}

// newDeleteRequest names the entry by its ID too, so that it cannot hit a newer flow with the same tuple.
func newDeleteRequest(entry nfnetlink.Message) nfnetlink.Message {
	attrs := nfnetlink.Attrs{}.Nested(attrOriginal, entry.Attrs.Get(attrOriginal))
	for _, kind := range []uint16{attrID, attrZone} {
		if value := entry.Attrs.Get(kind); value != nil {
			attrs = attrs.Bytes(kind, value)
		}
	}
	return nfnetlink.Message{Subsystem: unix.NFNL_SUBSYS_CTNETLINK, Command: commandDelete, Family: entry.Family, Attrs: attrs}
}
