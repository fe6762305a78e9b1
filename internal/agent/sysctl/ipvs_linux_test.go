package sysctl

import (
	"testing"

	"sluice/internal/config"
	"sluice/internal/linux/kernel"
)

func TestPortReuseFollowsTheKernel(t *testing.T) {
	for release, expected := range map[kernel.Release]int{"4.19.0-27-amd64": 0, "5.8.18": 0, "5.9.0": 1, "5.15.0-1051-aws": 1, "6.1.0": 1} {
		if actual := buildIPVSSysctls(config.IPVSOptions{}, release)["net.ipv4.vs.conn_reuse_mode"]; actual != expected {
			t.Errorf("Linux %s: conn_reuse_mode is %d, expected %d", release, actual, expected)
		}
	}
}
