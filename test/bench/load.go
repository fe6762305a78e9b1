//go:build linux

package main

import (
	"context"
	"io"
	"net"
	"net/netip"

	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"

	"sluice/internal/linux/testbed"
)

const (
	mebibyte = 1 << 20
	// A request that begins with this is answered with a mebibyte. Any other is echoed.
	bulkRequest = 'B'
)

// workload is one figure of a relay: some clients at once, each doing an operation a number of times in a round.
type workload struct {
	name           string
	clients, count int
	client         func(count int) func(*exchange)
}

var workloads = []workload{
	{"MiB in bulk, 1 client", 1, 64, newDownloadWorkload},
	{"MiB in bulk, 8 clients", 8, 8, newDownloadWorkload},
	{"connection, 1 client", 1, 100, newConnectionWorkload},
	{"connection, 8 clients", 8, 100, newConnectionWorkload},
	{"round trip, 1 client", 1, 1000, newRoundTripWorkload},
	{"round trip, 8 clients", 8, 250, newRoundTripWorkload},
}

func serveLoad(backend *testbed.Host) error {
	bulk := make([]byte, mebibyte)
	answer := func(conn net.Conn) {
		defer conn.Close()
		request := make([]byte, len(exchange{}.message))
		for _, err := io.ReadFull(conn, request); err == nil; _, err = io.ReadFull(conn, request) {
			reply := request
			if request[0] == bulkRequest {
				reply = bulk
			}
			_, _ = conn.Write(reply) // the next read fails too
		}
	}
	return backend.Do(func() error {
		config := net.ListenConfig{KeepAlive: -1}
		config.SetMultipathTCP(false)
		listener, err := config.Listen(context.Background(), "tcp4", netip.AddrPortFrom(backend.IP[testbed.IPv4], relayPort).String())
		if err != nil {
			return err
		}
		go func() {
			for conn, err := listener.Accept(); err == nil; conn, err = listener.Accept() {
				go answer(conn)
			}
		}()
		return nil
	})
}

// runClients runs each client on a thread of its own, with blocking calls.
func (r *relayUnderTest) runClients(clients int, work func(*exchange)) error {
	var running errgroup.Group
	for range clients {
		running.Go(func() error {
			e := &exchange{kind: unix.SOCK_STREAM, to: &unix.SockaddrInet4{Addr: r.to.Addr().As4(), Port: int(r.to.Port())}}
			return r.client.Do(func() error { return e.runUninterrupted(func() { work(e) }) })
		})
	}
	return running.Wait()
}

func (e *exchange) sendRequest(socket int, reply []byte, flags int) {
	e.checkResult(unix.Write(socket, e.message[:]))
	for len(reply) > 0 && e.err == nil {
		n, _, err := unix.Recvfrom(socket, reply, flags)
		if e.recordError(err); n <= 0 {
			e.recordError(io.ErrUnexpectedEOF)
			return
		}
		reply = reply[n:]
	}
}

func newConnectionWorkload(count int) func(*exchange) {
	return func(e *exchange) {
		for i := 0; i < count && e.err == nil; i++ {
			socket := e.dial()
			e.sendRequest(socket, e.message[:], 0)
			e.recordError(unix.Close(socket))
		}
	}
}

func newRoundTripWorkload(count int) func(*exchange) {
	return func(e *exchange) {
		socket := e.dial()
		defer unix.Close(socket)
		for range count {
			e.sendRequest(socket, e.message[:], 0)
		}
	}
}

// newDownloadWorkload has the kernel discard the data, which leaves the cores to the relay.
func newDownloadWorkload(count int) func(*exchange) {
	unused := make([]byte, mebibyte)
	return func(e *exchange) {
		socket := e.dial()
		defer unix.Close(socket)
		e.message[0] = bulkRequest
		for range count {
			e.sendRequest(socket, unused, unix.MSG_TRUNC)
		}
	}
}

// measureIdleMemory is the relay's resident size while it holds connections that have each made one request.
func (r *relayUnderTest) measureIdleMemory(count int) (used float64, err error) {
	err = r.runClients(1, func(e *exchange) {
		for i := 0; i < count && e.err == nil; i++ {
			socket := e.dial()
			defer unix.Close(socket)
			e.sendRequest(socket, e.message[:], 0)
		}
		used = readMemoryMiB(r.process.PID(), "VmRSS")
	})
	return used, err
}
