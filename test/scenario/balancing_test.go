//go:build linux

package scenario

import (
	"errors"
	"fmt"
	"math"
	"slices"
	"strconv"
	"strings"
)

// checkShares handles `CLIENTS -> TARGETS [OPTION...] => BACKEND=PERCENT...`.
func (w *testEnv) checkShares(words []string) error {
	arrow := max(slices.Index(words, "=>"), 0)
	t, err := w.parseTraffic(words[:arrow])
	expected := map[string]float64{}
	for _, word := range words[arrow+1:] {
		backend, text, _ := strings.Cut(word, "=")
		percent, parseErr := strconv.ParseFloat(text, 64)
		expected[backend], err = percent/100, errors.Join(err, parseErr)
	}
	for _, client := range t.clients {
		for _, to := range t.targets {
			err = errors.Join(err, checkSharesOf(path{client, to}, expected))
		}
	}
	return err
}

func checkSharesOf(p path, expected map[string]float64) error {
	const requestCount, maxDeviations = 200, 5.5 // a correct share fails about once in 10^7
	counts := map[string]float64{}
	for range requestCount {
		result := classifyResult(p.client.Request(p.to, replyTimeout))
		if expected[result] == 0 {
			return fmt.Errorf("%s: got %s", p, result)
		}
		counts[result]++
	}
	for backend, share := range expected {
		if counts[backend] == 0 || math.Abs(counts[backend]-requestCount*share) > maxDeviations*math.Sqrt(requestCount*share*(1-share)) {
			return fmt.Errorf("%s: %d requests reached %v", p, requestCount, counts)
		}
	}
	return nil
}

// checkOneBackend handles `CLIENTS -> TARGETS [OPTION...]`: each client must get one backend at all targets of a family.
func (w *testEnv) checkOneBackend(words []string) error {
	t, err := w.parseTraffic(words)
	for _, client := range t.clients {
		servers := map[int]string{} // by address length
		for _, to := range slices.Repeat(t.targets, 3) {
			reply, requestErr := client.Request(to, replyTimeout)
			if requestErr != nil {
				return fmt.Errorf("%s: %w", path{client, to}, requestErr)
			}
			length := to.Addr.Addr().BitLen()
			if earlier, exists := servers[length]; exists && earlier != reply.Server {
				return fmt.Errorf("%s: got %s after %s", path{client, to}, reply.Server, earlier)
			}
			servers[length] = reply.Server
		}
	}
	return err
}
