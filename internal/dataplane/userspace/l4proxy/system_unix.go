//go:build unix

package l4proxy

import (
	"errors"
	"syscall"

	"golang.org/x/sys/unix"
)

func descriptorLimit() int {
	limit := unix.Rlimit{Cur: 1024}
	_ = unix.Getrlimit(unix.RLIMIT_NOFILE, &limit) // the usual limit stands in
	return int(min(limit.Cur, 1<<24))
}

func isOutOfDescriptors(err error) bool {
	return errors.Is(err, unix.EMFILE) || errors.Is(err, unix.ENFILE)
}

func isUnreachable(err error) bool {
	return errors.Is(err, unix.ECONNREFUSED) || errors.Is(err, unix.EHOSTUNREACH) || errors.Is(err, unix.ENETUNREACH)
}

// enableICMPErrors does nothing: a connected UDP socket reports ICMP errors by default.
func enableICMPErrors(syscall.Conn) {}

// waitUntilReadable returns when a read would not block.
func waitUntilReadable(conn syscall.RawConn) error {
	var err error
	waitErr := conn.Read(func(fd uintptr) bool {
		_, _, err = unix.Recvfrom(int(fd), make([]byte, 1), unix.MSG_PEEK)
		return !errors.Is(err, unix.EAGAIN)
	})
	if waitErr != nil || errors.Is(err, unix.EINTR) {
		return waitErr
	}
	return err // even a peek takes the socket's error
}
