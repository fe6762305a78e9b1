package l4proxy

import (
	"errors"
	"net/netip"

	"golang.org/x/sys/unix"
)

const wildcardReceiveBufferSize = 4 << 20

type udpSocket struct {
	watchedSocket
	addr netip.AddrPort // where it listens, if it does
	to   receiver
}

func (e *epoll) listenUDP(addr netip.AddrPort, to receiver) (packetSocket, error) {
	options := v6OnlyOptions(addr)
	switch addr.Addr() {
	case netip.IPv4Unspecified():
		options = append(options, socketOption{unix.IPPROTO_IP, unix.IP_PKTINFO, 1})
	case netip.IPv6Unspecified():
		options = append(options, socketOption{unix.IPPROTO_IPV6, unix.IPV6_RECVPKTINFO, 1})
	}
	fd, err := openSocket(unix.SOCK_DGRAM, addr, bind, options...)
	if err != nil {
		return nil, err
	}
	if addr.Addr().IsUnspecified() { // it may serve every Service
		_ = unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_RCVBUFFORCE, wildcardReceiveBufferSize) // without CAP_NET_ADMIN, the default stays
	}
	u := &udpSocket{addr: boundAddress(fd), to: to}
	return u, u.start(e.nextLoop(), fd, u)
}

func (u *udpSocket) address() netip.AddrPort { return u.addr }

func (e *epoll) dialUDP(backend netip.AddrPort, to receiver) (packetSocket, error) {
	fd, err := openSocket(unix.SOCK_DGRAM, backend, connect)
	if err != nil {
		return nil, err
	}
	u := &udpSocket{to: to}
	return u, u.start(e.nextLoop(), fd, u)
}

func (u *udpSocket) handleEvents(l *loop, _ token, _ uint32) {
	for range maxOpsPerEvent {
		u.mu.Lock()
		n, controlSize, _, from, err := unix.Recvmsg(u.fd, l.buffer, l.control[:], 0)
		u.mu.Unlock()
		if err != nil {
			if !errors.Is(err, unix.EAGAIN) {
				u.to.handleError(err)
			}
			return
		}
		u.to.receive(l.buffer[:n], addrPair{fromSockaddr(from), u.destination(l.control[:controlSize])})
	}
}

// destination returns the address that a datagram was sent to.
func (u *udpSocket) destination(control []byte) netip.AddrPort {
	if len(control) == 0 {
		return u.addr
	}
	_, info, _, _ := unix.ParseOneSocketControlMessage(control) // the one that was asked for
	switch len(info) {
	case unix.SizeofInet4Pktinfo:
		return netip.AddrPortFrom(netip.AddrFrom4([4]byte(info[8:])), u.addr.Port())
	case unix.SizeofInet6Pktinfo:
		return netip.AddrPortFrom(netip.AddrFrom16([16]byte(info)), u.addr.Port())
	}
	return u.addr
}

func (u *udpSocket) send(data []byte, to addrPair) error {
	var client unix.Sockaddr
	var source []byte
	if to.client.IsValid() {
		client = toSockaddr(to.client)
	}
	switch u.addr.Addr() {
	case netip.IPv4Unspecified():
		source = unix.PktInfo4(&unix.Inet4Pktinfo{Spec_dst: to.local.Addr().As4()})
	case netip.IPv6Unspecified():
		source = unix.PktInfo6(&unix.Inet6Pktinfo{Addr: to.local.Addr().As16()})
	}
	u.mu.Lock()
	defer u.mu.Unlock()
	return unix.Sendmsg(u.fd, data, source, client, 0)
}
