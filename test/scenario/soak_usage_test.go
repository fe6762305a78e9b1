//go:build linux

package scenario

import (
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/prometheus/common/expfmt"
	"github.com/prometheus/common/model"

	"sluice/test/framework/sandbox"
)

// resourceUsage is what a proxy holds while the cluster is idle.
type resourceUsage struct{ memoryKiB, descriptors, goroutines, kernelObjects int }

// readMetrics returns the sum of each counter and gauge over its labels.
func (m *soakNode) readMetrics() (map[string]float64, error) {
	_, page, err := m.Get("http://127.0.0.1:10249/metrics")
	if err != nil {
		return nil, err
	}
	parser := expfmt.NewTextParser(model.UTF8Validation)
	families, err := parser.TextToMetricFamilies(strings.NewReader(page))
	sums := map[string]float64{}
	for name, family := range families {
		for _, sample := range family.GetMetric() {
			sums[name] += sample.GetCounter().GetValue() + sample.GetGauge().GetValue()
		}
	}
	return sums, err
}

func (m *soakNode) measureUsage() (u resourceUsage, _ error) {
	status, statusErr := os.ReadFile(fmt.Sprintf("/proc/%d/status", m.proxy.PID()))
	_, anonymous, _ := strings.Cut(string(status), "RssAnon:")
	_, scanErr := fmt.Sscan(anonymous, &u.memoryKiB)
	descriptors, listErr := os.ReadDir(fmt.Sprintf("/proc/%d/fd", m.proxy.PID()))
	metrics, metricsErr := m.readMetrics()
	k, kernelErr := readKernel(m.Node, m.proxy)
	u.descriptors, u.goroutines, u.kernelObjects = len(descriptors), int(metrics["go_goroutines"]), k.size
	return u, errors.Join(statusErr, scanErr, listErr, metricsErr, kernelErr)
}

// checkResourceGrowth compares the peak of the last quarter of the soak with that of the second, since the first warms up.
// Each has every fault once.
func (m *soakNode) checkResourceGrowth(t *testing.T) {
	t.Logf("mode %s:", m.mode.name)
	for _, measure := range []struct {
		name      string
		of        func(resourceUsage) int
		tolerance int
	}{
		{"anonymous memory in KiB", func(u resourceUsage) int { return u.memoryKiB }, 1024},
		{"descriptors", func(u resourceUsage) int { return u.descriptors }, 4},
		{"goroutines", func(u resourceUsage) int { return u.goroutines }, 4},
		{"kernel objects", func(u resourceUsage) int { return u.kernelObjects }, 20},
	} {
		var values []int
		for _, sample := range m.samples {
			values = append(values, measure.of(sample))
		}
		const quarter = soakRounds / 4
		early, late := slices.Max(values[quarter:2*quarter]), slices.Max(values[3*quarter:])
		t.Logf("  %s: %d, then %d; in each round: %v", measure.name, early, late, values)
		if early == 0 || late > early+early/10+measure.tolerance {
			t.Errorf("mode %s: %s went from %d to %d", m.mode.name, measure.name, early, late)
		}
	}
	metrics := sandbox.Must(m.readMetrics())
	if ejections, exported := metrics["sluice_failover_ejections_total"]; !exported || ejections > 0 {
		t.Errorf("mode %s: %v ejections (exported: %t)", m.mode.name, ejections, exported)
	}
	t.Logf("  %v failed writes, %v repairs, %v ejections, %.1f s of CPU", metrics["sluice_sync_failures_total"],
		metrics["sluice_repairs_total"], metrics["sluice_failover_ejections_total"], metrics["process_cpu_seconds_total"])
}
