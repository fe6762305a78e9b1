package l4proxy

import (
	"sync"

	"golang.org/x/sys/unix"
)

// Together these stay within the 64 MiB of pipes that an unprivileged user may have.
const (
	pipeSize     = 256 << 10
	maxPipes     = 128
	maxIdlePipes = 16
)

type pipe struct{ out, in int }

// pipePool provides pipes to streams while they have data in flight.
type pipePool struct {
	mu        sync.Mutex
	idle      []*pipe
	openCount int
}

// get returns nil if no pipe is available.
func (p *pipePool) get() *pipe {
	p.mu.Lock()
	defer p.mu.Unlock()
	if last := len(p.idle) - 1; last >= 0 {
		taken := p.idle[last]
		p.idle = p.idle[:last]
		return taken
	}
	var fds [2]int
	if p.openCount >= maxPipes || unix.Pipe2(fds[:], unix.O_NONBLOCK|unix.O_CLOEXEC) != nil {
		return nil
	}
	p.openCount++
	_, _ = unix.FcntlInt(uintptr(fds[0]), unix.F_SETPIPE_SZ, pipeSize) // a smaller pipe is only slower
	return &pipe{fds[0], fds[1]}
}

func (p *pipePool) put(taken *pipe, empty bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if empty && len(p.idle) < maxIdlePipes {
		p.idle = append(p.idle, taken)
		return
	}
	p.openCount--
	unix.Close(taken.out)
	unix.Close(taken.in)
}

func (p *pipePool) close() {
	for len(p.idle) > 0 {
		p.put(p.get(), false)
	}
}
