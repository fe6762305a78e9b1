//go:build linux

package scenario

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"sluice/internal/admin/api"
	"sluice/test/framework/sandbox"
)

// generateBalancedService generates a Service whose split, if any, has the members left and right.
// No share is below 8 %, so that checkSharesOf sees every backend.
func (d randomSource) generateBalancedService(name, algorithm string) string {
	return fmt.Sprintf("service %s {annotations: {sluice/algorithm: %s, %s %s}}\n", name, algorithm,
		d.pickOne("", `sluice/traffic-split: "left=75,right=25",`, `sluice/traffic-split: "left=1,right=1",`, `sluice/traffic-split: "left=0,right=1",`),
		d.pickOne("", `sluice/port-ranges: "tcp=8081-9000,udp=8000-8081"`)) + d.generateWeightedEndpoints(name, "a1", "a2", "b1")
}

func (d randomSource) generateWeightedEndpoints(name string, hosts ...string) string {
	words := []string{"endpoints", name}
	for _, host := range hosts {
		words = append(words, host+d.pickOne("", "", ":weight=200", ":weight=200", ":weight=0", ":unready"))
	}
	return strings.Join(words, " ") + "\n"
}

func TestExplainPredictsSharesAlgorithmsAndRanges(t *testing.T) {
	algorithms := []string{"random", "random", "random", "random", "consistent-hash", "least-connections"}
	forEachMode(t, func(t *testing.T, m mode) {
		t.Parallel()
		random, w := newRandomSource(*firstSeed+uint64(len(m.name))), newTestEnv(t, m, nil)
		parts := []string{"service left\nservice right\n", random.generateWeightedEndpoints("left", "a1", "b1"), random.generateWeightedEndpoints("right", "a2", "b2")}
		for i, algorithm := range algorithms {
			parts = append(parts, random.generateBalancedService(fmt.Sprint("s", i), algorithm))
		}
		script := strings.Join(parts, "")
		w.runScript(script + "start\nsync")
		for i, algorithm := range algorithms {
			port := ""
			if strings.Contains(script[strings.Index(script, fmt.Sprint("service s", i)):strings.Index(script, fmt.Sprint("endpoints s", i))], "port-ranges") {
				port = ":8081"
			}
			traffic := sandbox.Must(w.parseTraffic([]string{"pod1", "->", fmt.Sprint("s", i, port)}))
			if err := w.checkPredictedShares(path{traffic.clients[0], traffic.targets[random.IntN(len(traffic.targets))]}, algorithm); err != nil {
				t.Errorf("%v, in this cluster:\n%s", err, script)
			}
		}
	})
}

func (w *testEnv) checkPredictedShares(p path, algorithm string) error {
	e := sandbox.Must(queryAgent[api.Explanation](w.nodes["node1"], "explain", fmt.Sprint(p.to.Addr, "/", p.to.Protocol), "--watch=0"))
	frontend, shares := e.Frontends[0], map[string]float64{}
	isSupported := slices.Contains(w.mode.traits, trait(algorithm))
	hasFallback := slices.ContainsFunc(e.Notes, func(note string) bool { return strings.Contains(note, "does not support the algorithm") })
	if isSupported != (frontend.Algorithm == algorithm) || hasFallback != (!isSupported && algorithm != "random") {
		return fmt.Errorf("%s: for %s, explain has the algorithm %q and the notes %q", p, algorithm, frontend.Algorithm, e.Notes)
	}
	for _, endpoint := range frontend.Treatments[0].Endpoints {
		name := w.findHostName(endpoint.Address.Addr())
		if frontend.LastPort != 0 {
			name += fmt.Sprint(":", p.to.Addr.Port())
		}
		if endpoint.LeftOut == "" {
			shares[name] = endpoint.Share
		}
	}
	if frontend.State == "reject" {
		shares[refused] = 1
	}
	if !isSupported {
		return checkSharesOf(p, shares)
	}
	// One client's connections, one at a time, show no shares with these algorithms.
	if result := classifyResult(p.client.Request(p.to, replyTimeout)); shares[result] == 0 {
		return fmt.Errorf("%s: got %s, though explain has the shares %v", p, result, shares)
	}
	return nil
}
