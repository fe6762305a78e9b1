package netutil

import (
	"cmp"
	"net/netip"
	"strconv"
)

// Key is what a client connects to. A NodePort has the unspecified address of
// its family, which stands for each of the plan's NodePortAddrs and NodePortRanges.
// A frontend with a specific address takes precedence over a NodePort, and both over a port range.
type Key struct {
	Addr     netip.Addr
	Port     uint16
	LastPort uint16 // unless 0, the key stands for the range from Port to this one
	Protocol Protocol
}

// NewRangeKey returns the key of a port range.
func NewRangeKey(addr netip.Addr, ports PortRange, protocol Protocol) Key {
	return Key{Addr: addr, Port: ports.First, LastPort: ports.Last, Protocol: protocol}
}

// IsRange reports whether the key stands for a port range. A NodePort never does.
func (k Key) IsRange() bool { return k.LastPort != 0 }

// GetPorts returns the key's range, or its one port.
func (k Key) GetPorts() PortRange { return PortRange{k.Port, max(k.Port, k.LastPort)} }

// WithoutPorts returns the value that all keys of one address and protocol have in common.
func (k Key) WithoutPorts() Key { return Key{Addr: k.Addr, Protocol: k.Protocol} }

// Family is the key's IP family.
func (k Key) Family() IPFamily { return GetIPFamily(k.Addr) }

// IsNodePort reports whether the key stands for a port on the node's own addresses.
func (k Key) IsNodePort() bool { return k.Addr.IsUnspecified() }

// Compare orders keys by address, port and protocol.
func (k Key) Compare(other Key) int {
	return cmp.Or(k.Addr.Compare(other.Addr), cmp.Compare(k.Port, other.Port), cmp.Compare(k.Protocol, other.Protocol), cmp.Compare(k.LastPort, other.LastPort))
}

func (k Key) String() string {
	text := netip.AddrPortFrom(k.Addr, k.Port).String()
	if k.IsRange() {
		text += "-" + strconv.Itoa(int(k.LastPort))
	}
	return text + "/" + k.Protocol.String()
}
