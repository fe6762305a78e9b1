//go:build linux

package testbed

import (
	"context"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/netip"
	"os"
	"runtime"
	"sync"
	"sync/atomic"

	"golang.org/x/sys/unix"
)

// Host is a network namespace: a switch, a node, a pod or an outside machine.
type Host struct {
	Name string
	IP   Addrs
	Node *Node // where a pod runs; nil for other hosts

	bed        *Testbed
	cgroup     cgroup
	namespaces map[string]*os.File // by their names in /proc/PID/ns
	jobs       chan func()         // for the thread that lives in the host
	ports      atomic.Uint32       // counts the source ports handed out

	mu      sync.Mutex
	closers []io.Closer
}

// Family is an IP family, and an index into Addrs and Prefixes.
type Family int

// The families.
const (
	IPv4 Family = iota
	IPv6
)

// Families lists both families.
var Families = []Family{IPv4, IPv6}

func (f Family) String() string { return [...]string{"IPv4", "IPv6"}[f] }

// Addrs is an address in each family.
type Addrs [2]netip.Addr

// Prefixes is a prefix in each family.
type Prefixes [2]netip.Prefix

// String joins the prefixes in the format of kube-proxy's flags.
func (p Prefixes) String() string { return p[IPv4].String() + "," + p[IPv6].String() }

// Numbered returns the addresses that end in the same digits, such as 10.0.0.12 and fd00::12.
func (p Prefixes) Numbered(n int) Addrs {
	v4, v6 := p[IPv4].Addr().As4(), p[IPv6].Addr().As16()
	v4[3], v6[14], v6[15] = byte(n), byte(n/100), byte(n/10%10<<4|n%10)
	return Addrs{netip.AddrFrom4(v4), netip.AddrFrom16(v6)}
}

// MustPrefixes parses an IPv4 and an IPv6 prefix.
func MustPrefixes(v4, v6 string) Prefixes {
	return Prefixes{netip.MustParsePrefix(v4), netip.MustParsePrefix(v6)}
}

// newHost starts a host's thread, in the other namespaces of parent if there is
// one, and with new ones for the clone flags.
func (l *Testbed) newHost(name string, ip Addrs, parent *Host, flags int) (*Host, error) {
	h := &Host{Name: name, IP: ip, bed: l, namespaces: map[string]*os.File{}, jobs: make(chan func())}
	above := l.cgroup
	if parent != nil {
		above = parent.cgroup
	}
	var err error
	if h.cgroup, err = above.createChild(name); err != nil {
		return nil, err
	}
	startResult := make(chan error)
	runOnDedicatedThread(func() {
		err := runSteps(
			h.cgroup.join,
			parent.enterNamespaces,
			func() error { return os.NewSyscallError("unshare", unix.Unshare(unix.CLONE_NEWNET|flags)) },
			h.openNamespaces,
			enableLoopback,
			func() error { return Sysctl(hostSysctls) },
		)
		if startResult <- err; err == nil {
			h.runJobs()
		}
	})
	if err := <-startResult; err != nil {
		return nil, fmt.Errorf("creating host %s: %w", name, err)
	}
	l.hosts = append(l.hosts, h)
	return h, nil
}

func (h *Host) runJobs() {
	for {
		select {
		case job := <-h.jobs:
			job()
		case <-h.bed.closed:
			return
		}
	}
}

// runOnDedicatedThread starts f on a thread that ends with it.
func runOnDedicatedThread(f func()) {
	go func() {
		runtime.LockOSThread()
		if unix.Gettid() != unix.Getpid() {
			f()
			return
		}
		// The main thread cannot end, and /proc/self refers to it. Keep it locked until f has another thread.
		found := make(chan struct{})
		runOnDedicatedThread(func() { close(found); f() })
		<-found
		runtime.UnlockOSThread()
	}()
}

func (h *Host) openNamespaces() error {
	for _, name := range []string{"net", "mnt", "cgroup"} {
		file, err := os.Open("/proc/thread-self/ns/" + name)
		if err != nil {
			return err
		}
		h.namespaces[name] = file
		h.addCloser(file)
	}
	return nil
}

func (h *Host) enterNamespaces() error {
	if h == nil {
		return nil
	}
	dir, _ := unix.Getwd()
	// Threads that share a working directory cannot change their mount namespace.
	if err := unix.Unshare(unix.CLONE_FS); err != nil {
		return os.NewSyscallError("unshare", err)
	}
	for name, file := range h.namespaces {
		if name == "cgroup" && h.cgroup == "" {
			continue // still the machine's, which only root may enter
		}
		if err := unix.Setns(int(file.Fd()), 0); err != nil {
			return fmt.Errorf("entering the %s namespace of %s: %w", name, h.Name, err)
		}
	}
	_ = unix.Chdir(dir) // an unprivileged user may have started in a directory that it cannot enter
	return nil
}

// Do runs f inside the host, on a thread of its own. The sockets and processes
// that f creates belong to the host; those of goroutines that it starts do not.
func (h *Host) Do(f func() error) error {
	done := make(chan error)
	runOnDedicatedThread(func() { done <- runSteps(h.cgroup.join, h.enterNamespaces, f) })
	return <-done
}

// runInline is a cheaper Do, for functions that do not block.
func (h *Host) runInline(steps ...func() error) error {
	done := make(chan error)
	select {
	case h.jobs <- func() { done <- runSteps(steps...) }:
		if err := <-done; err != nil {
			return fmt.Errorf("%s: %w", h.Name, err)
		}
		return nil
	case <-h.bed.closed:
		return net.ErrClosed
	}
}

// DialContext connects from the host to a literal address.
func (h *Host) DialContext(ctx context.Context, network, address string) (conn net.Conn, err error) {
	err = h.Do(func() error {
		conn, err = new(net.Dialer).DialContext(ctx, network, address)
		return err
	})
	return conn, err
}

// Get makes an HTTP request from the host, and returns the status and the body.
func (h *Host) Get(url string) (status int, body string, err error) {
	client := http.Client{Timeout: DefaultTimeout, Transport: &http.Transport{DialContext: h.DialContext, DisableKeepAlives: true}}
	response, err := client.Get(url)
	if err != nil {
		return 0, "", err
	}
	defer response.Body.Close()
	text, err := io.ReadAll(response.Body)
	return response.StatusCode, string(text), err
}

// addCloser registers c to be closed with the testbed.
func (h *Host) addCloser(c io.Closer) {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.closers = append(h.closers, c)
}

func (h *Host) close() {
	h.mu.Lock()
	defer h.mu.Unlock()
	for _, c := range h.closers {
		_ = c.Close()
	}
}
