//go:build linux

package scenario

import (
	"fmt"
	"maps"
	"net/netip"
	"os/exec"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"sluice/internal/linux/testbed"
	"sluice/test/framework/sandbox"
)

// removeBackendHints removes the hints of an earlier mode.
const removeBackendHints = "for ipt in iptables-nft ip6tables-nft iptables-legacy ip6tables-legacy; do $ipt -w -t mangle -X; done"

// results is what new connections on a path come to: backends with the source that they see, refused, or dropped.
type results map[string]bool

func (r results) String() string { return fmt.Sprintf("%q", slices.Sorted(maps.Keys(r))) }

// TestOutcomesMatchKubeProxys avoids most differences that docs/migrating.md lists:
// it asks only for the frontends that exist, and its source ranges name both families.
func TestOutcomesMatchKubeProxys(t *testing.T) {
	stock, err := exec.LookPath("kube-proxy")
	sandbox.Require(t, "kube-proxy", err)
	sandbox.Require(t, "br_netfilter", testbed.CanBridge())
	t.Parallel()
	w := newTestEnv(t, mode{}, nil)
	w.useAPIServer()
	forEachSeed(t, func(t *testing.T, d randomSource) {
		w.t = t
		script, paths := w.generateCluster(d)
		flags := d.pickOne("", "", "--masquerade-all", "--detect-local-mode=NodeCIDR", "--detect-local-mode=InterfaceNamePrefix --pod-interface-name-prefix=veth")
		t.Logf("the cluster:\n%sstart %s", script, flags)
		w.runScript(script)

		w.mode = mode{proxy: testbed.Proxy{Path: stock, Mode: d.pickOne("nftables", "iptables")}}
		w.runScript("start --iptables-min-sync-period=0 " + flags)
		kubeProxyResults, reference := observeAll(paths, nil, true), w.mode.proxy.Mode
		w.runScript("kill\ncleanup")

		forEachMode(t, func(t *testing.T, m mode) {
			w.t, w.mode = t, m
			for _, node := range w.bed.Nodes {
				sandbox.Must(node.Run("sh", "-ec", removeBackendHints))
				w.prepareNode(node)
			}
			w.runScript("start " + flags)
			withSource := slices.Contains(m.traits, kernelPath)
			for i, sluiceResults := range observeAll(paths, kubeProxyResults, withSource) {
				if expected := kubeProxyResults[i].seenBy(withSource); !maps.Equal(sluiceResults, expected) && !w.isListedDifference(paths[i], reference, sluiceResults, expected) {
					t.Errorf("%s: got %s; with kube-proxy in mode %s, %s", paths[i], sluiceResults, reference, expected)
				}
			}
			sandbox.RequireNoError(t, w.stopProxies(nil))
			sandbox.RequireNoError(t, w.runCleanup(nil))
		})
	})
}

// isListedDifference is true where iptables mode lets the node's own connection to an empty Service's external address pass.
func (w *testEnv) isListedDifference(p path, reference string, sluiceResults, kubeProxyResults results) bool {
	inRange := func(prefix netip.Prefix) bool { return prefix.Contains(p.to.Addr.Addr()) }
	return reference == "iptables" && w.nodes[p.client.Name] != nil && sluiceResults[refused] && kubeProxyResults[dropped] &&
		slices.ContainsFunc(slices.Concat(externalIPs[:], balancerIPs[:]), inRange)
}

// generateCluster returns Services, and a path from each client to each of their kinds of frontend.
func (w *testEnv) generateCluster(d randomSource) (script string, paths []path) {
	const services = 6
	for i := range services {
		name := fmt.Sprint("s", i)
		script += d.generateServiceWithEndpoints(name)
		for _, client := range []string{"pod1", "pod2", "a1", "node1", "out1", "out2"} {
			for _, kind := range []string{"", ".external", ".lb", "@node1"} {
				t := sandbox.Must(w.parseTraffic([]string{client, "->", name + kind}))
				paths = append(paths, path{t.clients[0], t.targets[d.IntN(len(t.targets))]})
			}
		}
	}
	return script, paths
}

func (r results) seenBy(withSource bool) results {
	seen := results{}
	for result := range r {
		if !withSource {
			result, _, _ = strings.Cut(result, " from ")
		}
		seen[result] = true
	}
	return seen
}

func observeAll(paths []path, expectedByPath []results, withSource bool) []results {
	all := make([]results, len(paths))
	var running sync.WaitGroup
	for i, p := range paths {
		var expected results
		if expectedByPath != nil {
			expected = expectedByPath[i].seenBy(withSource)
		}
		running.Go(func() {
			// A masqueraded request can get the source port of a flow that the next node still tracks, and then follows that flow.
			if all[i] = observePath(p, expected, withSource); expected != nil && !maps.Equal(all[i], expected) {
				all[i] = observePath(p, expected, withSource)
			}
		})
	}
	running.Wait()
	return all
}

// observePath makes requests until it has seen what is expected, or until maxRepeats requests bring no new result.
func observePath(p path, expected results, withSource bool) results {
	const maxRepeats = 70 // requests, which miss one backend in four less than once in 10^8
	timeout := replyTimeout
	switch {
	case expected == nil:
		timeout = 3 * time.Second
	case expected[dropped]:
		timeout = dropTimeout
	}
	seen := results{}
	for n, sinceNewResult := 1, 0; sinceNewResult < maxRepeats; n, sinceNewResult = n+1, sinceNewResult+1 {
		reply, err := p.client.Request(p.to, timeout)
		got := classifyResult(reply, err)
		if err == nil && withSource {
			got += " from " + reply.Client.String()
		}
		if !seen[got] {
			seen[got], sinceNewResult = true, 0
		}
		if err != nil || n >= minRequests && maps.Equal(seen, expected) {
			break
		}
	}
	return seen
}
