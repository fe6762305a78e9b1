package config

import (
	"runtime"
	"slices"
	"strings"
	"testing"
)

func TestTrialTakesNoPortOfKubeProxy(t *testing.T) {
	if runtime.GOOS != "linux" {
		t.Skip("trials require Linux")
	}
	const file = header + "metricsBindAddress: 0.0.0.0:9000"
	for _, trialFlag := range []string{"--dry-run", "--service-proxy-name=sluice"} {
		for _, test := range []struct{ file, args, healthz, metrics string }{
			{},
			{file: file},
			{file: file, args: "--metrics-bind-address=127.0.0.1:9001", metrics: "127.0.0.1:9001"},
			{args: "--healthz-port=9002 --metrics-bind-address=::1 --metrics-port=9003", healthz: "0.0.0.0:9002", metrics: "[::1]:9003"},
			{args: "--healthz-bind-address= --metrics-port=0"},
		} {
			cfg := mustLoad(t, test.file, trialFlag+" "+test.args)
			if cfg.OwnsNode() || cfg.HealthzAddress != test.healthz || cfg.MetricsAddress != test.metrics || len(cfg.Notices) > 0 {
				t.Errorf("%s with %+v: got health %q, metrics %q and notices %v", trialFlag, test, cfg.HealthzAddress, cfg.MetricsAddress, cfg.Notices)
			}
		}
		for _, args := range []string{"--metrics-bind-address=0.0.0.0:9000", "--metrics-bind-address=0.0.0.0", "--healthz-port=10256"} {
			if _, err := load(t, file, trialFlag+" "+args); err == nil || !strings.Contains(err.Error(), "is kube-proxy's") {
				t.Errorf("%s %s: got %v, expected a refusal of the port", trialFlag, args, err)
			}
		}
	}
}

func TestInvalidTrialAndServerFlags(t *testing.T) {
	for args, expected := range map[string]string{
		"--service-proxy-name=":                 "--service-proxy-name: it is empty",
		"--service-proxy-name=a/b":              "is not a label value",
		"--service-proxy-name=a --dry-run":      "--dry-run: it excludes",
		"--api-servers=a --master=https://b":    "--api-servers: it excludes --master",
		"--api-servers=a,,b":                    "entry 2 has no valid host",
		"--api-servers=http://a":                `entry 1 has the scheme "http"`,
		"--api-servers=a:65536":                 "out of range",
		"--api-servers=fd00::1":                 "entry 1 ",
		"--api-servers=https://user:secret@a:1": "entry 1 has a user",
	} {
		if _, err := load(t, "", args); err == nil || !strings.Contains(err.Error(), expected) || strings.Contains(err.Error(), "secret") {
			t.Errorf("%s: got %v, expected %q", args, err, expected)
		}
	}
}

func TestAPIServersAreNormalized(t *testing.T) {
	got := mustLoad(t, "", "--api-servers=https://a.example:6443/,192.0.2.1,[fd00::1]:6443,a.example:6443").Client.Servers
	if expected := []string{"a.example:6443", "192.0.2.1:443", "[fd00::1]:6443"}; !slices.Equal(got, expected) {
		t.Errorf("got %q, expected %q", got, expected)
	}
}
