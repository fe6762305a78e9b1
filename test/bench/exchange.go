//go:build linux

package main

import (
	"errors"
	"net/netip"
	"time"

	"golang.org/x/sys/unix"

	"sluice/internal/linux/testbed"
)

// timeExchanges returns the mean time of a TCP connection with one request, or of a UDP round trip.
// One thread makes the blocking calls of both ends, so the time is the kernel's, with no scheduling in it.
func timeExchanges(client, server *testbed.Host, protocol testbed.Protocol, to netip.AddrPort, count int) (each time.Duration, err error) {
	e := &exchange{kind: unix.SOCK_DGRAM, to: &unix.SockaddrInet4{Addr: to.Addr().As4(), Port: int(to.Port())}}
	if protocol == testbed.TCP {
		e.kind = unix.SOCK_STREAM
	}
	if err := server.Do(e.listen); err != nil {
		return 0, err
	}
	defer unix.Close(e.server)
	work := func() {
		step := e.runConnection
		if protocol == testbed.UDP {
			socket := e.dial()
			defer unix.Close(socket)
			step = func() { e.roundTrip(socket) }
		}
		step() // it warms the caches, and for UDP makes the flow
		begin := time.Now()
		for i := 0; i < count && e.err == nil; i++ {
			step()
		}
		each = time.Since(begin) / time.Duration(count)
	}
	err = client.Do(func() error { return e.runUninterrupted(work) })
	return each, err
}

// runUninterrupted blocks the runtime's signal, which would interrupt a call that has a timeout.
// It also keeps every round on one processor, and so with the same caches.
func (e *exchange) runUninterrupted(work func()) error {
	var processors unix.CPUSet
	e.recordError(unix.SchedGetaffinity(0, &processors))
	for i := 0; processors.Count() > 1; i++ {
		processors.Clear(i)
	}
	e.recordError(unix.SchedSetaffinity(0, &processors))
	signals, before := unix.Sigset_t{Val: [16]uint64{1 << (unix.SIGURG - 1), 0}}, unix.Sigset_t{}
	e.recordError(unix.PthreadSigmask(unix.SIG_BLOCK, &signals, &before))
	work()
	return errors.Join(e.err, unix.PthreadSigmask(unix.SIG_SETMASK, &before, nil))
}

type exchange struct {
	kind    int
	server  int
	to      unix.Sockaddr
	message [64]byte
	err     error // the first
}

func (e *exchange) recordError(err error) {
	if e.err == nil {
		e.err = err
	}
}

func (e *exchange) checkResult(n int, err error) int {
	e.recordError(err)
	return n
}

func (e *exchange) openSocket() int {
	socket := e.checkResult(unix.Socket(unix.AF_INET, e.kind|unix.SOCK_CLOEXEC, 0))
	for _, option := range []int{unix.SO_RCVTIMEO, unix.SO_SNDTIMEO} {
		e.recordError(unix.SetsockoptTimeval(socket, unix.SOL_SOCKET, option, &unix.Timeval{Sec: 3}))
	}
	return socket
}

func (e *exchange) listen() error {
	e.server = e.openSocket()
	e.recordError(unix.SetsockoptInt(e.server, unix.SOL_SOCKET, unix.SO_REUSEADDR, 1))
	e.recordError(unix.Bind(e.server, &unix.SockaddrInet4{Port: timedPort}))
	if e.kind == unix.SOCK_STREAM {
		e.recordError(unix.Listen(e.server, 8))
	}
	return e.err
}

func (e *exchange) dial() int {
	socket := e.openSocket()
	e.recordError(unix.Connect(socket, e.to))
	return socket
}

func (e *exchange) runConnection() {
	near := e.dial()
	e.checkResult(unix.Write(near, e.message[:]))
	far, _, err := unix.Accept(e.server)
	e.recordError(err)
	e.checkResult(unix.Read(far, e.message[:]))
	e.checkResult(unix.Write(far, e.message[:]))
	e.checkResult(unix.Read(near, e.message[:]))
	// A reset leaves nothing in TIME_WAIT, which would slow later rounds.
	e.recordError(unix.SetsockoptLinger(near, unix.SOL_SOCKET, unix.SO_LINGER, &unix.Linger{Onoff: 1}))
	e.recordError(unix.Close(near))
	e.recordError(unix.Close(far))
}

func (e *exchange) roundTrip(socket int) {
	e.checkResult(unix.Write(socket, e.message[:]))
	_, from, err := unix.Recvfrom(e.server, e.message[:], 0)
	if e.recordError(err); err == nil {
		e.recordError(unix.Sendto(e.server, e.message[:], 0, from))
		e.checkResult(unix.Read(socket, e.message[:]))
	}
}
