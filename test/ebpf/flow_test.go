//go:build linux

package ebpf

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"regexp"
	"strconv"
	"time"

	"sluice/internal/linux/testbed"
	"sluice/test/framework/sandbox"
)

const (
	// burstSize is a number of requests well above the packet count at which TCP connections are cached.
	burstSize = 50
	// maxCacheAge is how long a cached flow may ignore a change.
	maxCacheAge = 2 * time.Second
)

// flow is an open socket, with the reply that netfilter's translation gave it.
type flow struct {
	*testbed.Conn
	name     string
	target   testbed.Target
	expected testbed.Reply
}

func (e *testEnv) openFlows(client *testbed.Host, targets ...testbed.Target) (flows []*flow) {
	e.Helper()
	for _, target := range targets {
		conn, err := client.Dial(target, timeout)
		sandbox.RequireNoError(e, err)
		e.Cleanup(func() { _ = conn.Close() })
		reply, err := conn.Request(timeout)
		sandbox.RequireNoError(e, err)
		flows = append(flows, &flow{conn, fmt.Sprint(client.Name, " to ", target), target, reply})
	}
	return flows
}

func (e *testEnv) sendBurst(flows ...*flow) {
	e.Helper()
	for _, f := range flows {
		for range burstSize {
			if reply, err := f.Request(timeout); err != nil || reply != f.expected {
				e.Fatalf("%s: got %q, %v; expected %q", f.name, reply, err, f.expected)
			}
		}
	}
}

var packetCountPattern = regexp.MustCompile(`packets (\d+)`)

func (e *testEnv) readCounters(host *testbed.Host, command string) (counts []int) {
	e.Helper()
	for _, match := range packetCountPattern.FindAllStringSubmatch(e.runShell(host, "%s", command), -1) {
		counts = append(counts, sandbox.Must(strconv.Atoi(match[1])))
	}
	return counts
}

// countSlowPath returns how many requests and replies of one burst passed the node's FORWARD hook.
func (e *testEnv) countSlowPath(f *flow) (requestCount, replyCount int) {
	e.Helper()
	const command = "nft list counters table inet slow-path"
	before := e.readCounters(e.node.Host, command)
	e.sendBurst(f)
	after := e.readCounters(e.node.Host, command)
	return after[0] - before[0], after[1] - before[1]
}

// expectPaths waits until the cache takes most requests, or else none, and likewise for replies.
func (e *testEnv) expectPaths(requestsCached, repliesCached bool, flows ...*flow) {
	e.Helper()
	matches := func(slowPathCount int, cached bool) bool {
		return cached && slowPathCount < burstSize/4 || !cached && slowPathCount >= burstSize
	}
	for _, f := range flows {
		e.sendBurst(f)
		e.waitUntil(func() error {
			if requestCount, replyCount := e.countSlowPath(f); !matches(requestCount, requestsCached) || !matches(replyCount, repliesCached) {
				return fmt.Errorf("%s: netfilter saw %d of %d requests and %d replies; expected cached: %t and %t",
					f.name, requestCount, burstSize, replyCount, requestsCached, repliesCached)
			}
			return nil
		})
	}
}

func (e *testEnv) expectCached(flows ...*flow) {
	e.Helper()
	e.expectPaths(true, true, flows...)
}

func (e *testEnv) expectUncached(flows ...*flow) {
	e.Helper()
	e.expectPaths(false, false, flows...)
}

// serveEcho starts TCP and UDP echo servers on echoPort.
func (e *testEnv) serveEcho(host *testbed.Host) {
	listener := e.listenTCP(host)
	var datagrams net.PacketConn
	sandbox.RequireNoError(e, host.Do(func() (err error) {
		datagrams, err = net.ListenPacket("udp", fmt.Sprint(":", echoPort))
		return err
	}))
	e.Cleanup(func() { _ = datagrams.Close() })
	go func() {
		for conn, err := listener.Accept(); err == nil; conn, err = listener.Accept() {
			go func() { _, _ = io.Copy(conn, conn); _ = conn.Close() }()
		}
	}()
	go func() {
		buffer := make([]byte, 1<<16)
		for size, from, err := datagrams.ReadFrom(buffer); err == nil; size, from, err = datagrams.ReadFrom(buffer) {
			_, _ = datagrams.WriteTo(buffer[:size], from)
		}
	}()
}

func (e *testEnv) listenTCP(host *testbed.Host) (listener net.Listener) {
	sandbox.RequireNoError(e, host.Do(func() (err error) {
		listener, err = (&net.ListenConfig{KeepAlive: -1}).Listen(e.Context(), "tcp", fmt.Sprint(":", echoPort))
		return err
	}))
	e.Cleanup(func() { _ = listener.Close() })
	return listener
}

// dial connects to the Service port of the echo servers.
func (e *testEnv) dial(client *testbed.Host, network string, addr netip.Addr) net.Conn {
	e.Helper()
	const port = 81
	conn, err := client.DialContext(e.Context(), network, netip.AddrPortFrom(addr, port).String())
	sandbox.RequireNoError(e, err)
	e.Cleanup(func() { _ = conn.Close() })
	return conn
}

func checkEcho(conn net.Conn, size int, timeout time.Duration) error {
	sent, received := bytes.Repeat([]byte("0123456789"), size/10), make([]byte, size)
	_ = conn.SetDeadline(time.Now().Add(timeout)) // it fails only on a closed socket
	go conn.Write(sent)                           //nolint:errcheck // the read shows a failure
	if _, err := io.ReadFull(conn, received); err != nil || !bytes.Equal(received, sent) {
		return errors.Join(fmt.Errorf("%d bytes to %s were not echoed", size, conn.RemoteAddr()), err)
	}
	return nil
}
