//go:build linux

package nfnetlink

import (
	"errors"
	"syscall"

	"golang.org/x/sys/unix"
)

// Fetch sends a request for one object and returns its attributes.
func (c *Conn) Fetch(request Message) (Attrs, error) {
	replies, err := c.execute(request.encode(0, 0))
	if err != nil || len(replies) == 0 {
		return nil, err
	}
	return Decode(replies[0]).Attrs, nil
}

// FetchInto is Fetch for conntrack, which marks its one reply as the first of
// many, and sends no end. It never waits, since the reply is queued while the request is sent.
func (c *Conn) FetchInto(buffer []byte, request Message) (Attrs, error) {
	if err := c.send(request.encode(0, 0)); err != nil {
		return nil, err
	}
	raw, err := c.socket.SyscallConn()
	if err != nil {
		return nil, c.closeOnError(err)
	}
	var n int
	var readErr error
	err = raw.Control(func(fd uintptr) { n, readErr = unix.Read(int(fd), buffer) })
	if err = errors.Join(err, readErr); err != nil {
		return nil, c.closeOnError(err)
	}
	replies, err := syscall.ParseNetlinkMessage(buffer[:n])
	switch {
	case err != nil || len(replies) != 1 || len(replies[0].Data) < headerSize:
		return nil, c.closeOnError(syscall.EBADMSG)
	case replies[0].Header.Type == unix.NLMSG_ERROR:
		return nil, decodeErrno(replies[0].Data)
	}
	return replies[0].Data[headerSize:], nil
}
