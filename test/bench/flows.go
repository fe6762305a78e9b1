//go:build linux

package main

import (
	"fmt"
	"net"
	"net/netip"
	"strconv"
	"strings"

	"sluice/internal/linux/testbed"
)

// addFlows fills the node's connection table with UDP flows of no Service. They go
// to the Services' own port on loopback addresses, which is the worst case for a sweep.
func (m controlPlaneBench) addFlows() error {
	if *flows == 0 {
		return nil
	}
	err := m.node.Do(func() error {
		if err := testbed.Sysctl(map[string]string{"net/netfilter/nf_conntrack_udp_timeout": "600"}); err != nil {
			return err
		}
		socket, err := net.ListenUDP("udp4", &net.UDPAddr{Port: 80})
		if err != nil {
			return err
		}
		defer socket.Close()
		for n := 2; n < *flows+2 && err == nil; n++ {
			_, err = socket.WriteToUDPAddrPort(nil, netip.AddrPortFrom(netip.AddrFrom4([4]byte{127, byte(n >> 16), byte(n >> 8), byte(n)}), 80))
		}
		return err
	})
	if err != nil {
		return err
	}
	return m.checkFlowCount()
}

// replaceFlows replaces the flows of addFlows with as many from a pod to the UDP Services, which the commands must list.
func (m controlPlaneBench) replaceFlows() error {
	if err := m.removeFlows(); err != nil || *flows == 0 || *services <= firstUDPService {
		return err
	}
	err := m.pod.Do(func() error {
		for sourcePort, sentCount := 1024, 0; sentCount < *flows; sourcePort++ {
			socket, err := net.ListenUDP("udp4", &net.UDPAddr{Port: sourcePort})
			for service := 0; service < *services && err == nil; service++ {
				if isUDP(service) {
					_, err = socket.WriteToUDPAddrPort([]byte{0}, netip.AddrPortFrom(clusterIP(service), 80))
					sentCount++
				}
			}
			if err != nil {
				return err
			}
			socket.Close()
		}
		return nil
	})
	if err != nil {
		return err
	}
	return m.checkFlowCount()
}

func (m controlPlaneBench) checkFlowCount() error {
	out, err := m.node.Run("conntrack", "--count")
	if count, _ := strconv.Atoi(strings.TrimSpace(out)); err == nil && count < *flows {
		err = fmt.Errorf("the connection table took only %d flows", count)
	}
	return err
}

// removeFlows makes room for the next proxy's: all namespaces share one table.
func (m controlPlaneBench) removeFlows() error {
	if *flows == 0 {
		return nil
	}
	_, err := m.node.Run("conntrack", "--flush")
	return err
}
