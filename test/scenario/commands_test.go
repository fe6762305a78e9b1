//go:build linux

package scenario

import (
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"math/rand/v2"
	"net/netip"
	"regexp"
	"slices"
	"strings"
	"sync"
	"testing"

	"sluice/internal/admin/api"
	"sluice/internal/cli/top"
	"sluice/internal/linux/testbed"
	"sluice/test/framework/sandbox"
	"sluice/test/framework/sluicebin"
)

// checkCommandOutput handles `NODE ARG... => [no] TEXT`.
func (w *testEnv) checkCommandOutput(words []string) error {
	return w.waitForOutput(words, func(output string) string { return output })
}

// checkVerdict handles `NODE ARG... => TEXT`, for the first line of explain.
func (w *testEnv) checkVerdict(words []string) error {
	return w.waitForOutput(slices.Insert(slices.Clone(words), 1, "explain"), func(output string) string {
		firstLine, _, _ := strings.Cut(output, "\n")
		return firstLine
	})
}

func (w *testEnv) waitForOutput(words []string, selectPart func(output string) string) error {
	node, err := findByName("node", w.nodes, words[0])
	arrow := slices.Index(words, "=>")
	if err != nil || arrow < 0 {
		return errors.Join(err, errors.New("expected NODE ARG... => TEXT"))
	}
	text, absent := strings.CutPrefix(strings.Join(words[arrow+1:], " "), "no ")
	pattern := regexp.MustCompile(strings.ReplaceAll(regexp.QuoteMeta(text), ` \.\.\. `, ".*"))
	return testbed.WaitUntil(func() error {
		out, err := node.Run(sluicebin.Path(), words[1:arrow]...)
		if absent && err != nil {
			return err
		}
		if out = fmt.Sprint(out, err); pattern.MatchString(strings.Join(strings.Fields(selectPart(out)), " ")) == absent {
			return fmt.Errorf("it prints:\n%s", out)
		}
		return nil
	})
}

func (w *testEnv) verifyKernelState() error {
	if err := w.sync(); err != nil {
		return err
	}
	for i := range w.proxies {
		if err := testbed.WaitUntil(func() error { return runVerify(w.bed.Nodes[i]) }); err != nil {
			return err
		}
	}
	return nil
}

// runVerify fails permanently unless a sync is in progress, which on a slow machine outlasts the command's timeout.
func runVerify(node *testbed.Node) error {
	_, err := node.Run(sluicebin.Path(), "verify")
	if err != nil && !strings.Contains(err.Error(), "the data plane is busy") {
		return testbed.Permanent(err)
	}
	return err
}

func queryAgent[Answer any](node *testbed.Node, args ...string) (answer Answer, err error) {
	out, err := node.Run(sluicebin.Path(), append(args, "-o", "json")...)
	if err == nil {
		err = json.Unmarshal([]byte(out), &answer)
	}
	return answer, err
}

func (w *testEnv) runScript(script string) {
	w.t.Helper()
	w.runLines(readLines(w.t.Name(), []byte(script)))
}

func TestExplainPredictsRealPackets(t *testing.T) {
	const services = 4
	forEachMode(t, func(t *testing.T, m mode) {
		t.Parallel()
		// Each mode gets other clusters, and always the same.
		random := rand.New(rand.NewPCG(uint64(len(m.name)), uint64(m.name[0])))
		w := newTestEnv(t, m, nil)
		for _, flags := range []string{"", "--masquerade-all", "--detect-local-mode=InterfaceNamePrefix --pod-interface-name-prefix=veth"} {
			var script strings.Builder
			for i := range services {
				script.WriteString(randomSource{random}.generateServiceWithEndpoints(fmt.Sprint("s", i)))
			}
			w.runScript(script.String() + "start " + flags)
			var paths []path
			for i := range services {
				paths = append(paths, w.generatePaths(random, fmt.Sprint("s", i))...)
			}
			if w.checkPredictions(paths); t.Failed() {
				t.Fatalf("in this cluster:\n%sstart %s", &script, flags)
			}
		}
	})
}

func (w *testEnv) checkPredictions(paths []path) {
	var checks sync.WaitGroup
	defer checks.Wait()
	for _, p := range paths {
		expected, sentences := w.predictOutcome(p)
		checks.Go(func() {
			if err := w.checkNewConnections(p, 0, expected); err != nil {
				w.t.Errorf("%v, though explain says %q", err, sentences)
			}
		})
	}
}

