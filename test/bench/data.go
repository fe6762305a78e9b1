//go:build linux

package main

import (
	"fmt"
	"math/rand/v2"
	"net/netip"
	"slices"
	"syscall"
	"time"

	"sluice/internal/linux/testbed"
)

// path is one figure of the data path.
type path struct {
	figure           string
	protocol         testbed.Protocol
	outside, isRange bool
	batch            int // operations in a round: so few that most rounds meet no interrupt
}

var paths = []path{
	{figure: "pod to ClusterIP, connection", protocol: testbed.TCP, batch: 1},
	{figure: "pod to ClusterIP, UDP round trip", protocol: testbed.UDP, batch: 5},
	{figure: "pod to a port range, connection", protocol: testbed.TCP, isRange: true, batch: 1},
	{figure: "outside to NodePort, connection", protocol: testbed.TCP, outside: true, batch: 1},
	{figure: "outside to NodePort, UDP round trip", protocol: testbed.UDP, outside: true, batch: 5},
}

// measureData reports the time that each proxy adds to the baseline: the same
// work, sent to the backend's own address through a node with no proxy. The differences
// are a few per cent, so each round times all in a random order and is compared within itself.
func (w *testEnv) measureData(proxiesUnderTest []*proxyUnderTest, results *table) error {
	for _, c := range proxiesUnderTest { // ebpf mode's programs stop caching when their agent is stopped
		if err := c.process.Signal(syscall.SIGCONT); err != nil {
			return err
		}
	}
	allProxies := append(slices.Clone(proxiesUnderTest), w.baseline)
	for _, p := range paths {
		times := map[*proxyUnderTest][]float64{}
		for range *rounds {
			for _, i := range rand.Perm(len(allProxies)) {
				each, err := w.timeRound(allProxies[i], p)
				if err != nil {
					return fmt.Errorf("%s, %s: %w", allProxies[i].name, p.figure, err)
				}
				times[allProxies[i]] = append(times[allProxies[i]], float64(each)/float64(time.Microsecond))
			}
		}
		figure := fmt.Sprintf("%s, µs over %.2f", p.figure, computeMedian(times[w.baseline]))
		for _, c := range proxiesUnderTest {
			added := times[c]
			for round := range added {
				added[round] -= times[w.baseline][round]
			}
			low, high := computeMedianInterval(added)
			results.set(figure, c.name, fmt.Sprintf("%+.2f (%.2f to %.2f)", computeMedian(added), low, high))
		}
	}
	return nil
}

func (w *testEnv) timeRound(c *proxyUnderTest, p path) (time.Duration, error) {
	from, to := c.pod, netip.AddrPortFrom(clusterIP(timed), 80)
	if p.isRange {
		to = netip.AddrPortFrom(clusterIP(timedRange), timedPort)
	}
	if p.outside {
		from, to = c.externalClient, netip.AddrPortFrom(c.node.IP[testbed.IPv4], timedNodePort)
	}
	if c == w.baseline {
		to = netip.AddrPortFrom(w.blue.IP[testbed.IPv4], timedPort)
	}
	return timeExchanges(from, w.blue, p.protocol, to, p.batch)
}
