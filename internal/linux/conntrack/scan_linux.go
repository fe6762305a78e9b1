package conntrack

import (
	"context"
	"encoding/binary"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"sluice/internal/linux/kernel"
	"sluice/internal/linux/nfnetlink"
	"sluice/internal/netutil"
)

// Scan calls visit with each entry that matches filter, in any zone. The entry is valid only until visit returns.
// It costs one walk of the kernel's table, and allocates nothing for an entry.
func Scan(ctx context.Context, filter Filter, visit func(*Entry)) error {
	var conn nfnetlink.Conn
	defer conn.Close()
	timeouts := readTimeouts()
	var entry Entry
	return conn.Scan(ctx, newRequest(commandGet, filter.Family, filter.encode()), func(message nfnetlink.Message) {
		if remaining, ok := parseEntry(message, &entry); ok && filter.matches(&entry) { // old kernels ignore some of the filter
			entry.IdleTime = timeouts.computeIdleTime(&entry, remaining)
			visit(&entry)
		}
	})
}

// encode leaves addresses out, as buildDumpFilter does.
func (f Filter) encode() (attrs nfnetlink.Attrs) {
	const replyFlagsAttr, sourcePortFlag = 2, 1 << 4
	if f.OnlyUnreplied {
		attrs = attrs.Uint32(attrStatus, 0).Uint32(attrStatusMask, kernel.StatusSeenReply)
	}
	if f.Protocol == 0 {
		return attrs
	}
	var filterAttrs nfnetlink.Attrs
	addDirection := func(tupleAttr, flagsAttr, portAttr uint16, portFlag uint32, port uint16) {
		flags, transport := uint32(byProtocol), nfnetlink.Attrs{}.Uint8(transportProtocol, uint8(f.Protocol))
		if port != 0 {
			flags, transport = flags|portFlag, transport.Bytes(portAttr, binary.BigEndian.AppendUint16(nil, port))
		}
		attrs = attrs.Nested(tupleAttr, nfnetlink.Attrs{}.Nested(tupleTransport, transport))
		filterAttrs = filterAttrs.Bytes(flagsAttr, binary.NativeEndian.AppendUint32(nil, flags))
	}
	addDirection(attrOriginal, filterOriginal, transportDestPort, byDestPort, f.DestinationPort)
	addDirection(attrReply, replyFlagsAttr, transportSourcePort, sourcePortFlag, f.ReplySourcePort)
	return attrs.Nested(attrFilter, filterAttrs)
}

// parseEntry also returns the seconds until the entry expires. It fails for protocols without ports.
func parseEntry(message nfnetlink.Message, e *Entry) (remaining uint64, ok bool) {
	family := netutil.IPv4
	if message.Family == unix.AF_INET6 {
		family = netutil.IPv6
	}
	*e = Entry{}
	for kind, value := range message.Attrs.All() {
		switch kind {
		case attrOriginal:
			original := parseTuple(value, family)
			e.Client, e.Destination = original.Source, original.Destination
			e.Protocol = netutil.Protocol(value.Get(tupleTransport).Get(transportProtocol).AsUint())
		case attrReply:
			reply := parseTuple(value, family)
			e.ReplySource, e.ReplyDestination = reply.Source, reply.Destination
		case attrStatus:
			e.HasReply = value.AsUint()&kernel.StatusSeenReply != 0
		case attrState:
			e.State = TCPState(value.Get(stateOfTCP).Get(tcpState).AsUint())
		case attrTimeout:
			remaining = value.AsUint()
		}
	}
	return remaining, e.Protocol == netutil.TCP || e.Protocol == netutil.UDP || e.Protocol == netutil.SCTP
}

// timeouts holds the sysctls that a packet renews an entry's timeout to, in seconds. An unknown one is 0.
type timeouts struct {
	tcp            [len(tcpStateNames)]uint64
	udp, udpStream uint64
}

func readTimeouts() (t timeouts) {
	for state, name := range tcpStateNames {
		t.tcp[state], _ = ReadSysctl("tcp_timeout_" + strings.ToLower(name)) // two states have no sysctl
	}
	t.udp, _ = ReadSysctl("udp_timeout")
	t.udpStream, _ = ReadSysctl("udp_timeout_stream")
	return t
}

func (t *timeouts) computeIdleTime(e *Entry, remaining uint64) time.Duration {
	var timeout uint64
	switch {
	case e.Protocol == netutil.TCP && int(e.State) < len(t.tcp):
		timeout = t.tcp[e.State]
	case e.Protocol == netutil.UDP && remaining > t.udp:
		timeout = t.udpStream
	case e.Protocol == netutil.UDP:
		timeout = t.udp
	}
	return time.Duration(timeout-min(remaining+1, timeout)) * time.Second // the kernel rounds remaining down
}
