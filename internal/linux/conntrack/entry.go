package conntrack

import (
	"net/netip"
	"time"

	"sluice/internal/netutil"
)

// Entry is a tracked TCP, UDP or SCTP connection.
type Entry struct {
	Protocol    netutil.Protocol
	Client      netip.AddrPort // before SNAT
	Destination netip.AddrPort // before DNAT
	ReplySource netip.AddrPort // after DNAT; equal to Destination without it
	// ReplyDestination is the client as the backend sees it, after SNAT.
	ReplyDestination netip.AddrPort
	State            TCPState // 0 for other protocols
	HasReply         bool
	// IdleTime is how long ago the kernel last renewed the entry's timeout, rounded down to seconds. It is 0 in events.
	IdleTime time.Duration
}

// TCPState is a value of the kernel's enum tcp_conntrack.
type TCPState uint8

// The states that callers test for.
const (
	SYNSent     TCPState = 1
	Established TCPState = 3
	TimeWait    TCPState = 7
	Closed      TCPState = 8
)

var tcpStateNames = [...]string{"NONE", "SYN_SENT", "SYN_RECV", "ESTABLISHED", "FIN_WAIT", "CLOSE_WAIT", "LAST_ACK", "TIME_WAIT", "CLOSE", "SYN_SENT2"}

// DescribeState returns the state as the conntrack program names it.
func (e *Entry) DescribeState() string {
	switch {
	case e.Protocol == netutil.TCP && int(e.State) < len(tcpStateNames):
		return tcpStateNames[e.State]
	case e.HasReply:
		return "REPLIED"
	}
	return "UNREPLIED"
}

// IsOpen is false for a TCP connection that both sides have closed, or one has reset.
func (e *Entry) IsOpen() bool { return e.State != TimeWait && e.State != Closed }

// Filter selects the entries of a scan. Each zero field but Family selects any.
type Filter struct {
	Family          netutil.IPFamily
	Protocol        netutil.Protocol
	DestinationPort uint16 // requires Protocol
	ReplySourcePort uint16 // requires Protocol
	OnlyUnreplied   bool
}

func (f Filter) matches(e *Entry) bool {
	return (f.Protocol == 0 || f.Protocol == e.Protocol) && (!f.OnlyUnreplied || !e.HasReply) &&
		(f.DestinationPort == 0 || f.DestinationPort == e.Destination.Port()) && (f.ReplySourcePort == 0 || f.ReplySourcePort == e.ReplySource.Port())
}

// Event is what has happened to an entry.
type Event uint8

// The events.
const (
	// Created follows the connection's first packet, if that passed every netfilter hook.
	Created Event = iota
	// Refused is a TCP reset in reply to the SYN. The kernel deletes such an entry at once, so no scan finds it.
	Refused
)
