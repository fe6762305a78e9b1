//go:build linux

package ebpf

import (
	"context"
	"fmt"
	"net"
	"net/netip"
	"sync"
	"testing"
	"time"

	"sluice/internal/admin/api"
	"sluice/internal/linux/testbed"
	"sluice/test/framework/sandbox"
)

func (e *testEnv) sendAtInterval(interval time.Duration, count int, flows ...*flow) {
	e.Helper()
	for range count {
		time.Sleep(interval)
		for _, f := range flows {
			if reply, err := f.Request(timeout); err != nil || reply != f.expected {
				e.Fatalf("%s: got %q, %v; expected %q", f.name, reply, err, f.expected)
			}
		}
	}
}

func TestSlowFlowIsNotLearned(t *testing.T) {
	forEachPodNetwork(t, func(e *testEnv) {
		e.startSluice()
		var flows []*flow
		for _, addr := range e.remote.getClusterIPs() {
			flows = append(flows, e.openFlows(e.pod, testbed.To(testbed.UDP, addr, 80))...)
		}
		e.sendAtInterval(400*time.Millisecond, 7, flows...)
		e.waitForStatus(func(s *api.Status) bool {
			if cache := s.FlowCache; cache.Hits+cache.Misses > 0 || cache.Entries > 0 {
				e.Errorf("got %+v; expected no hit, miss or entry at 2.5 packets a second", *cache)
			}
			return true
		})
		e.expectCached(flows...)
	})
}

func TestModerateFlowIsCachedAmongSlowFlows(t *testing.T) {
	const interval, requestCount, command = 125 * time.Millisecond, 16, "nft list counter inet slow-path original"
	e := newEnv(t, testbed.NodeOptions{})
	e.startSluice()
	e.startSlowFlows()
	flows := e.openFlows(e.pod, testbed.To(testbed.UDP, e.remote.getClusterIPs()[testbed.IPv4], 80))
	e.waitUntil(func() error {
		before := e.readCounters(e.node.Host, command)[0]
		e.sendAtInterval(interval, requestCount, flows...)
		if count := e.readCounters(e.node.Host, command)[0] - before; count > requestCount/2 {
			return fmt.Errorf("netfilter saw %d of %d requests at intervals of %v", count, requestCount, interval)
		}
		return nil
	})
}

// startSlowFlows sends a packet a second on each of 100,000 flows until the test ends.
// The node drops them before conntrack, whose table all namespaces share.
func (e *testEnv) startSlowFlows() {
	const socketCount, portCount = 50, 2000
	destination := e.localBackend.IP[testbed.IPv4]
	e.runShell(e.node.Host, "nft 'add chain inet slow-path sink { type filter hook prerouting priority raw; }; add rule inet slow-path sink ip daddr %s drop'", destination)
	sockets := make([]*net.UDPConn, socketCount)
	for i := range sockets {
		sandbox.RequireNoError(e, e.pod.Do(func() (err error) {
			sockets[i], err = net.ListenUDP("udp4", nil)
			return err
		}))
		e.Cleanup(func() { _ = sockets[i].Close() })
	}
	ctx, cancel := context.WithTimeout(e.Context(), 2*testbed.DefaultTimeout)
	var sender sync.WaitGroup
	e.Cleanup(func() { cancel(); sender.Wait() })
	sender.Go(func() {
		ticks := time.Tick(time.Second / socketCount)
		for i := 0; ctx.Err() == nil; i++ {
			<-ticks
			for port := range uint16(portCount) {
				if _, err := sockets[i%socketCount].WriteToUDPAddrPort(nil, netip.AddrPortFrom(destination, 1+port)); err != nil {
					e.Errorf("sending on a slow flow: %v", err)
					return
				}
			}
		}
	})
}
