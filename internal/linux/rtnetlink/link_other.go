//go:build !linux

package rtnetlink

import "net/netip"

// GetInterfaceTo is empty: only Linux identifies pods by their interface.
func GetInterfaceTo(netip.Addr) string { return "" }
