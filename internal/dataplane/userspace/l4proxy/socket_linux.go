package l4proxy

import (
	"net/netip"
	"os"
	"strconv"

	"golang.org/x/sys/unix"
)

type socketOption struct {
	level, name int
	value       int32
}

// streamOptions are inherited from a listener by the sockets that it accepts.
// Keep-alives end the connections of peers that have vanished.
var streamOptions = []socketOption{{unix.IPPROTO_TCP, unix.TCP_NODELAY, 1}, {unix.SOL_SOCKET, unix.SO_KEEPALIVE, 1}}

// openSocket makes a socket and starts it with bind or connect.
func openSocket(kind int, addr netip.AddrPort, start func(int, netip.AddrPort) error, options ...socketOption) (int, error) {
	family := unix.AF_INET
	if addr.Addr().Is6() {
		family = unix.AF_INET6
	}
	fd, err := unix.Socket(family, kind|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return -1, os.NewSyscallError("socket", err)
	}
	for _, o := range options {
		if err == nil {
			err = os.NewSyscallError("setsockopt", setOption(fd, o.level, o.name, o.value))
		}
	}
	if err == nil {
		err = start(fd, addr)
	}
	if err != nil {
		unix.Close(fd)
		return -1, err
	}
	return fd, nil
}

func bind(fd int, addr netip.AddrPort) error { return unix.Bind(fd, toSockaddr(addr)) }

// v6OnlyOptions keeps an IPv6 listener from taking IPv4 too.
func v6OnlyOptions(addr netip.AddrPort) []socketOption {
	if addr.Addr().Is4() {
		return nil
	}
	return []socketOption{{unix.IPPROTO_IPV6, unix.IPV6_V6ONLY, 1}}
}

// toSockaddr takes a zone only as an interface's index, which is how fromSockaddr gives it.
func toSockaddr(addr netip.AddrPort) unix.Sockaddr {
	if addr.Addr().Is4() {
		return &unix.SockaddrInet4{Addr: addr.Addr().As4(), Port: int(addr.Port())}
	}
	sa := &unix.SockaddrInet6{Addr: addr.Addr().As16(), Port: int(addr.Port())}
	if zone := addr.Addr().Zone(); zone != "" {
		index, _ := strconv.Atoi(zone)
		sa.ZoneId = uint32(index)
	}
	return sa
}

func fromSockaddr(sa unix.Sockaddr) netip.AddrPort {
	switch sa := sa.(type) {
	case *unix.SockaddrInet4:
		return netip.AddrPortFrom(netip.AddrFrom4(sa.Addr), uint16(sa.Port))
	case *unix.SockaddrInet6:
		addr := netip.AddrFrom16(sa.Addr)
		if sa.ZoneId != 0 {
			addr = addr.WithZone(strconv.Itoa(int(sa.ZoneId)))
		}
		return netip.AddrPortFrom(addr, uint16(sa.Port))
	}
	return netip.AddrPort{}
}

func boundAddress(fd int) netip.AddrPort {
	sa, _ := unix.Getsockname(fd) // it cannot fail on a socket
	return fromSockaddr(sa)
}
