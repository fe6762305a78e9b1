//go:build linux

package cluster

import (
	"encoding/json"
	"fmt"
	"net/http"
	"os"
	"os/exec"
	"regexp"
	"slices"
	"strings"
	"testing"

	"sigs.k8s.io/yaml"

	"sluice/internal/linux/testbed"
	"sluice/test/framework/sandbox"
	"sluice/test/framework/sluicebin"
)

const monitoring = "../../deploy/monitoring/"

type rule struct {
	Alert  string `json:"alert,omitempty"`
	Record string `json:"record,omitempty"`
	Expr   string `json:"expr"`
}

type ruleGroup struct {
	Name  string `json:"name"`
	Rules []rule `json:"rules"`
}

type ruleFile struct {
	Groups []ruleGroup `json:"groups"`
}

// dashboardRules returns the dashboard's queries in a form that promtool can check.
func dashboardRules(t *testing.T) (rules []rule) {
	var dashboard struct{ Panels []struct{ Targets []rule } }
	sandbox.RequireNoError(t, json.Unmarshal(sandbox.Must(os.ReadFile(monitoring+"dashboard.json")), &dashboard))
	for _, panel := range dashboard.Panels {
		for _, target := range panel.Targets {
			rules = append(rules, rule{Record: fmt.Sprint("query", len(rules)), Expr: strings.ReplaceAll(target.Expr, "$__rate_interval", "1m")})
		}
	}
	return rules
}

func TestDashboardAndAlertsUseRealMetrics(t *testing.T) {
	_, err := exec.LookPath("promtool")
	sandbox.Require(t, "promtool", err)
	c := newCluster(t)
	queries := dashboardRules(t)
	sandbox.RequireNoError(t, c.bed.WriteFile("queries.yaml", sandbox.Must(yaml.Marshal(ruleFile{[]ruleGroup{{"dashboard", queries}}}))))
	if out, err := exec.Command("promtool", "check", "rules", monitoring+"alerts.yaml", c.bed.Path("queries.yaml")).CombinedOutput(); err != nil {
		t.Errorf("promtool: %v\n%s", err, out)
	}
	var alerts ruleFile
	sandbox.RequireNoError(t, yaml.Unmarshal(sandbox.Must(os.ReadFile(monitoring+"alerts.yaml")), &alerts))

	service := c.addService(1, "", c.red)
	c.start("--proxy-mode=userspace") // which has a flow table too
	c.waitForReply(service, c.red)
	c.setBackend(1, c.blue)
	c.waitForPage(metricsURL+"/metrics", http.StatusOK, "network_programming_duration_seconds_count")
	c.waitForPage(metricsURL+"/metrics", http.StatusOK, "sluice_table_full_total")
	_, page, err := c.node.Get(metricsURL + "/metrics")
	sandbox.RequireNoError(t, err)
	names := regexp.MustCompile(`\b(sluice|kubeproxy|process|rest_client)_\w+`)
	for _, r := range slices.Concat(queries, alerts.Groups[0].Rules) {
		for _, name := range names.FindAllString(r.Expr, -1) {
			if !regexp.MustCompile(`\n` + name + `[ {]`).MatchString(page) {
				t.Errorf("no metric %s, for %s", name, r.Expr)
			}
		}
	}
}

func TestAlertsFire(t *testing.T) {
	_, err := exec.LookPath("promtool")
	sandbox.Require(t, "promtool", err)
	if out, err := exec.Command("promtool", "test", "rules", monitoring+"alerts_test.yaml").CombinedOutput(); err != nil {
		t.Errorf("promtool: %v\n%s", err, out)
	}
}

func TestServiceMetricsAreBounded(t *testing.T) {
	c := newCluster(t)
	var services []testbed.Target
	for n := range 4 {
		services = append(services, c.addService(n, "", c.red))
	}
	proxy := c.start("--service-metrics-limit=2")
	c.waitForPage(metricsURL+"/metrics", http.StatusOK, `sluice_service_connections_total{service_name="",service_namespace=""} 0`)
	for n, service := range services {
		for range n + 1 {
			sandbox.Must(c.client.Request(service, testbed.DefaultTimeout))
		}
		c.waitForPage(metricsURL+"/metrics", http.StatusOK, "")
	}
	series := func() []string {
		_, page, err := c.node.Get(metricsURL + "/metrics")
		sandbox.RequireNoError(t, err)
		return regexp.MustCompile(`(?m)^sluice_service_connections_total.*`).FindAllString(page, -1)
	}
	expected := []string{
		`sluice_service_connections_total{service_name="",service_namespace=""} 7`,
		`sluice_service_connections_total{service_name="s0",service_namespace="default"} 1`,
		`sluice_service_connections_total{service_name="s1",service_namespace="default"} 2`,
	}
	if got := series(); !slices.Equal(got, expected) {
		t.Errorf("got %q, expected %q", got, expected)
	}

	sandbox.RequireNoError(t, proxy.Stop())
	c.start("--service-metrics-limit=0")
	c.waitForPage(metricsURL+"/metrics", http.StatusOK, "sync_full_proxy_rules_duration_seconds_count")
	if got := series(); got != nil {
		t.Errorf("turned off, there are %q", got)
	}
}

func TestStatusFollowsTheAPIServerAndIsForRootAlone(t *testing.T) {
	c := newCluster(t)
	service := c.addService(1, "", c.red)
	c.start()
	c.waitForReply(service, c.red)
	waitForStatus := func(sound bool, expected string) {
		c.waitUntil(func() error {
			if out, err := c.node.Run(sluicebin.Path(), "status"); (err == nil) != sound || !regexp.MustCompile(expected).MatchString(out) {
				return fmt.Errorf("expected %s, got %w:\n%s", expected, err, out)
			}
			return nil
		})
	}
	waitForStatus(true, `the API server at https://.*: connected`)
	c.api.Kill()
	waitForStatus(false, `cannot follow services: .*connection refused`)
	sandbox.RequireNoError(t, c.api.Restart())
	waitForStatus(true, `connected`)
	if modes := sandbox.Must(c.node.Run("stat", "--format=%a", "/run/sluice", "/run/sluice/admin.sock")); modes != "700\n600\n" {
		t.Errorf("the socket's directory and the socket have the modes %q", modes)
	}
}
