//go:build linux

package main

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"net/netip"
	"slices"
	"syscall"
	"time"

	"sluice/internal/linux/testbed"
)

// controlPlaneBench measures how one proxy follows the API server. Every time ends with a real request getting the right answer.
type controlPlaneBench struct {
	*testEnv
	*proxyUnderTest
	record func(figure string, value float64)
}

func (w *testEnv) newControlPlaneBench(c *proxyUnderTest, results *table) controlPlaneBench {
	return controlPlaneBench{w, c, func(figure string, value float64) { results.setNumber(figure, c.name, value) }}
}

func (w *testEnv) measureControl(c *proxyUnderTest, results *table) error {
	m := w.newControlPlaneBench(c, results)
	err := m.measureRun()
	if err == nil && *changes > 0 {
		err = m.measureRestart()
	}
	if err == nil && *storm > 0 {
		err = m.measureStorm()
	}
	if c.process == nil {
		return err
	}
	if err != nil {
		c.process.Kill()
		return err
	}
	return c.process.Signal(syscall.SIGSTOP) // its rules stay, and it takes nothing from the next
}

func (m controlPlaneBench) start() (err error) {
	m.process, err = m.node.StartProxy(m.proxy)
	return err
}

func (m controlPlaneBench) measureRun() error {
	if err := m.setEndpoints(watched, m.blue.IP[testbed.IPv4]); err != nil {
		return err
	}
	kernelMemory, begin := readKernelMemoryMiB(), time.Now()
	if err := m.start(); err != nil {
		return err
	}
	memory := watchMemory(m.process.PID())
	defer memory.stop()
	if err := m.waitForSample(); err != nil {
		return err
	}
	m.record("cold start, s", time.Since(begin).Seconds())
	cpu, err := m.process.CPU()
	m.record("cold start CPU, s", cpu.Seconds())
	if err := errors.Join(err, m.addFlows()); err != nil || *changes == 0 {
		return err
	}
	if err := m.measureChanges(); err != nil {
		return err
	}
	m.record("kernel memory, MiB", readKernelMemoryMiB()-kernelMemory)
	if err := m.measureChurn("CPU per change, ms", *churn, m); err != nil {
		return err
	}
	m.record("peak memory, MiB", memory.stop())
	m.record("settled memory, MiB", readMemoryMiB(m.process.PID(), "VmRSS"))
	return errors.Join(m.measureCommands(), m.measureRelist(), m.removeFlows())
}

// waitForBackend polls a Service until a backend answers. It pauses for a fiftieth of the time so far, and at least for pause.
func (m controlPlaneBench) waitForBackend(service int, backend *testbed.Host, pause time.Duration) error {
	begin := time.Now()
	for time.Since(begin) < *waitTimeout {
		if reply, _ := m.pod.Request(testbed.To(testbed.TCP, clusterIP(service), 80), requestTimeout(begin)); reply.Server == backend.Name {
			return nil
		}
		if err := m.process.Alive(); err != nil {
			return fmt.Errorf("%w:\n%s", err, m.process.Log())
		}
		time.Sleep(max(pause, time.Since(begin)/50))
	}
	return fmt.Errorf("%s did not answer for %s within %s", backend.Name, getServiceName(service), *waitTimeout)
}

// requestTimeout is short, since a request from before the rules is lost, but grows to allow for emulation.
func requestTimeout(begin time.Time) time.Duration {
	return max(*timeout, time.Since(begin)/50)
}

func (m controlPlaneBench) waitForSample() error {
	sample := slices.DeleteFunc(rand.Perm(*services), isUDP)
	for _, service := range append(sample[:min(len(sample), 50)], watched) {
		if err := m.waitForBackend(service, m.blue, 0); err != nil {
			return err
		}
	}
	return nil
}

// measureChanges times each from the moment that the API server announces it: no proxy can know sooner.
func (m controlPlaneBench) measureChanges() error {
	announced, stop, err := m.watchSlice(watched)
	if err != nil {
		return err
	}
	defer stop()
	time.Sleep(time.Second)
	times := make([]float64, *changes)
	for i := range times {
		// Each change alters the number of endpoints too.
		backend, addrs := m.red, []netip.Addr{m.red.IP[testbed.IPv4]}
		if i%2 == 1 {
			backend, addrs = m.blue, bulkEndpoints(0, 1)
		}
		time.Sleep(100 * time.Millisecond)
		if err := m.setEndpoints(watched, addrs...); err != nil {
			return err
		}
		begin := <-announced
		if err := m.waitForBackend(watched, backend, 0); err != nil {
			return err
		}
		times[i] = toMilliseconds(time.Since(begin))
	}
	m.record("one change, median ms", computeMedian(times))
	m.record("one change, worst ms", slices.Max(times))
	return nil
}

func (m controlPlaneBench) measureRestart() error {
	if err := errors.Join(m.setEndpoints(watched, m.blue.IP[testbed.IPv4]), m.waitForBackend(watched, m.blue, time.Millisecond)); err != nil {
		return err
	}
	m.process.Kill()
	// A backend that is new to it: kube-proxy takes the emptied chain of a recent one for whole.
	if err := m.setEndpoints(watched, m.green.IP[testbed.IPv4]); err != nil {
		return err
	}
	begin := time.Now()
	if err := m.start(); err != nil {
		return err
	}
	if err := m.waitForBackend(watched, m.green, 2*time.Millisecond); err != nil {
		return err
	}
	m.record("restart until current, s", time.Since(begin).Seconds())
	time.Sleep(time.Second) // let it finish removing the old state
	return nil
}
