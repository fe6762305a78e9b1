// Package conntrack reads and edits the kernel's connection tracking table.
package conntrack

import (
	"net/netip"

	"sluice/internal/netutil"
)

// Flow is a tracked UDP flow, or a TCP connection whose SYN is unanswered.
type Flow struct {
	Protocol    netutil.Protocol
	Destination netip.AddrPort // before DNAT
	ReplySource netip.AddrPort // after DNAT; equal to Destination without it
}

// Scope is what one dump of the table covers.
type Scope struct {
	Family   netutil.IPFamily
	Protocol netutil.Protocol
}
