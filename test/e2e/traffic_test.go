//go:build linux && e2e

package e2e

import (
	"encoding/json"
	"fmt"
	"net/netip"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"

	"sluice/internal/linux/testbed"
	"sluice/test/framework/sandbox"
)

// These match the Service and the Deployment "web" in testdata/cluster.yaml.
const (
	webNodePort = 30080
	webHostPort = 8888
)

var (
	webClusterIP = netip.MustParseAddr("10.96.0.80")
	localhost    = netip.MustParseAddr("127.0.0.1")
)

// clientCounts is what a client pod has counted since it started.
type clientCounts struct {
	Successes map[string]int
	Failures  []string
}

func (c *cluster) getClientCounts(n *node) (counts clientCounts, _ error) {
	var pods corev1.PodList
	if err := c.api.Get("/api/v1/namespaces/default/pods?labelSelector=app=client&fieldSelector=spec.nodeName="+n.Name, &pods); err != nil {
		return counts, err
	}
	if len(pods.Items) != 1 || pods.Items[0].Status.PodIP == "" {
		return counts, fmt.Errorf("%s has no running client pod", n.Name)
	}
	_, body, err := n.Get("http://" + pods.Items[0].Status.PodIP + ":8081")
	if err != nil {
		return counts, err
	}
	return counts, json.Unmarshal([]byte(body), &counts)
}

// waitForClient returns the counts of a node's client pod, once each of its request streams has had a new success.
// A stream is sequential, so by then every request that was pending at the call has succeeded or been counted as a failure.
func (c *cluster) waitForClient(t *testing.T, n *node) (latest clientCounts) {
	t.Helper()
	var first clientCounts
	sandbox.RequireNoError(t, waitUntil(func() (err error) {
		if latest, err = c.getClientCounts(n); err != nil {
			return err
		}
		if len(first.Successes) == 0 {
			first = latest
			return fmt.Errorf("the client on %s has not started", n.Name)
		}
		for stream, count := range latest.Successes {
			if count == first.Successes[stream] {
				return fmt.Errorf("the client on %s has no new success for %s", n.Name, stream)
			}
		}
		return nil
	}))
	return latest
}

// startHostTraffic sends requests from a node itself, and to it from outside the cluster.
func (c *cluster) startHostTraffic(t *testing.T, n *node) (generators []*testbed.LoadGenerator) {
	t.Helper()
	for host, targets := range map[*testbed.Host][]testbed.Target{
		n.Host: {testbed.To(testbed.TCP, webClusterIP, 80), testbed.To(testbed.TCP, localhost, webNodePort)},
		c.externalHost: {
			testbed.To(testbed.UDP, n.IP[testbed.IPv4], webNodePort), testbed.To(testbed.TCP, n.IP[testbed.IPv6], webNodePort),
			testbed.To(testbed.TCP, c.nodes[0].IP[testbed.IPv4], webHostPort),
		},
	} {
		for _, target := range targets {
			sandbox.RequireNoError(t, waitUntil(func() error {
				if _, err := host.Request(target, time.Second); err != nil {
					return fmt.Errorf("%s to %s: %w", host.Name, target, err)
				}
				return nil
			}))
		}
		generator := host.StartLoad(250*time.Millisecond, targets...)
		t.Cleanup(func() { generator.Stop() })
		generators = append(generators, generator)
	}
	return generators
}

// runUnderTraffic runs step as a subtest, which fails if any request through one of nodes fails. It ends the test if the subtest fails.
func (c *cluster) runUnderTraffic(t *testing.T, name string, nodes []*node, step func(t *testing.T)) {
	passed := t.Run(name, func(t *testing.T) {
		var generators []*testbed.LoadGenerator
		initialCounts := map[*node]clientCounts{}
		for _, n := range nodes {
			initialCounts[n] = c.waitForClient(t, n)
			generators = append(generators, c.startHostTraffic(t, n)...)
		}
		step(t)
		var failures []string
		requestCount := 0
		for n, initial := range initialCounts {
			final := c.waitForClient(t, n)
			for _, failure := range final.Failures[len(initial.Failures):] {
				failures = append(failures, "the client on "+n.Name+": "+failure)
			}
			requestCount += len(final.Failures) - len(initial.Failures)
			for stream, count := range final.Successes {
				requestCount += count - initial.Successes[stream]
			}
		}
		for _, generator := range generators {
			counts := generator.Stop()
			requestCount += counts.Total()
			for _, failure := range counts.Failures {
				failures = append(failures, failure.Error())
			}
		}
		t.Logf("%d requests, %d failed", requestCount, len(failures))
		for _, failure := range failures[:min(len(failures), 20)] {
			t.Error(failure)
		}
	})
	if !passed {
		t.FailNow()
	}
}
