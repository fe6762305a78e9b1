//go:build linux

package main

import (
	"errors"
	"fmt"
	"net/netip"
	"os"
	"regexp"
	"strings"
	"time"
)

const stressChangeCount = 3

// stressInput is what one tenant can create to make every node's work grow faster than the objects do.
type stressInput struct {
	name     string
	baseSize int // measured, and ten times that
	// build returns all manifests but the first Service's changing slice.
	build func(size int) []string
	// countPorts and endpointCount give the size of the changing slice, which gains one endpoint with each change.
	countPorts    func(size int) int
	endpointCount int
}

func onePort(int) int { return 1 }

var stressInputs = []stressInput{
	{name: "ports", baseSize: 1000, countPorts: func(size int) int { return size }, build: func(size int) []string {
		documents := []string{buildService(0, size, "", "")}
		for i := range 30 {
			documents = append(documents, sliceJSON(fmt.Sprint("empty-", i), getServiceName(0), formatPorts(size), nil, plainEndpoint))
		}
		return documents
	}},
	{name: "affinity-timeouts", baseSize: 400, countPorts: onePort, endpointCount: 2, build: func(size int) (documents []string) {
		for i := range size {
			affinity := fmt.Sprintf(`,"sessionAffinity":"ClientIP","sessionAffinityConfig":{"clientIP":{"timeoutSeconds":%d}}`, 100+i)
			documents = append(documents, buildService(i, 1, affinity, ""), buildSlice(i, "static", 1, 2))
		}
		return documents
	}},
	{name: "external-ips", baseSize: 40, countPorts: func(int) int { return 250 }, endpointCount: 20, build: func(size int) []string {
		return []string{buildService(0, 250, `,"externalIPs":[`+formatAddrs("%q", size)+"]", "")}
	}},
	{name: "external-ips-with-affinity", baseSize: 40, countPorts: func(int) int { return 250 }, build: func(size int) []string {
		return []string{buildService(0, 250, `,"sessionAffinity":"ClientIP","externalIPs":[`+formatAddrs("%q", size)+"]", "")}
	}},
	{name: "load-balancer-ips", baseSize: 160, countPorts: onePort, endpointCount: 20, build: func(size int) []string {
		return []string{
			`{"apiVersion":"v1","kind":"Node","metadata":{"name":"node"},"status":{"addresses":[{"type":"InternalIP","address":"192.0.2.11"}]}}`,
			buildService(0, 1, `,"type":"LoadBalancer","allocateLoadBalancerNodePorts":false,"loadBalancerSourceRanges":["192.0.2.0/24"]`,
				`"loadBalancer":{"ingress":[`+formatAddrs(`{"ip":%q}`, size)+"]}"),
		}
	}},
	{name: "conflicts", baseSize: 100, countPorts: onePort, endpointCount: 2, build: func(size int) (documents []string) {
		for i := range size {
			documents = append(documents, buildService(i, 1, `,"externalIPs":[`+formatAddrs("%q", 100)+"]", ""))
		}
		return documents
	}},
	{name: "ports-times-endpoints", baseSize: 100, countPorts: func(size int) int { return size }, endpointCount: 900, build: func(size int) []string {
		return []string{buildService(0, size, "", "")}
	}},
}

func formatList(count int, formatItem func(int) string) string {
	items := make([]string, count)
	for i := range items {
		items[i] = formatItem(i)
	}
	return strings.Join(items, ",")
}

func formatPorts(count int) string {
	return formatList(count, func(i int) string { return fmt.Sprintf(`{"name":"p%d","port":%d}`, i, 100+i) })
}

// formatAddrs returns addresses that are not adjacent, so that no data plane can merge them.
func formatAddrs(format string, count int) string {
	return formatList(count, func(i int) string {
		return fmt.Sprintf(format, netip.AddrFrom4([4]byte{198, 18, byte(i >> 7), byte(i << 1)}))
	})
}

func buildService(index, portCount int, spec, status string) string {
	return serviceJSON(getServiceName(index), fmt.Sprintf(`"clusterIP":%q,"ports":[%s]%s`, clusterIP(index), formatPorts(portCount), spec), status)
}

