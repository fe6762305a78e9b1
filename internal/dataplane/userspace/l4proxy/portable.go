package l4proxy

import (
	"context"
	"errors"
	"io"
	"net"
	"net/netip"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"sluice/internal/netutil"
)

var bufferPool = sync.Pool{New: func() any { return new([maxDatagram]byte) }}

// portable is the engine that needs only package net.
type portable struct {
	ctx    context.Context
	cancel context.CancelFunc
	tasks  sync.WaitGroup
}

func newPortable() *portable {
	ctx, cancel := context.WithCancel(context.Background())
	return &portable{ctx: ctx, cancel: cancel}
}

func (p *portable) close() {
	p.cancel()
	p.tasks.Wait()
}

func network(protocol string, addr netip.AddrPort) string {
	if addr.Addr().Is4() {
		return protocol + "4"
	}
	return protocol + "6"
}

func unmap(addr netip.AddrPort) netip.AddrPort {
	return netip.AddrPortFrom(addr.Addr().Unmap(), addr.Port())
}

func (p *portable) listenTCP(r *Relay, addr netip.AddrPort, resolve Resolver) (boundSocket, error) {
	listener, err := net.ListenTCP(network("tcp", addr), net.TCPAddrFromAddrPort(addr))
	if err != nil {
		return nil, err
	}
	p.tasks.Go(func() {
		for {
			client, err := listener.AcceptTCP()
			switch {
			case err == nil:
				p.accept(r, client, portableListener{listener}.address(), resolve)
			case errors.Is(err, net.ErrClosed):
				return
			default:
				r.counters.overloads.Add(1)
				time.Sleep(acceptRetryDelay)
			}
		}
	})
	return portableListener{listener}, nil
}

type portableListener struct{ *net.TCPListener }

func (l portableListener) address() netip.AddrPort { return unmap(l.Addr().(*net.TCPAddr).AddrPort()) }

func (p *portable) accept(r *Relay, client *net.TCPConn, local netip.AddrPort, resolve Resolver) {
	var a *attempt
	remote, _ := client.RemoteAddr().(*net.TCPAddr)
	if raw, err := client.SyscallConn(); err == nil {
		_ = raw.Control(func(fd uintptr) { // if it fails, nothing is admitted
			a = r.admitConnection(Flow{netutil.TCP, unmap(remote.AddrPort()), local, fd}, resolve)
		})
	}
	if a == nil {
		reset(client)
		return
	}
	p.tasks.Go(func() {
		backend, err := p.dial(a)
		if err != nil {
			reset(client)
			r.finishConnection(a.admission, 0, 0, err)
			return
		}
		p.proxyStreams(r, a.admission, client, backend)
	})
}

func (p *portable) dial(a *attempt) (*net.TCPConn, error) {
	for a.nextBackend() {
		dialer := net.Dialer{Timeout: dialTimeout}
		if a.isLast() {
			dialer.Timeout = lastDialTimeout
		}
		backend, err := dialer.DialTCP(p.ctx, "tcp", netip.AddrPort{}, a.backend)
		switch {
		case err != nil && p.ctx.Err() != nil:
			return nil, ErrShutdown
		case isOutOfDescriptors(err):
			a.relay.counters.overloads.Add(1)
			return nil, ErrFull
		}
		a.reportDial(err)
		if err == nil {
			return backend, nil
		}
	}
	return nil, ErrNoBackend
}

func (p *portable) proxyStreams(r *Relay, flow admission, client, backend *net.TCPConn) {
	var cause atomic.Pointer[error]
	abort := func(err error) {
		if cause.CompareAndSwap(nil, &err) {
			reset(client)
			reset(backend)
		}
	}
	defer context.AfterFunc(p.ctx, func() { abort(ErrShutdown) })()
	forward := func(to, from *net.TCPConn, bytes *atomic.Int64) int64 {
		written, err := copyStream(to, from, bytes)
		if err != nil {
			abort(ErrReset)
		}
		return written
	}
	up := make(chan int64, 1)
	go func() { up <- forward(backend, client, &r.counters.toBackends) }()
	toClient := forward(client, backend, &r.counters.toClients)
	toBackend := <-up
	client.Close()
	backend.Close()
	cause.CompareAndSwap(nil, new(error))
	r.finishConnection(flow, toBackend, toClient, *cause.Load())
}

func reset(conn *net.TCPConn) {
	_ = conn.SetLinger(0) // it may be closed already
	conn.Close()
}

// readWithPooledBuffer waits until conn is readable, and calls read with a buffer from bufferPool.
func readWithPooledBuffer(conn syscall.Conn, read func(buffer []byte) error) error {
	raw, err := conn.SyscallConn()
	if err == nil {
		err = waitUntilReadable(raw)
	}
	if err != nil {
		return err
	}
	buffer := bufferPool.Get().(*[maxDatagram]byte)
	defer bufferPool.Put(buffer)
	return read(buffer[:])
}

func copyStream(to, from *net.TCPConn, bytes *atomic.Int64) (written int64, _ error) {
	for {
		err := readWithPooledBuffer(from, func(buffer []byte) error {
			n, err := from.Read(buffer)
			if n > 0 {
				n, err = to.Write(buffer[:n])
				bytes.Add(int64(n))
				written += int64(n)
			}
			return err
		})
		if errors.Is(err, io.EOF) {
			return written, to.CloseWrite()
		} else if err != nil {
			return written, err
		}
	}
}

func (p *portable) listenUDP(addr netip.AddrPort, to receiver) (packetSocket, error) {
	if addr.Addr().IsUnspecified() {
		return nil, errors.ErrUnsupported
	}
	conn, err := net.ListenUDP(network("udp", addr), net.UDPAddrFromAddrPort(addr))
	if err != nil {
		return nil, err
	}
	return p.readPackets(conn, to), nil
}

func (p *portable) dialUDP(backend netip.AddrPort, to receiver) (packetSocket, error) {
	conn, err := net.DialUDP("udp", nil, net.UDPAddrFromAddrPort(backend))
	if err != nil {
		return nil, err
	}
	enableICMPErrors(conn)
	return p.readPackets(conn, to), nil
}

func (p *portable) readPackets(conn *net.UDPConn, to receiver) packetSocket {
	local := portablePackets{conn}.address()
	_ = conn.SetWriteBuffer(4 * maxDatagram) // macOS sends no datagram larger than this buffer, 9 KiB by default
	read := func(buffer []byte) error {
		n, from, err := conn.ReadFromUDPAddrPort(buffer)
		if err == nil {
			to.receive(buffer[:n], addrPair{unmap(from), local})
		}
		return err
	}
	p.tasks.Go(func() {
		for {
			if err := readWithPooledBuffer(conn, read); errors.Is(err, net.ErrClosed) {
				return
			} else if err != nil {
				to.handleError(err)
			}
		}
	})
	return portablePackets{conn}
}

type portablePackets struct{ *net.UDPConn }

func (c portablePackets) address() netip.AddrPort {
	return unmap(c.LocalAddr().(*net.UDPAddr).AddrPort())
}

func (c portablePackets) send(data []byte, to addrPair) (err error) {
	if to.client.IsValid() {
		_, err = c.WriteToUDPAddrPort(data, to.client)
	} else {
		_, err = c.Write(data)
	}
	return err
}
