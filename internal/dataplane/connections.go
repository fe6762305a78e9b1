package dataplane

import (
	"net/netip"

	"sluice/internal/model"
	"sluice/internal/netutil"
)

// ConnectionLister is a data plane that carries connections itself, so that conntrack does not link a client to its backend.
type ConnectionLister interface {
	// ListConnections returns the open connections. Any goroutine may call it.
	ListConnections() []Connection
}

// Connection is an open TCP connection or UDP flow.
type Connection struct {
	Owner    model.PortName
	Protocol netutil.Protocol
	Client   netip.AddrPort
	Frontend netip.AddrPort // zero if the client connected to the backend's own address
	Backend  netip.AddrPort
	State    string // as conntrack names it
}