func buildSlice(index int, suffix string, portCount, endpointCount int) string {
	addrs := make([]netip.Addr, endpointCount)
	for i := range addrs {
		addrs[i] = podAddr(1 + i)
	}
	return sliceJSON(getServiceName(index)+"-"+suffix, getServiceName(index), formatPorts(portCount), addrs, plainEndpoint)
}

func runStress(pattern string, names []string) error {
	selected, err := regexp.Compile(pattern)
	if err != nil {
		return err
	}
	results := newTable("start CPU s / CPU s per change / explain s / peak MiB / log lines", names)
	for _, scale := range []int{1, 10} {
		addRow := func(name string, baseSize int, measure func(*standalone, int) (string, error)) {
			row := fmt.Sprint(name, "-", baseSize*scale)
			if !selected.MatchString(row) {
				return
			}
			err = errors.Join(err, forEachStandalone(names, func(s *standalone, column string) error {
				figures, err := measure(s, baseSize*scale)
				fmt.Fprintln(os.Stderr, row, column, figures)
				results.set(row, column, figures)
				return err
			}))
		}
		for _, input := range stressInputs {
			addRow(input.name, input.baseSize, input.measure)
		}
		addRow("empty-ports", 200_000, measureRefusal)
	}
	return errors.Join(err, results.write(os.Stdout))
}

func (input stressInput) measure(s *standalone, size int) (figures string, err error) {
	writeSlice := func(step int) error {
		return s.writeManifest("changing", buildSlice(0, "changing", input.countPorts(size), input.endpointCount+step))
	}
	if err := errors.Join(s.writeManifest("static", input.build(size)...), writeSlice(0), s.start()); err != nil {
		return "", err
	}
	memory := watchMemory(s.process.PID())
	defer memory.stop()
	var cpuSeconds []float64
	var lastCPU time.Duration
	for step := range 1 + stressChangeCount {
		if step > 0 {
			err = writeSlice(step)
		}
		if err == nil {
			err = waitForIdle(s)
		}
		cpu, cpuErr := s.process.CPU()
		if err = errors.Join(err, cpuErr); err != nil {
			return "", err
		}
		cpuSeconds, lastCPU = append(cpuSeconds, (cpu-lastCPU).Seconds()), cpu
	}
	peak, begin := memory.stop(), time.Now()
	if _, err := s.node.Run("sh", "-c", `"$0" explain "$1" >/dev/null`, s.proxy.Path, "default/"+getServiceName(0)); err != nil {
		return "", err
	}
	return fmt.Sprintf("%.2f / %.2f / %.2f / %.0f / %d", cpuSeconds[0], computeMedian(cpuSeconds[1:]), time.Since(begin).Seconds(),
		peak, strings.Count(s.process.Log(), "\n")), s.process.Stop()
}

// waitForIdle waits until the process has used almost no CPU for a second. It does not wait
// for a change of the plan, since an endpoint outside a limited Service's subset causes none.
func waitForIdle(s *standalone) error {
	const idleCPU = 10 * time.Millisecond
	previous := -idleCPU
	for begin := time.Now(); time.Since(begin) < *waitTimeout; {
		time.Sleep(time.Second)
		cpu, err := s.process.CPU()
		if err = errors.Join(err, s.process.Alive()); err != nil || cpu-previous < idleCPU {
			return err
		}
		previous = cpu
	}
	return fmt.Errorf("still busy after %s:\n%s", *waitTimeout, s.process.Log())
}

// measureRefusal reports the CPU time and peak memory of refusing a Service with portCount empty ports.
func measureRefusal(s *standalone, portCount int) (figures string, err error) {
	ports := formatList(portCount, func(int) string { return "{}" })
	if err := errors.Join(s.writeManifest("invalid", serviceJSON(getServiceName(0), `"ports":[`+ports+"]", "")), s.start()); err != nil {
		return "", err
	}
	memory := watchMemory(s.process.PID())
	exitErr, peak := s.process.Wait(), memory.stop()
	if exitErr == nil {
		return "", errors.New("the manifest was accepted")
	}
	cpu, err := s.process.CPU()
	return fmt.Sprintf("%.2f / - / - / %.0f / %d", cpu.Seconds(), peak, strings.Count(s.process.Log(), "\n")), err
}
