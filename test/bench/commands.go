//go:build linux

package main

import (
	"errors"
	"syscall"
	"time"

	"sluice/internal/linux/testbed"
	"sluice/test/framework/sluicebin"
)

const commandRuns, firstUDPService = 7, 5

// measureCommands times what operators run, from the program's start to its end.
func (m controlPlaneBench) measureCommands() error {
	if !*commands || m.proxy.Path != sluicebin.Path() {
		return nil
	}
	if err := errors.Join(m.replaceFlows(), m.touchServices()); err != nil {
		return err
	}
	run := func(args ...string) func() error {
		return func() error { _, err := m.node.Run(m.proxy.Path, args...); return err }
	}
	for _, c := range []struct {
		name string
		run  func() error
	}{
		{"status", run("status")},
		{"get services", run("get", "services")},
		{"get endpoints", run("get", "endpoints")},
		{"get endpoints -o json", run("get", "endpoints", "-o", "json")},
		{"get endpoints -o yaml", run("get", "endpoints", "-o", "yaml")},
		{"get services -o yaml", run("get", "services", "-o", "yaml")},
		{"explain", run("explain", "default/"+getServiceName(watched))},
		{"explain --watch=0", run("explain", getServiceName(watched), "--watch=0")},
		{"explain --probe", run("explain", getServiceName(watched), "--probe")},
		{"explain, of a UDP Service", run("explain", getServiceName(firstUDPService))},
		{"explain, of a pod's IP", run("explain", m.blue.IP[testbed.IPv4].String())},
		{"get connections", run("get", "connections")},
		{"get connections, of one Service", run("get", "connections", getServiceName(firstUDPService))},
		{"get connections --by client", run("get", "connections", "--by=client")},
		{"get connections --by backend", run("get", "connections", "--by=backend")},
		{"verify", run("verify")},
		{"top, two readings 100 ms apart", run("top", "--interval=100ms")},
		{"top --by client, likewise", run("top", "--interval=100ms", "--by=client")},
		{"a scrape of /metrics", func() error { _, _, err := m.node.Get("http://127.0.0.1:10249/metrics"); return err }},
	} {
		times := make([]float64, commandRuns)
		for i := range times {
			begin := time.Now()
			if err := c.run(); err != nil {
				return err
			}
			times[i] = toMilliseconds(time.Since(begin))
		}
		m.record(c.name+", ms", computeMedian(times))
	}
	return nil
}

// touchServices gives every TCP Service a counter to read.
func (m controlPlaneBench) touchServices() (err error) {
	for service := range *services {
		if !isUDP(service) {
			_, failure := m.pod.Request(testbed.To(testbed.TCP, clusterIP(service), 80), time.Second)
			err = errors.Join(err, failure)
		}
	}
	return err
}

func toMilliseconds(d time.Duration) float64 { return d.Seconds() * 1000 }

// measureRelist restarts the API server, which then no longer knows the resource versions of the proxy's watches.
func (m controlPlaneBench) measureRelist() error {
	if !*commands {
		return nil
	}
	before, err := m.process.CPU()
	if err := errors.Join(err, m.process.Signal(syscall.SIGSTOP), m.setEndpoints(watched, m.red.IP[testbed.IPv4])); err != nil {
		return err
	}
	m.api.Kill()
	err = errors.Join(m.setEndpointsAfterRestart(), m.process.Signal(syscall.SIGCONT), m.waitForBackend(watched, m.blue, 10*time.Millisecond))
	time.Sleep(5 * time.Second) // for the other resources
	after, cpuErr := m.process.CPU()
	m.record("full re-list CPU, s", (after - before).Seconds())
	m.record("peak memory after it, MiB", readMemoryMiB(m.process.PID(), "VmHWM"))
	return errors.Join(err, cpuErr)
}

func (m controlPlaneBench) setEndpointsAfterRestart() error {
	if err := m.api.Restart(); err != nil {
		return err
	}
	return m.setEndpoints(watched, m.blue.IP[testbed.IPv4])
}
