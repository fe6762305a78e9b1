//go:build linux

package main

import (
	"context"
	"errors"
	"math/rand/v2"
	"net/netip"
	"slices"
	"time"

	"golang.org/x/sync/errgroup"

	"sluice/internal/linux/testbed"
)

const (
	stormInterval = time.Millisecond
	// stormProbePause is between two timed changes. Their polling takes CPU time from the proxy.
	stormProbePause = 20 * time.Millisecond
)

// measureStorm restarts the proxy behind an eventInjector, and times changes while 1,000 others arrive each second.
func (m controlPlaneBench) measureStorm() error {
	injector, err := m.startEventInjector()
	if err != nil {
		return err
	}
	defer injector.server.Close()
	m.process.Kill()
	m.proxy.Kubeconfig = injector.kubeconfig
	if err := errors.Join(m.setEndpoints(watched, m.red.IP[testbed.IPv4]), m.start()); err != nil {
		return err
	}
	if err := m.waitForBackend(watched, m.red, 10*time.Millisecond); err != nil {
		return err
	}
	time.Sleep(3 * time.Second) // for the removal of the old state, and the garbage of the start
	before, beforeErr := m.process.CPU()
	ctx, cancel := context.WithTimeout(context.Background(), *storm)
	defer cancel()
	var tasks errgroup.Group
	var changeCount int
	tasks.Go(func() (err error) {
		changeCount, err = m.injectChanges(ctx, injector)
		return err
	})
	latencies, probeErr := m.timeInjectedChanges(ctx, injector)
	stormErr := tasks.Wait()
	after, afterErr := m.process.CPU()
	if err := errors.Join(beforeErr, probeErr, stormErr, afterErr); err != nil {
		return err
	}
	slices.Sort(latencies)
	m.record("storm, changes a second", float64(changeCount)/storm.Seconds())
	m.record("storm, CPU per change, ms", toMilliseconds(after-before)/float64(changeCount+len(latencies)))
	m.record("storm, one change, median ms", computeMedian(latencies))
	m.record("storm, one change, 99th percentile ms", latencies[len(latencies)*99/100])
	return nil
}

// injectChanges takes Services through rollouts. After a delay it catches up, so the rate holds.
func (w *testEnv) injectChanges(ctx context.Context, injector *eventInjector) (count int, err error) {
	steps := map[int]int{}
	for begin := time.Now(); ctx.Err() == nil && err == nil; count++ {
		time.Sleep(time.Until(begin.Add(time.Duration(count) * stormInterval)))
		service := rand.IntN(*services)
		steps[service]++
		err = injector.inject(w.buildSlice(service, bulkEndpoints(service, steps[service])))
	}
	return count, err
}

func (m controlPlaneBench) timeInjectedChanges(ctx context.Context, injector *eventInjector) (latencies []float64, err error) {
	for backends := [...]*testbed.Host{m.blue, m.red}; ctx.Err() == nil && err == nil; time.Sleep(stormProbePause) {
		backend, begin := backends[len(latencies)%2], time.Now()
		err = errors.Join(injector.inject(m.buildSlice(watched, []netip.Addr{backend.IP[testbed.IPv4]})), m.waitForBackend(watched, backend, time.Millisecond))
		latencies = append(latencies, toMilliseconds(time.Since(begin)))
	}
	return latencies, err
}
