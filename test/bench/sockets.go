//go:build linux

package main

import (
	"net/netip"
	"time"

	"golang.org/x/sys/unix"

	"sluice/internal/linux/testbed"
)

// sinkTOS marks the packets that a sink drops.
const sinkTOS = 0x20

// socketSet makes the blocking system calls of the forwarding benchmark, and keeps the first error.
type socketSet struct{ exchange }

// socketPair is both ends of a flow.
type socketPair struct {
	*socketSet
	client, server int
}

func toSockaddr(addr netip.AddrPort) unix.Sockaddr {
	if addr.Addr().Is4() {
		return &unix.SockaddrInet4{Addr: addr.Addr().As4(), Port: int(addr.Port())}
	}
	return &unix.SockaddrInet6{Addr: addr.Addr().As16(), Port: int(addr.Port())}
}

// runPinned runs work inside host, on one CPU and without the Go runtime's signals.
func (s *socketSet) runPinned(host *testbed.Host, work func()) {
	s.recordError(host.Do(func() error { return s.runUninterrupted(work) }))
}

// newSocket must run inside a host.
func (s *socketSet) newSocket(addr netip.AddrPort, socketType int) int {
	domain := unix.AF_INET6
	if addr.Addr().Is4() {
		domain = unix.AF_INET
	}
	fd := s.checkResult(unix.Socket(domain, socketType|unix.SOCK_CLOEXEC, 0))
	s.recordError(unix.SetsockoptTimeval(fd, unix.SOL_SOCKET, unix.SO_RCVTIMEO, &unix.Timeval{Sec: 3}))
	return fd
}

func (s *socketSet) bind(host *testbed.Host, addr netip.AddrPort, socketType int) (fd int) {
	s.runPinned(host, func() {
		fd = s.newSocket(addr, socketType)
		s.recordError(unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_REUSEADDR, 1))
		s.recordError(unix.Bind(fd, toSockaddr(addr)))
	})
	return fd
}

func (s *socketSet) connectUDP(host *testbed.Host, addr netip.AddrPort) (fd int) {
	s.runPinned(host, func() {
		fd = s.newSocket(addr, unix.SOCK_DGRAM)
		s.recordError(unix.Connect(fd, toSockaddr(addr)))
	})
	return fd
}

func (s *socketSet) openUDP(client, server *testbed.Host, frontend, backend netip.AddrPort) socketPair {
	p := socketPair{s, s.connectUDP(client, frontend), s.bind(server, backend, unix.SOCK_DGRAM)}
	s.runPinned(client, func() {
		s.checkResult(unix.Write(p.client, s.message[:]))
		_, peer, err := unix.Recvfrom(p.server, s.message[:], 0)
		if s.recordError(err); err == nil {
			s.recordError(unix.Connect(p.server, peer))
		}
	})
	return p
}

func (s *socketSet) openTCP(client, server *testbed.Host, frontend, backend netip.AddrPort) socketPair {
	p, listener := socketPair{socketSet: s}, s.bind(server, backend, unix.SOCK_STREAM)
	defer unix.Close(listener)
	s.recordError(unix.Listen(listener, 1))
	s.runPinned(client, func() {
		p.client = s.newSocket(frontend, unix.SOCK_STREAM)
		s.recordError(unix.Connect(p.client, toSockaddr(frontend)))
		var err error
		p.server, _, err = unix.Accept4(listener, unix.SOCK_CLOEXEC)
		s.recordError(err)
	})
	return p
}

// measureMean returns the nanoseconds of one call of operation, after a warm-up.
func (s *socketSet) measureMean(count int, operation func()) float64 {
	repeat := func(count int) {
		for i := 0; i < count && s.err == nil; i++ {
			operation()
		}
	}
	repeat(count / 5)
	start := time.Now()
	repeat(count)
	return float64(time.Since(start)) / float64(count)
}

