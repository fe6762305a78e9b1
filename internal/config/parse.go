package config

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"strings"
	"unicode"

	utilnet "k8s.io/apimachinery/pkg/util/net"
	netutils "k8s.io/utils/net"

	"sluice/internal/netutil"
)

func parseAddrPort(text string) (netip.AddrPort, error) {
	host, portText, splitErr := net.SplitHostPort(text)
	addr, addrErr := netutil.ParseAddrSloppy(host)
	port, portErr := netutils.ParsePort(portText, false)
	if errors.Join(splitErr, addrErr, portErr) != nil {
		return netip.AddrPort{}, fmt.Errorf("%q is not an IP address with a port from 1 to 65535", text)
	}
	return netip.AddrPortFrom(addr, uint16(port)), nil
}

func parsePortRange(text string) (PortRange, error) {
	if text == "" || text == "0-0" { // generated files spell "unset" both ways
		return PortRange{}, nil
	}
	ports, err := utilnet.ParsePortRange(text)
	if err != nil || ports.Base < 1 || ports.Size < 1 {
		return PortRange{}, fmt.Errorf("%q is not a range of ports, such as 40000-49999", text)
	}
	return PortRange{uint16(ports.Base), uint16(ports.Base + ports.Size - 1)}, nil
}

// checkInterfaceName refuses what no interface can be called, and what a firewall would read as a wildcard or a quote.
func checkInterfaceName(name string) error {
	const maxLength = 15
	special := func(r rune) bool { return r == ' ' || !unicode.IsPrint(r) || strings.ContainsRune(`/:"'\*+`, r) }
	switch {
	case name == "":
		return errors.New("is required by the chosen way to detect local traffic")
	case len(name) > maxLength || strings.ContainsFunc(name, special):
		return fmt.Errorf("%q is not the name of a link", name)
	}
	return nil
}
