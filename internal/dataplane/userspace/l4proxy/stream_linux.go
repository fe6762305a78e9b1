package l4proxy

import (
	"bytes"
	"sync/atomic"

	"golang.org/x/sys/unix"
)

// copySize is the most that is copied at once. A read that fills it starts
// splicing, which costs more calls than copying but touches no data.
const copySize = 32 << 10

// streamSocket is one socket of a connection. Its events are edge-triggered, so it
// remembers them until a call finds them used up.
type streamSocket struct {
	fd                 int
	id                 token
	readable, writable bool
	// EOF or urgent data cuts a read short, which then does not show that the socket is empty.
	readUntilEAGAIN bool
	failed          bool
}

func (s *streamSocket) recordEvents(events uint32) {
	const special = unix.EPOLLRDHUP | unix.EPOLLHUP | unix.EPOLLERR | unix.EPOLLPRI
	s.readable = s.readable || events&(unix.EPOLLIN|special) != 0
	s.writable = s.writable || events&unix.EPOLLOUT != 0
	s.readUntilEAGAIN = s.readUntilEAGAIN || events&special != 0
	s.failed = s.failed || events&unix.EPOLLERR != 0
}

func (s *streamSocket) close(l *loop, reset bool) {
	if s.fd >= 0 {
		l.deleteHandler(s.id)
		closeStream(s.fd, reset)
		*s = streamSocket{fd: -1}
	}
}

// stream is one direction of a connection. It reads only when all that it read
// before has been written, which passes back-pressure on.
type stream struct {
	from, to *streamSocket
	pipes    *pipePool
	bytes    *atomic.Int64 // of all connections
	written  int64

	pending    []byte // read, but not yet written
	pipe       *pipe  // the same, when splicing
	pipedBytes int

	shouldSplice, sawEOF, forwardedEOF bool
}

// transferData moves what it can, and reports whether it stopped only to yield to other sockets.
func (s *stream) transferData(buffer []byte) (more bool) {
	for round := 0; s.flush() && s.from.readable && !s.sawEOF; round++ {
		if round >= maxOpsPerEvent && !s.from.failed {
			return true
		}
		if !s.shouldSplice || !s.fillPipe() {
			s.copy(buffer[:copySize])
		}
	}
	return false
}

// fillPipe leaves it to copy to find out why nothing came: splice also stops at urgent data.
func (s *stream) fillPipe() bool {
	s.pipe = s.pipes.get()
	if s.pipe == nil {
		return false
	}
	n, errno := splice(s.from.fd, s.pipe.in, pipeSize)
	if errno == 0 && n > 0 {
		s.pipedBytes, s.shouldSplice = n, n >= copySize/8
		return true
	}
	s.releasePipe()
	s.from.failed = s.from.failed || errno == unix.ECONNRESET || errno == unix.ETIMEDOUT // the error is given only once
	return false
}

func (s *stream) copy(buffer []byte) {
	n, errno := transfer(unix.SYS_RECVFROM, s.from.fd, buffer, 0)
	switch {
	case errno == unix.EINTR:
	case errno != 0:
		s.from.readable, s.from.failed = false, s.from.failed || errno != unix.EAGAIN
	case n == 0:
		s.sawEOF = true
	default:
		s.shouldSplice = n == len(buffer)
		s.from.readable = s.shouldSplice || s.from.readUntilEAGAIN
		s.pending = buffer[:n]
		if !s.flush() {
			s.pending = bytes.Clone(s.pending)
		}
	}
}

// flush reports whether nothing is left to write.
func (s *stream) flush() bool {
	for len(s.pending) > 0 && s.to.writable {
		s.pending = s.pending[s.recordWrite(transfer(unix.SYS_SENDTO, s.to.fd, s.pending, unix.MSG_NOSIGNAL)):]
	}
	for s.pipedBytes > 0 && s.to.writable {
		s.pipedBytes -= s.recordWrite(splice(s.pipe.out, s.to.fd, s.pipedBytes))
	}
	if len(s.pending) > 0 || s.pipedBytes > 0 {
		return false
	}
	s.pending = nil
	s.releasePipe()
	return true
}

func (s *stream) recordWrite(n int, errno unix.Errno) int {
	switch errno {
	case 0:
		s.bytes.Add(int64(n))
		s.written += int64(n)
		return n
	case unix.EINTR:
	case unix.EAGAIN:
		s.to.writable = false
	default:
		// What the peer sent before its reset is still to be read.
		s.to.writable, s.to.failed, s.to.readable, s.to.readUntilEAGAIN = false, true, true, true
	}
	return 0
}

func (s *stream) releasePipe() {
	if s.pipe != nil {
		s.pipes.put(s.pipe, s.pipedBytes == 0)
		s.pipe = nil
	}
}

// forwardEOF forwards a half-close.
func (s *stream) forwardEOF() {
	if s.sawEOF && !s.forwardedEOF {
		s.forwardedEOF = true
		closeWrite(s.to.fd)
	}
}
