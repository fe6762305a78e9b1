//go:build linux

package nfnetlink

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"iter"
	"os"
	"syscall"
	"time"

	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"
)

const (
	// maxBufferedDump is how many bytes of replies Dump withholds from its visitor, so that it can start again.
	maxBufferedDump = 256 << 10
	maxDumpAttempts = 10
)

// ErrDumpInterrupted means that the objects changed during a dump, which may have skipped or repeated some.
var ErrDumpInterrupted = errors.New("netlink dump interrupted by a concurrent change")

// Dump calls visit with each reply. Visit must not use the Conn.
//
// An interrupted dump of up to maxBufferedDump bytes is repeated before visit sees any of it. A larger
// one is streamed, so that memory does not grow with it, and returns ErrDumpInterrupted after the last reply.
func (c *Conn) Dump(request Message, visit func(Message)) error {
	for attempt := 1; ; attempt++ {
		var buffered []Message
		byteCount := 0
		flush := func() {
			for _, reply := range buffered {
				visit(reply)
			}
			buffered = buffered[:0]
		}
		err := c.streamDump(request, func(reply Message) {
			buffered = append(buffered, reply)
			byteCount += len(reply.Attrs)
			if byteCount > maxBufferedDump {
				flush()
			}
		})
		if !errors.Is(err, ErrDumpInterrupted) || byteCount > maxBufferedDump || attempt == maxDumpAttempts {
			flush()
			return err
		}
	}
}

// streamDump calls visit with messages that it may keep.
func (c *Conn) streamDump(request Message, visit func(Message)) error {
	return c.readDump(context.Background(), request, bytes.Clone, visit)
}

// Scan is a dump that allocates nothing for a reply, and stops when ctx ends. A message is valid
// only until visit returns. An interrupted dump is not repeated.
func (c *Conn) Scan(ctx context.Context, request Message, visit func(Message)) error {
	return c.readDump(ctx, request, func(datagram []byte) []byte { return datagram }, visit)
}

// readDump parses the datagrams itself: the library hides the final
// NLMSG_DONE, which can be the only message with NLM_F_DUMP_INTR.
func (c *Conn) readDump(ctx context.Context, request Message, retain func([]byte) []byte, visit func(Message)) error {
	if err := c.send(request.encode(netlink.Dump, 0)); err != nil {
		return err
	}
	var interrupted error
	for buffer := make([]byte, datagramSize); ctx.Err() == nil; {
		if err := c.socket.SetReadDeadline(time.Now().Add(replyTimeout)); err != nil {
			return c.closeOnError(err)
		}
		datagram, err := ReadDatagram(c.socket, buffer)
		if err != nil {
			return c.closeOnError(fmt.Errorf("reading a netlink dump: %w", err))
		}
		for reply := range SplitDatagram(retain(datagram)) {
			if reply.Header.Flags&netlink.DumpInterrupted != 0 {
				interrupted = ErrDumpInterrupted
			}
			if reply.Header.Type == netlink.Done || reply.Header.Type == netlink.Error {
				if err := decodeErrno(reply.Data); err != nil {
					return err // no reply is left unread, and a new socket would have another PortID
				}
				return interrupted
			}
			visit(Decode(reply))
		}
	}
	return c.closeOnError(ctx.Err())
}

// ReadDatagram waits for one datagram, until the socket's read deadline, and returns the part of buffer that holds it.
func ReadDatagram(socket *netlink.Conn, buffer []byte) ([]byte, error) {
	raw, err := socket.SyscallConn()
	if err != nil {
		return nil, err
	}
	var length int
	var readErr error
	err = raw.Read(func(fd uintptr) bool {
		length, _, readErr = unix.Recvfrom(int(fd), buffer, unix.MSG_TRUNC)
		return !errors.Is(readErr, unix.EAGAIN)
	})
	switch {
	case err != nil:
		return nil, err
	case readErr != nil:
		return nil, os.NewSyscallError("recvfrom", readErr)
	case length > len(buffer):
		return nil, syscall.EMSGSIZE
	}
	return buffer[:length], nil
}

// SplitDatagram yields the messages of a datagram from the kernel, with their type and flags. They share its memory.
func SplitDatagram(datagram []byte) iter.Seq[netlink.Message] {
	return func(yield func(netlink.Message) bool) {
		for rest := datagram; len(rest) >= unix.NLMSG_HDRLEN; {
			length := int(binary.NativeEndian.Uint32(rest))
			header := netlink.Header{
				Type: netlink.HeaderType(binary.NativeEndian.Uint16(rest[4:])), Flags: netlink.HeaderFlags(binary.NativeEndian.Uint16(rest[6:])),
			}
			if length < unix.NLMSG_HDRLEN || length > len(rest) || !yield(netlink.Message{Header: header, Data: rest[unix.NLMSG_HDRLEN:length:length]}) {
				return
			}
			rest = rest[min(Align(length), len(rest)):]
		}
	}
}

// decodeErrno reads the payload of NLMSG_ERROR or NLMSG_DONE. It returns nil for success.
func decodeErrno(payload []byte) error {
	if len(payload) < 4 {
		return nil
	}
	if code := int32(binary.NativeEndian.Uint32(payload)); code < 0 {
		return syscall.Errno(-code)
	}
	return nil
}
