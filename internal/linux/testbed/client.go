//go:build linux

package testbed

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"time"

	"github.com/mdlayher/socket"
	"golang.org/x/sys/unix"
)

// The classes of a request's failure, for errors.Is.
var (
	ErrRefused = errors.New("refused") // a reset, or ICMP port unreachable
	ErrTimeout = errors.New("timeout") // nothing came back
)

// Target is where requests go.
type Target struct {
	Protocol Protocol
	Addr     netip.AddrPort
	From     uint16 // the source port, which sockets may share; 0 for any
}

// To returns a target.
func To(protocol Protocol, addr netip.Addr, port uint16) Target {
	return Target{Protocol: protocol, Addr: netip.AddrPortFrom(addr, port)}
}

func (t Target) String() string { return fmt.Sprintf("%s/%s", t.Addr, t.Protocol) }

// Conn is a client's socket, for one goroutine. All its requests are one flow.
type Conn struct{ socket *socket.Conn }

// Request makes one request from a new socket.
func (h *Host) Request(to Target, timeout time.Duration) (Reply, error) {
	conn, err := h.Dial(to, timeout)
	if err != nil {
		return Reply{}, err
	}
	defer conn.Close()
	return conn.Request(timeout)
}

// Dial opens a socket to hold. With UDP it sends nothing yet.
func (h *Host) Dial(to Target, timeout time.Duration) (*Conn, error) {
	domain, wildcard, level, hearErrors := unix.AF_INET6, netip.IPv6Unspecified(), unix.IPPROTO_IPV6, unix.IPV6_RECVERR
	if to.Addr.Addr().Is4() {
		domain, wildcard, level, hearErrors = unix.AF_INET, netip.IPv4Unspecified(), unix.IPPROTO_IP, unix.IP_RECVERR
	}
	s, err := h.openSocket(domain, to.Protocol)
	if err != nil {
		return nil, err
	}
	err = h.bindSource(s, wildcard, to)
	if err == nil && to.Protocol == SCTP {
		err = s.SetsockoptInt(level, hearErrors, 1) // or it ignores ICMP, and a rejection looks like a drop
	}
	if err == nil {
		ctx, cancel := context.WithTimeout(context.Background(), timeout)
		defer cancel()
		_, err = s.Connect(ctx, toSockaddr(to.Addr))
	}
	if err != nil {
		_ = s.Close()
		return nil, classifyError(err)
	}
	return &Conn{s}, nil
}

// bindSource leaves the port to the kernel, as real clients do, unless a port that comes up twice would
// do harm: a datagram would follow an earlier flow, and IPVS would mix up two connections' replies.
func (h *Host) bindSource(s *socket.Conn, addr netip.Addr, to Target) error {
	switch {
	case to.From != 0:
		return runSteps(
			func() error { return s.SetsockoptInt(unix.SOL_SOCKET, unix.SO_REUSEADDR, 1) },
			func() error { return s.Bind(toSockaddr(netip.AddrPortFrom(addr, to.From))) },
		)
	case to.Protocol == UDP, h.bed.hasIPVS.Load():
		return h.bindFreshPort(s, addr)
	}
	return nil
}

// bindFreshPort allocates ports sequentially, from between a proxy's own and the NodePorts.
func (h *Host) bindFreshPort(s *socket.Conn, addr netip.Addr) (err error) {
	const first, count = 11000, 19000
	for range count {
		err = s.Bind(toSockaddr(netip.AddrPortFrom(addr, uint16(first+h.ports.Add(1)%count))))
		if !errors.Is(err, unix.EADDRINUSE) {
			break
		}
	}
	return err
}

// Request makes one request.
func (c *Conn) Request(timeout time.Duration) (Reply, error) {
	if err := c.socket.SetDeadline(time.Now().Add(timeout)); err != nil {
		return Reply{}, err
	}
	// EPERM is the sender's own firewall stopping a datagram. If that was a rejection, the read shows it.
	if _, err := c.socket.Write([]byte("?\n")); err != nil && !errors.Is(err, unix.EPERM) {
		return Reply{}, classifyError(err)
	}
	reply := make([]byte, maxMessage)
	n, err := c.socket.Read(reply)
	if err != nil {
		return Reply{}, classifyError(err)
	}
	return parseReply(string(reply[:n]))
}

// Close closes the socket.
func (c *Conn) Close() error { return c.socket.Close() }

func classifyError(err error) error {
	switch {
	case errors.Is(err, unix.ECONNREFUSED), errors.Is(err, unix.ECONNRESET):
		return fmt.Errorf("%w (%w)", ErrRefused, err)
	case errors.Is(err, os.ErrDeadlineExceeded), errors.Is(err, context.DeadlineExceeded):
		return ErrTimeout
	}
	return err
}

func toSockaddr(a netip.AddrPort) unix.Sockaddr {
	if a.Addr().Is4() {
		return &unix.SockaddrInet4{Addr: a.Addr().As4(), Port: int(a.Port())}
	}
	return &unix.SockaddrInet6{Addr: a.Addr().As16(), Port: int(a.Port())}
}
