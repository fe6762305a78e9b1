package admin

import (
	"errors"
	"syscall"
)

// restrictSocketMode leaves no moment in which the umask decides: the file takes the socket's mode when it is bound.
func restrictSocketMode(_, _ string, socket syscall.RawConn) error {
	var chmodErr error
	err := socket.Control(func(fd uintptr) { chmodErr = syscall.Fchmod(int(fd), 0o600) })
	return errors.Join(err, chmodErr)
}
