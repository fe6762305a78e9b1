package l4proxy

import (
	"errors"
	"syscall"
	"unsafe"

	"golang.org/x/sys/windows"
)

// descriptorLimit is a choice, since Windows limits handles only by memory.
func descriptorLimit() int { return 1 << 17 }

func isOutOfDescriptors(err error) bool { return errors.Is(err, windows.WSAEMFILE) }

// isUnreachable knows that Windows gives ICMP port unreachable as a reset.
func isUnreachable(err error) bool {
	return errors.Is(err, windows.WSAECONNRESET) || errors.Is(err, windows.ERROR_PORT_UNREACHABLE) ||
		errors.Is(err, windows.WSAEHOSTUNREACH) || errors.Is(err, windows.WSAENETUNREACH)
}

// enableICMPErrors undoes package net's choice, so that a session learns that its backend is gone.
func enableICMPErrors(conn syscall.Conn) {
	raw, err := conn.SyscallConn()
	if err != nil {
		return
	}
	_ = raw.Control(func(fd uintptr) { // without it, the session still ends with its endpoint
		on, returned := uint32(1), uint32(0)
		_ = windows.WSAIoctl(windows.Handle(fd), windows.SIO_UDP_CONNRESET, (*byte)(unsafe.Pointer(&on)), 4, nil, 0, &returned, nil, 0)
	})
}

// waitUntilReadable returns when a read would not block: between two calls of its
// function, RawConn.Read waits with a read of no bytes.
func waitUntilReadable(conn syscall.RawConn) error {
	calls := 0
	return conn.Read(func(uintptr) bool {
		calls++
		return calls > 1
	})
}
