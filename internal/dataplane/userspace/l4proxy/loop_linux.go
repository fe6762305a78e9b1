package l4proxy

import (
	"errors"
	"maps"
	"os"
	"runtime"
	"slices"
	"sync"
	"sync/atomic"
	"unsafe"

	"golang.org/x/sys/unix"
)

// epoll is the engine for Linux.
type epoll struct {
	loops           []*loop
	roundRobinIndex atomic.Uint32
	stopFD          int // an eventfd that every loop watches
	pipes           pipePool
	running         sync.WaitGroup
	addedProcs      int // added to GOMAXPROCS
}

const (
	// rawWaitMillis is how long a loop waits for events before it tells the Go scheduler.
	rawWaitMillis = 8
	// busyEventCount is the number of events in one wait at which a loop counts as busy.
	busyEventCount = 4
)

var procsMu sync.Mutex

func addProcs(n int) {
	procsMu.Lock()
	defer procsMu.Unlock()
	runtime.GOMAXPROCS(runtime.GOMAXPROCS(0) + n)
}

// handler receives its sockets' events, on their loop's goroutine.
type handler interface {
	handleEvents(l *loop, id token, events uint32)
}

// token identifies a socket in events. A descriptor would not do, since it may
// be closed and reused while an event for it is under way.
type token uint64

const stopToken token = 0

type loop struct {
	fd          int
	buffer      []byte // for whichever handler is running
	control     [128]byte
	usesRawWait bool
	eventCount  int // returned by the latest wait

	mu        sync.Mutex
	handlers  map[token]handler
	lastToken token
}

func newEngine(singleLoop bool) (engine, error) {
	stop, err := unix.Eventfd(0, unix.EFD_CLOEXEC)
	if err != nil {
		return nil, os.NewSyscallError("eventfd", err)
	}
	e := &epoll{stopFD: stop}
	if !singleLoop {
		e.addedProcs = runtime.GOMAXPROCS(0)
		addProcs(e.addedProcs) // a loop in a raw wait keeps its processor from other goroutines
	}
	for range max(e.addedProcs, 1) {
		l := &loop{usesRawWait: !singleLoop, buffer: make([]byte, maxDatagram), handlers: map[token]handler{}}
		l.fd, err = unix.EpollCreate1(unix.EPOLL_CLOEXEC)
		if err == nil {
			e.loops = append(e.loops, l)
			err = l.ctl(unix.EPOLL_CTL_ADD, stop, stopToken, unix.EPOLLIN)
		}
		if err != nil {
			e.close()
			return nil, os.NewSyscallError("epoll", err)
		}
		e.running.Go(l.run)
	}
	return e, nil
}

func (e *epoll) nextLoop() *loop { return e.loops[e.roundRobinIndex.Add(1)%uint32(len(e.loops))] }

func (e *epoll) close() {
	_, _ = unix.Write(e.stopFD, []byte{1, 0, 0, 0, 0, 0, 0, 1}) // any count but 0 and all ones is accepted
	e.running.Wait()
	for _, l := range e.loops {
		for _, h := range slices.Collect(maps.Values(l.handlers)) {
			if c, ok := h.(*connection); ok {
				c.close(ErrShutdown)
			}
		}
		unix.Close(l.fd)
	}
	e.pipes.close()
	unix.Close(e.stopFD)
	if e.addedProcs > 0 {
		addProcs(-e.addedProcs)
	}
}

// wait first blocks in a raw system call, which bypasses the Go scheduler. Notified of each
// short wait, it would keep waking threads to take the processor over, and give it back.
func (l *loop) wait(events []unix.EpollEvent) (int, error) {
	if l.usesRawWait {
		n, _, errno := unix.RawSyscall6(unix.SYS_EPOLL_PWAIT,
			uintptr(l.fd), uintptr(unsafe.Pointer(&events[0])), uintptr(len(events)), rawWaitMillis, 0, 0)
		if errno != 0 {
			return 0, errno
		} else if n > 0 {
			return int(n), nil
		}
	}
	return unix.EpollWait(l.fd, events, -1)
}

func (l *loop) run() {
	events := make([]unix.EpollEvent, 128)
	for {
		n, err := l.wait(events)
		if errors.Is(err, unix.EINTR) {
			continue
		} else if err != nil {
			panic(os.NewSyscallError("epoll_wait", err)) // only a wrong argument causes it
		}
		l.eventCount = n
		for _, event := range events[:n] {
			id := token(uint32(event.Fd)) | token(uint32(event.Pad))<<32
			if id == stopToken {
				return
			}
			l.mu.Lock()
			h := l.handlers[id]
			l.mu.Unlock()
			if h != nil {
				h.handleEvents(l, id, event.Events)
			}
		}
	}
}

func (l *loop) ctl(op, fd int, id token, events uint32) error {
	return unix.EpollCtl(l.fd, op, fd, &unix.EpollEvent{Events: events, Fd: int32(id), Pad: int32(id >> 32)})
}

// watch may be called from any goroutine. Events can come before it returns.
func (l *loop) watch(fd int, events uint32, h handler) (token, error) {
	l.mu.Lock()
	l.lastToken++
	id := l.lastToken
	l.handlers[id] = h
	l.mu.Unlock()
	err := l.ctl(unix.EPOLL_CTL_ADD, fd, id, events)
	if err != nil {
		l.deleteHandler(id)
	}
	return id, os.NewSyscallError("epoll_ctl", err)
}

func (l *loop) unwatch(fd int, id token) {
	l.deleteHandler(id)
	_ = l.ctl(unix.EPOLL_CTL_DEL, fd, id, 0) // it is there, so this cannot fail
}

// deleteHandler is enough for a socket that is about to be closed.
func (l *loop) deleteHandler(id token) {
	l.mu.Lock()
	delete(l.handlers, id)
	l.mu.Unlock()
}

// watchedSocket is a level-triggered socket that any goroutine may use or close.
type watchedSocket struct {
	mu   sync.Mutex
	fd   int // -1 once closed, which fails every call
	loop *loop
	id   token
}

// start takes over fd, even if it fails.
func (w *watchedSocket) start(l *loop, fd int, h handler) (err error) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.fd, w.loop = fd, l
	w.id, err = l.watch(fd, unix.EPOLLIN, h)
	if err != nil {
		unix.Close(fd)
	}
	return err
}

func (w *watchedSocket) Close() error {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.loop.deleteHandler(w.id)
	fd := w.fd
	w.fd = -1
	return unix.Close(fd)
}
