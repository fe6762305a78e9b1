//go:build linux

package iptables

import (
	"cmp"
	"net/netip"
	"strconv"
	"strings"

	"sluice/internal/model"
	"sluice/internal/netutil"
)

// label is what a comment says beside the Service's name. Counters, and the frontends
// that an earlier process served, are read back by it, so its format must stay.
type label struct {
	key     netutil.Key
	counted string // a verdict's name, one of the constants below, or empty
}

const (
	uncounted = "-"
	// Frontends share the rule that drops clients outside their source ranges. Each counts
	// the packets before and after that check, and countedDenied is the difference.
	countedChecked, countedAllowed, countedDenied = "checked", "allowed", "denied"
)

func (l label) comment(owner model.PortName) string {
	return l.key.String() + " " + cmp.Or(l.counted, uncounted) + " " + owner.String()
}

func parseLabel(comment string) (label, bool) {
	target, rest, _ := strings.Cut(comment, "/")
	name, rest, _ := strings.Cut(rest, " ")
	counted, _, _ := strings.Cut(rest, " ")
	if counted == uncounted {
		counted = ""
	}
	for _, protocol := range []netutil.Protocol{netutil.TCP, netutil.UDP, netutil.SCTP} {
		if name == protocol.String() {
			target, lastText, _ := strings.Cut(target, "-")
			lastPort, _ := strconv.ParseUint(lastText, 10, 16) // 0 unless it is a range
			to, err := netip.ParseAddrPort(target)
			return label{netutil.Key{Addr: to.Addr(), Port: to.Port(), LastPort: uint16(lastPort), Protocol: protocol}, counted}, err == nil
		}
	}
	return label{}, false
}
