//go:build linux

package xtables

import (
	"bytes"
	"crypto/sha256"
	"encoding/base32"
	"fmt"
	"math"
	"net/netip"
	"strings"

	"sluice/internal/netutil"
)

// Hairpin matches a packet whose two addresses are the same. Only a classic BPF
// program can compare fields, and it saves a rule for every endpoint.
func Hairpin(family netutil.IPFamily) string {
	const loadWord, copyToX, jumpIfX, ret = 0x20, 0x07, 0x1d, 0x06
	source, size := 12, 4
	if family == netutil.IPv6 {
		source, size = 8, 16
	}
	var program []string
	emit := func(code, skipIfFalse, k int) { program = append(program, fmt.Sprint(code, 0, skipIfFalse, k)) }
	for word := size/4 - 1; word >= 0; word-- {
		emit(loadWord, 0, source+4*word)
		emit(copyToX, 0, 0)
		emit(loadWord, 0, source+size+4*word)
		emit(jumpIfX, 4*word+1, 0)
	}
	emit(ret, 0, 1)
	emit(ret, 0, 0)
	return fmt.Sprintf(`-m bpf --bytecode "%d,%s"`, len(program), strings.Join(program, ","))
}

// Recent returns a match that applies command to the entry for a packet's masked source address in a list of the recent match.
func Recent(command, list string, mask netip.Addr) string {
	return fmt.Sprintf("-m recent %s --name %s --mask %s --rsource", command, list, mask)
}

// AllBits returns the mask of a whole address.
func AllBits(family netutil.IPFamily) netip.Addr {
	mask, _ := netip.AddrFromSlice(bytes.Repeat([]byte{0xff}, family.Unspecified().BitLen()/8))
	return mask
}

// MasqueradeMarked returns the rules of a chain that masquerades the packets with a mark. They are kube-proxy's, word for word.
func MasqueradeMarked(mark uint32) []Rule {
	return []Rule{
		Rulef("-m mark ! --mark %#x/%#[1]x -j RETURN", mark),
		// Clear the mark, or a tunnel's outer packet would be masqueraded too.
		Rulef("-j MARK --set-xmark %#x/0x0", mark),
		Comment("kubernetes service traffic requiring SNAT") + " -j MASQUERADE --random-fully",
	}
}

// MatchPorts matches a protocol and the destination ports from first to last.
func MatchPorts(protocol netutil.Protocol, first, last uint16) string {
	ports := fmt.Sprint(first)
	if last != first {
		ports += fmt.Sprint(":", last)
	}
	if protocol == netutil.SCTP { // its own match is one more module that a kernel may lack
		return "-p sctp -m multiport --dports " + ports
	}
	return fmt.Sprintf("-p %s -m %[1]s --dport %s", protocol, ports)
}

// MatchProbability matches at random with the probability some/of, rounded as the kernel stores it. It is empty for 1.
func MatchProbability(some, of uint64) string {
	if some == of {
		return ""
	}
	const scale = 1 << 31
	return fmt.Sprintf("-m statistic --mode random --probability %.11f", math.Round(scale*float64(some)/float64(of))/scale)
}

// HashName returns the longest chain name that begins with prefix and continues with a hash of identity.
func HashName(prefix, identity string) string {
	const maxChainName = 28
	sum := sha256.Sum256([]byte(identity))
	return (prefix + base32.StdEncoding.EncodeToString(sum[:10]))[:maxChainName]
}

// DNAT returns the target that translates to destination. Port 0 keeps the packet's port.
func DNAT(destination netip.AddrPort) string {
	if destination.Port() == 0 {
		return dnatOption + destination.Addr().String()
	}
	return dnatOption + destination.String()
}

const dnatOption = "-j DNAT --to-destination "

// ParseDNAT returns the destination of a rule that ends in DNAT's target. For another rule it is invalid.
func ParseDNAT(rule Rule) netip.AddrPort {
	_, text, _ := strings.Cut(string(rule), dnatOption)
	if addr, err := netip.ParseAddr(text); err == nil {
		return netip.AddrPortFrom(addr, 0)
	}
	destination, _ := netip.ParseAddrPort(text)
	return destination
}
