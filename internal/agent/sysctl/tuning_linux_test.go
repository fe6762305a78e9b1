package sysctl

import (
	"maps"
	"os"
	"strings"
	"testing"
	"time"

	"sluice/internal/config"
)

// The limits belong to the whole machine, so a directory stands in for /proc.
func TestApply(t *testing.T) {
	type values = map[string]string
	before := values{
		"max": "200000\n", "buckets": "65536\n", "tcp_be_liberal": "0\n", "udp_timeout": "30\n", "udp_timeout_stream": "120\n",
		"tcp_timeout_established": "432000\n", "tcp_timeout_close_wait": "60\n",
	}
	for name, test := range map[string]struct {
		settings config.Conntrack
		written  values
	}{
		"zero leaves all":     {config.Conntrack{Min: 1 << 20}, nil},
		"by CPUs":             {config.Conntrack{MaxPerCore: 100000, Min: 1}, values{"max": "400000", "buckets": "100000"}},
		"capped":              {config.Conntrack{MaxPerCore: 1 << 19}, values{"max": "1048576", "buckets": "262144"}},
		"floor above the cap": {config.Conntrack{MaxPerCore: 1 << 19, Min: 2000000}, values{"max": "2000000", "buckets": "500000"}},
		"by the floor":        {config.Conntrack{MaxPerCore: 1, Min: 220000}, values{"max": "220000"}},
		"never lowered":       {config.Conntrack{MaxPerCore: 32768, Min: 131072}, nil},
		"what already hold":   {config.Conntrack{TCPCloseWait: time.Minute, UDP: 30 * time.Second}, nil},
		"timeouts": {
			config.Conntrack{TCPEstablished: time.Hour, TCPCloseWait: time.Second, TCPBeLiberal: true, UDP: time.Millisecond, UDPStream: time.Minute},
			values{"tcp_timeout_established": "3600", "tcp_timeout_close_wait": "1", "tcp_be_liberal": "1", "udp_timeout": "1", "udp_timeout_stream": "60"},
		},
	} {
		dir := conntrackSysctls(t.TempDir())
		for sysctl, value := range before {
			if err := os.WriteFile(dir.getPath(sysctl), []byte(value), 0o644); err != nil {
				t.Fatal(err)
			}
		}
		if err := dir.apply(test.settings, 4); err != nil {
			t.Fatalf("%s: %v", name, err)
		}
		expected := maps.Clone(before)
		maps.Copy(expected, test.written)
		for sysctl, value := range expected {
			if actual, _ := os.ReadFile(dir.getPath(sysctl)); string(actual) != value {
				t.Errorf("%s: %s is %q, expected %q", name, sysctl, actual, value)
			}
		}
	}
}

func TestMissingSysctlIsNoFailure(t *testing.T) {
	dir := t.TempDir()
	err := conntrackSysctls(dir).apply(config.Conntrack{MaxPerCore: 1, Min: 8, UDP: time.Second}, 1)
	if created, _ := os.ReadDir(dir); err != nil || len(created) > 0 {
		t.Errorf("got %v, and files %v", err, created)
	}
}

func TestErrorNamesTheRemediation(t *testing.T) {
	dir := conntrackSysctls(t.TempDir())
	if err := os.Mkdir(dir.getPath("max"), 0o755); err != nil {
		t.Fatal(err)
	}
	if err := dir.apply(config.Conntrack{MaxPerCore: 1}, 1); err == nil || !strings.Contains(err.Error(), "conntrack.maxPerCore") {
		t.Errorf("got %v", err)
	}
}