func (s *socketSet) setTOS(fd, value int) {
	s.recordError(unix.SetsockoptInt(fd, unix.IPPROTO_IP, unix.IP_TOS, value))
	if domain, _ := unix.GetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_DOMAIN); domain == unix.AF_INET6 {
		s.recordError(unix.SetsockoptInt(fd, unix.IPPROTO_IPV6, unix.IPV6_TCLASS, value))
	}
}

// measureSend returns the nanoseconds from sending a datagram until a sink has dropped it.
func (s *socketSet) measureSend(fd int) float64 {
	s.setTOS(fd, sinkTOS)
	defer s.setTOS(fd, 0)
	return s.measureMean(100, func() { s.checkResult(unix.Write(fd, s.message[:])) })
}

func (p socketPair) measureRoundTrip(count int) float64 {
	return p.measureMean(count, func() {
		p.checkResult(unix.Write(p.client, p.message[:]))
		p.checkResult(unix.Read(p.server, p.message[:]))
		p.checkResult(unix.Write(p.server, p.message[:]))
		p.checkResult(unix.Read(p.client, p.message[:]))
	})
}

var bulkBuffer = make([]byte, 32<<10)

// measureBulk returns the nanoseconds that one MiB takes.
func (p socketPair) measureBulk() float64 {
	const writeCount = 32
	return writeCount * p.measureMean(writeCount, func() {
		for pending := p.checkResult(unix.Write(p.client, bulkBuffer)); pending > 0 && p.err == nil; {
			pending -= p.checkResult(unix.Read(p.server, bulkBuffer))
		}
	})
}

// flowMatrix is one UDP flow from each of many sockets to each of many ports.
type flowMatrix struct {
	*socketSet
	host      *testbed.Host
	clients   []int
	frontends []unix.Sockaddr
}

func offsetPort(addr netip.AddrPort, offset int) netip.AddrPort {
	return netip.AddrPortFrom(addr.Addr(), addr.Port()+uint16(offset))
}

func (s *socketSet) openFlowMatrix(host *testbed.Host, firstFrontend netip.AddrPort) *flowMatrix {
	m := &flowMatrix{socketSet: s, host: host}
	for i := range flowPortCount {
		m.frontends = append(m.frontends, toSockaddr(offsetPort(firstFrontend, i)))
	}
	s.runPinned(host, func() {
		for range flowSocketCount {
			m.clients = append(m.clients, s.newSocket(firstFrontend, unix.SOCK_DGRAM))
		}
	})
	return m
}

// establish gives every flow a reply.
func (m *flowMatrix) establish(serverHost *testbed.Host, firstBackend netip.AddrPort) {
	for i, frontend := range m.frontends {
		server := m.bind(serverHost, offsetPort(firstBackend, i), unix.SOCK_DGRAM)
		m.runPinned(m.host, func() {
			for _, client := range m.clients {
				if m.recordError(unix.Sendto(client, m.message[:], 0, frontend)); m.err != nil {
					return
				}
				_, peer, err := unix.Recvfrom(server, m.message[:], 0)
				if m.recordError(err); err == nil {
					m.recordError(unix.Sendto(server, m.message[:], 0, peer))
					m.checkResult(unix.Read(client, m.message[:]))
				}
			}
		})
		m.recordError(unix.Close(server))
	}
}

// measureSend returns the mean nanoseconds per datagram over passCount passes, each of which sends burstSize datagrams to every flow.
func (m *flowMatrix) measureSend(passCount, burstSize int) float64 {
	for _, client := range m.clients {
		m.setTOS(client, sinkTOS)
	}
	return m.measureMean(passCount, func() {
		for _, client := range m.clients {
			for _, frontend := range m.frontends {
				for range burstSize {
					m.recordError(unix.Sendto(client, m.message[:], 0, frontend))
				}
			}
		}
	}) / float64(len(m.clients)*len(m.frontends)*burstSize)
}

func (m *flowMatrix) close() {
	for _, client := range m.clients {
		m.recordError(unix.Close(client))
	}
}