// generatePaths returns, for each client, a path to each kind of frontend.
func (w *testEnv) generatePaths(random *rand.Rand, service string) (paths []path) {
	for _, client := range []string{"pod1", "node1", "out1"} {
		for _, kind := range []string{"", ".lb", "@node1"} {
			t := sandbox.Must(w.parseTraffic([]string{client, "->", service + kind}))
			paths = append(paths, path{t.clients[0], t.targets[random.IntN(len(t.targets))]})
		}
	}
	return paths
}

// predictOutcome turns what explain says into an expectation.
func (w *testEnv) predictOutcome(p path) (expected outcome, sentences []string) {
	from := p.client.IP[testbed.IPv6]
	if p.to.Addr.Addr().Is4() {
		from = p.client.IP[testbed.IPv4]
	}
	e, err := queryAgent[api.Explanation](w.nodes["node1"], "explain", fmt.Sprint(p.to.Addr, "/", p.to.Protocol), "--from", from.String(), "--watch=0")
	sandbox.RequireNoError(w.t, err)
	if !e.Frontends[0].Kernel.Agrees {
		w.t.Errorf("%s: the kernel: %+v", p, e.Frontends[0].Kernel)
	}
	treatment := e.Frontends[0].Treatments[0]
	expected.results = map[string][]string{"reject": {refused}, "drop": {dropped}}[treatment.Verdict]
	for _, endpoint := range treatment.Endpoints {
		if endpoint.LeftOut == "" {
			expected.results = append(expected.results, w.findHostName(endpoint.Address.Addr()))
		}
	}
	if slices.Contains(w.mode.traits, kernelPath) {
		expected.source = map[bool]string{false: "client", true: "node1"}[treatment.Masquerade]
	}
	return expected, treatment.Sentences
}

func (w *testEnv) findHostName(addr netip.Addr) string {
	for name, host := range w.hosts {
		if slices.Contains(host.IP[:], addr) {
			return name
		}
	}
	return addr.String()
}

func TestCountersEqualTheConnectionsMade(t *testing.T) {
	forEachMode(t, func(t *testing.T, m mode) {
		t.Parallel()
		w := newTestEnv(t, m, nil)
		w.runScript("service web {type: NodePort}\nservice empty {type: NodePort}\nendpoints web a1 b1 node1\nstart")
		results := map[string]uint64{}
		for _, endpoints := range []string{"a1 b1 node1", "a1 a2 b1 node1"} {
			w.runScript("endpoints web " + endpoints + "\nsync")
			w.requestOnce("pod1,node1,out1 -> web,web@node1,web.external,empty,empty@node1", results)
		}
		// Each of three clients asks twice, in two families and two protocols, at each frontend.
		const perFrontend = 3 * 2 * 2 * 2
		w.waitForMetrics(
			fmt.Sprint(`sluice_service_connections_total{service_name="web",service_namespace="default"} `, 3*perFrontend),
			fmt.Sprint(`sluice_service_rejections_total{service_name="empty",service_namespace="default"} `, 2*perFrontend),
			`sluice_service_ready_backends{service_name="web",service_namespace="default"} 4`)

		counted := map[string]uint64{refused: 2 * perFrontend}
		for _, row := range sandbox.Must(queryAgent[top.Sample](w.nodes["node1"], "top", "default/web", "--interval=100ms")).Backends {
			if row.Connections > 0 {
				counted[w.findHostName(netip.MustParseAddrPort(row.Name).Addr())] += row.Connections
			}
		}
		if byBackend := len(counted) > 1; byBackend && !maps.Equal(counted, results) {
			t.Errorf("counted %v, made %v", counted, results)
		}
	})
}

func (w *testEnv) requestOnce(line string, results map[string]uint64) {
	traffic := sandbox.Must(w.parseTraffic(strings.Fields(line)))
	for _, client := range traffic.clients {
		for _, to := range traffic.targets {
			results[classifyResult(client.Request(to, replyTimeout))]++
		}
	}
}

func (w *testEnv) waitForMetrics(lines ...string) {
	sandbox.RequireNoError(w.t, testbed.WaitUntil(func() error {
		_, page, err := w.nodes["node1"].Get("http://127.0.0.1:10249/metrics")
		for _, expected := range lines {
			if !strings.Contains(page, expected+"\n") {
				return fmt.Errorf("no %s in %q (%w)", expected, regexp.MustCompile(`sluice_service_\w+\{.*`).FindAllString(page, -1), err)
			}
		}
		return nil
	}))
}
