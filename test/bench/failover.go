//go:build linux

package main

import (
	"errors"
	"fmt"
	"net/netip"
	"os"
	"slices"
	"sync"
	"time"

	"sluice/internal/linux/testbed"
)

const (
	failoverTrials = 3
	// A backend is blackholed for less than the ejection time, and then gets more than the maximum recovery time.
	blackholeDuration, recoveryDuration = 6 * time.Second, 3 * time.Second
)

func runFailover(names []string) error {
	results := newTable("failover, worst of 3 trials", names)
	err := forEachStandalone(names, func(s *standalone, column string) error {
		o, err := newOutage(s)
		var ejected, restored, reset [failoverTrials]float64
		for i := 0; i < failoverTrials && err == nil; i++ {
			if ejected[i], restored[i], err = o.measureEjection(); err == nil {
				reset[i], err = o.measureHungConnection()
			}
		}
		if err == nil {
			results.set("last failed connection began after, s", column, fmt.Sprintf("%.2f", slices.Max(ejected[:])))
			results.set("healed backend answered after, s", column, fmt.Sprintf("%.2f", slices.Max(restored[:])))
			results.set("hung connection failed after its write, s", column, fmt.Sprintf("%.2f", slices.Max(reset[:])))
		}
		return err
	})
	return errors.Join(err, results.write(os.Stdout))
}

// outage is a Service with three backends on another node, the first of which fails.
type outage struct {
	*standalone
	client   *testbed.Host
	backends []*testbed.Host
	to       testbed.Target
}

func newOutage(s *standalone) (o *outage, err error) {
	o = &outage{standalone: s, to: testbed.To(testbed.TCP, clusterIP(0), 80)}
	far, err := s.bed.AddNode("far", testbed.NodeOptions{})
	if err != nil {
		return nil, err
	}
	for _, name := range []string{"failing", "second", "third"} {
		pod, err := far.AddPod(name)
		if err != nil {
			return nil, err
		}
		if _, err := pod.Serve(backendPort, testbed.TCP); err != nil {
			return nil, err
		}
		o.backends = append(o.backends, pod)
	}
	if o.client, err = s.node.AddPod("client"); err != nil {
		return nil, err
	}
	return o, errors.Join(o.publishBackends(o.backends), s.start("--failover"))
}

func (o *outage) publishBackends(backends []*testbed.Host) error {
	var addrs []netip.Addr
	for _, backend := range backends {
		addrs = append(addrs, backend.IP[testbed.IPv4])
	}
	return o.writeManifest("web", serviceJSON("web", fmt.Sprintf(`"clusterIP":%q,"ports":[{"port":80}]`, o.to.Addr.Addr()), ""),
		sliceJSON("web", "web", fmt.Sprintf(`{"port":%d}`, backendPort), addrs, plainEndpoint))
}

func (o *outage) setBlackhole(isEnabled bool) (time.Time, error) {
	script := "flush ruleset"
	if isEnabled {
		script = "add table ip dead; add chain ip dead in { type filter hook input priority 0; policy drop; }"
	}
	_, err := o.backends[0].Run("nft", script)
	return time.Now(), err
}

// dialFailingBackend returns a connection that the failing backend has answered.
func (o *outage) dialFailingBackend() (conn *testbed.Conn, err error) {
	err = testbed.WaitUntil(func() (err error) {
		if conn, err = o.client.Dial(o.to, time.Second); err != nil {
			return err
		}
		if reply, _ := conn.Request(time.Second); reply.Server != o.backends[0].Name {
			return errors.Join(errors.New("another backend answers"), conn.Close())
		}
		return nil
	})
	return conn, err
}

func (o *outage) measureEjection() (ejected, restored float64, err error) {
	conn, err := o.dialFailingBackend()
	if err != nil {
		return 0, 0, err
	}
	defer conn.Close()
	var mu sync.Mutex
	var lastFailure time.Time
	var answers []time.Time
	stop := o.client.Load(20*time.Millisecond, 900*time.Millisecond, o.to, func(began time.Time, reply testbed.Reply, err error) {
		mu.Lock()
		defer mu.Unlock()
		if err != nil && began.After(lastFailure) {
			lastFailure = began
		} else if reply.Server == o.backends[0].Name {
			answers = append(answers, began)
		}
	})
	time.Sleep(time.Second)
	blackholedAt, blackholeErr := o.setBlackhole(true)
	time.Sleep(blackholeDuration)
	restoredAt, restoreErr := o.setBlackhole(false)
	time.Sleep(recoveryDuration)
	stop()
	back := slices.IndexFunc(answers, restoredAt.Before)
	if back < 0 {
		return 0, 0, fmt.Errorf("the backend is not back after %s", recoveryDuration)
	}
	return max(lastFailure.Sub(blackholedAt), 0).Seconds(), answers[back].Sub(restoredAt).Seconds(), errors.Join(blackholeErr, restoreErr)
}

func (o *outage) measureHungConnection() (seconds float64, err error) {
	conn, err := o.dialFailingBackend()
	if err != nil {
		return 0, err
	}
	defer conn.Close()
	_, blackholeErr := o.setBlackhole(true)
	err = errors.Join(blackholeErr, o.publishBackends(o.backends[1:]))
	time.Sleep(time.Second)
	begin := time.Now()
	if _, failure := conn.Request(time.Minute); !errors.Is(failure, testbed.ErrRefused) {
		err = errors.Join(err, fmt.Errorf("the hung connection got no reset: %w", failure))
	}
	seconds = time.Since(begin).Seconds()
	_, restoreErr := o.setBlackhole(false)
	return seconds, errors.Join(err, restoreErr, o.publishBackends(o.backends))
}
