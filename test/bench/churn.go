//go:build linux

package main

import (
	"errors"
	"math/rand/v2"
	"syscall"
	"time"

	"sluice/internal/linux/testbed"
)

const churnInterval = 20 * time.Millisecond

// measureChurn takes Services through rollouts, and counts each proxy's CPU time until all have caught up.
func (w *testEnv) measureChurn(figure string, length time.Duration, proxies ...controlPlaneBench) error {
	count := int(length / churnInterval)
	before, err := getCPUTime(proxies)
	if err != nil || count == 0 {
		return err
	}
	steps, tick := map[int]int{}, time.Tick(churnInterval)
	for range count {
		<-tick
		service := rand.IntN(min(*services, 200))
		steps[service]++
		if err := w.setEndpoints(service, bulkEndpoints(service, steps[service])...); err != nil {
			return err
		}
	}
	if err := w.waitForConvergence(proxies); err != nil {
		return err
	}
	after, err := getCPUTime(proxies)
	for i, m := range proxies {
		m.record(figure, toMilliseconds(after[i]-before[i])/float64(count))
	}
	for service := range steps { // the next proxy starts from the same cluster
		err = errors.Join(err, w.setEndpoints(service, bulkEndpoints(service, 0)...))
	}
	return err
}

func getCPUTime(proxies []controlPlaneBench) (times []time.Duration, failures error) {
	for _, m := range proxies {
		cpu, err := m.process.CPU()
		times, failures = append(times, cpu), errors.Join(failures, err)
	}
	return times, failures
}

func (w *testEnv) waitForConvergence(proxies []controlPlaneBench) (err error) {
	for _, backend := range []*testbed.Host{w.red, w.blue} {
		err = errors.Join(err, w.setEndpoints(watched, backend.IP[testbed.IPv4]))
		for _, m := range proxies {
			err = errors.Join(err, m.waitForBackend(watched, backend, time.Millisecond))
		}
	}
	return err
}

// measureTogether has all proxies follow the same churn at once, so that the machine's drift is the same for each.
func (w *testEnv) measureTogether(proxiesUnderTest []*proxyUnderTest, results *table) (err error) {
	var proxies []controlPlaneBench
	for _, c := range proxiesUnderTest {
		proxies, err = append(proxies, w.newControlPlaneBench(c, results)), errors.Join(err, c.process.Signal(syscall.SIGCONT))
	}
	if err := errors.Join(err, w.waitForConvergence(proxies)); err != nil {
		return err
	}
	time.Sleep(2 * time.Second) // for the garbage of catching up
	err = w.measureChurn("CPU per change together, ms", *together, proxies...)
	for _, c := range proxiesUnderTest {
		err = errors.Join(err, c.process.Signal(syscall.SIGSTOP))
	}
	return err
}
