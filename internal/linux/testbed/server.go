//go:build linux

package testbed

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"net/netip"
	"strings"

	"github.com/mdlayher/socket"
	"golang.org/x/sys/unix"
)

// Protocol is a transport protocol, spelled as Kubernetes does.
type Protocol string

// The protocols.
const (
	TCP  Protocol = "TCP"
	UDP  Protocol = "UDP"
	SCTP Protocol = "SCTP"
)

// maxMessage is more than any request or reply takes.
const maxMessage = 256

// Reply is a server's response to each request.
type Reply struct {
	Server string     // the host's name
	Client netip.Addr // the source address that it saw
	Port   uint16     // the port that the request reached
}

func (r Reply) String() string { return fmt.Sprintf("%s %s %d", r.Server, r.Client, r.Port) }

func parseReply(text string) (r Reply, err error) {
	var client string
	if _, err := fmt.Sscan(text, &r.Server, &client, &r.Port); err != nil {
		return Reply{}, fmt.Errorf("reply %q: %w", strings.TrimSpace(text), err)
	}
	r.Client, err = netip.ParseAddr(client)
	return r, err
}

// HasSCTP returns an error if the kernel has no SCTP sockets.
func HasSCTP() error {
	fd, err := unix.Socket(unix.AF_INET, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, unix.IPPROTO_SCTP)
	if err != nil {
		return fmt.Errorf("the kernel has no SCTP sockets: %w", err)
	}
	return unix.Close(fd)
}

func (h *Host) openSocket(domain int, protocol Protocol) (s *socket.Conn, err error) {
	kind, number := unix.SOCK_STREAM, unix.IPPROTO_TCP
	switch protocol {
	case UDP:
		kind, number = unix.SOCK_DGRAM, unix.IPPROTO_UDP
	case SCTP:
		number = unix.IPPROTO_SCTP
	}
	err = h.runInline(func() error {
		s, err = socket.Socket(domain, kind, number, string(protocol), nil)
		return err
	})
	if err == nil && protocol == SCTP {
		if err = stopHeartbeats(s); err != nil {
			return nil, errors.Join(err, s.Close())
		}
	}
	return s, err
}

// stopHeartbeats keeps an association on one path. Dual-stack hosts tell each other their
// real addresses, and a few seconds later a probe of one, past the NAT, would abort it.
func stopHeartbeats(s *socket.Conn) error {
	const peerAddrParams, flagsOffset, disable = 9, 146, 2 // SCTP_PEER_ADDR_PARAMS, spp_flags, SPP_HB_DISABLE
	var params [156]byte
	binary.NativeEndian.PutUint32(params[flagsOffset:], disable)
	return s.SetsockoptString(unix.IPPROTO_SCTP, peerAddrParams, string(params[:]))
}

// Server answers requests on a port, at all of a host's addresses.
type Server struct {
	host    *Host
	port    uint16
	sockets []*socket.Conn
}

// Serve starts a server for some protocols: by default TCP, UDP and, where the kernel has it, SCTP.
func (h *Host) Serve(port uint16, protocols ...Protocol) (*Server, error) {
	if len(protocols) == 0 {
		protocols = []Protocol{TCP, UDP}
		if HasSCTP() == nil {
			protocols = append(protocols, SCTP)
		}
	}
	s := &Server{host: h, port: port}
	for _, protocol := range protocols {
		if err := s.listen(protocol); err != nil {
			return nil, fmt.Errorf("%s: serving %s port %d: %w", h.Name, protocol, port, errors.Join(err, s.Close()))
		}
	}
	h.addCloser(s)
	return s, nil
}

// Close stops listening. Connections that are open go on.
func (s *Server) Close() (err error) {
	for _, listener := range s.sockets {
		err = errors.Join(err, listener.Close())
	}
	return err
}

func (s *Server) listen(protocol Protocol) error {
	listener, err := s.host.openSocket(unix.AF_INET6, protocol) // which takes IPv4 too
	if err != nil {
		return err
	}
	s.sockets = append(s.sockets, listener)
	bind := func() error { return listener.Bind(&unix.SockaddrInet6{Port: int(s.port)}) }
	if protocol == UDP {
		return runSteps(
			func() error { return listener.SetsockoptInt(unix.IPPROTO_IPV6, unix.IPV6_RECVPKTINFO, 1) },
			bind,
			func() error { go s.serveDatagrams(listener); return nil },
		)
	}
	return runSteps(
		func() error { return listener.SetsockoptInt(unix.SOL_SOCKET, unix.SO_REUSEADDR, 1) },
		bind,
		func() error { return listener.Listen(unix.SOMAXCONN) },
		func() error { go s.accept(listener); return nil },
	)
}

func (s *Server) buildReply(peer unix.Sockaddr) []byte {
	var client netip.Addr
	switch peer := peer.(type) {
	case *unix.SockaddrInet4:
		client = netip.AddrFrom4(peer.Addr)
	case *unix.SockaddrInet6:
		client = netip.AddrFrom16(peer.Addr).Unmap()
	}
	return fmt.Appendln(nil, Reply{s.host.Name, client, s.port})
}

func (s *Server) serveDatagrams(conn *socket.Conn) {
	request, control := make([]byte, maxMessage), make([]byte, unix.CmsgSpace(unix.SizeofInet6Pktinfo))
	for {
		_, _, _, peer, err := conn.Recvmsg(context.Background(), request, control, 0)
		if err != nil {
			return
		}
		// Answer from the address that was asked, and leave the interface to the routes.
		asked := unix.Inet6Pktinfo{Addr: [16]byte(control[unix.CmsgLen(0):])}
		_, _ = conn.Sendmsg(context.Background(), s.buildReply(peer), unix.PktInfo6(&asked), peer, 0) // the client notices a loss
	}
}

func (s *Server) accept(listener *socket.Conn) {
	for {
		conn, peer, err := listener.Accept(context.Background(), 0)
		if errors.Is(err, unix.ECONNABORTED) {
			continue
		} else if err != nil {
			return
		}
		go serveStream(conn, s.buildReply(peer))
	}
}

func serveStream(conn *socket.Conn, reply []byte) {
	defer conn.Close()
	request := make([]byte, maxMessage)
	for {
		if _, err := conn.Read(request); err != nil {
			return
		}
		if _, err := conn.Write(reply); err != nil {
			return
		}
	}
}
