package sysctl

import (
	"errors"
	"fmt"
	"log/slog"
	"os"
	"strings"

	"sluice/internal/config"
	"sluice/internal/linux/kernel"
	"sluice/internal/linux/lvs"
	"sluice/internal/linux/rtnetlink"
)

func applyIPVS(options config.IPVSOptions) error {
	if err := lvs.Load(); err != nil && !lvs.Loaded() {
		return fmt.Errorf("mode ipvs needs IPVS in the kernel: %w; load the kernel module ip_vs, or choose another mode", err)
	}
	var failures error
	for name, expected := range buildIPVSSysctls(options, kernel.GetRelease()) {
		written, err := writeIfNeeded("/proc/sys/"+strings.ReplaceAll(name, ".", "/"), expected, isDifferent)
		if err != nil {
			failures = errors.Join(failures, fmt.Errorf("cannot set %s to %d: %w; run --init-only with full privileges first", name, expected, err))
		} else if written {
			slog.Info("Set sysctl", "sysctl", name, "value", expected)
		}
	}
	enableIPv6OnLink()
	return failures
}

// enableIPv6OnLink serves a node that has IPv6, but turns it off on new interfaces. The IPv6 routes are on such an interface.
func enableIPv6OnLink() {
	disabled, _ := os.ReadFile("/proc/sys/net/ipv6/conf/default/disable_ipv6")
	if strings.TrimSpace(string(disabled)) != "1" || !rtnetlink.HasIPv6() {
		return
	}
	_, err := lvs.EnsureLink()
	if err == nil {
		_, err = writeIfNeeded(lvs.DisableIPv6Sysctl, 0, isDifferent)
	}
	if err != nil {
		slog.Warn("Cannot enable IPv6 on an interface", "interface", lvs.LinkName, "err", err)
	}
}

func buildIPVSSysctls(options config.IPVSOptions, release kernel.Release) map[string]int {
	sysctls := map[string]int{
		"net.ipv4.ip_forward":                   1,
		"net.ipv4.vs.conntrack":                 1, // or nothing could be masqueraded
		"net.ipv4.vs.expire_nodest_conn":        1,
		"net.ipv4.vs.expire_quiescent_template": 1, // affinity lets go of a backend of weight 0
		"net.ipv4.vs.conn_reuse_mode":           1, // a reused source port is scheduled anew
	}
	// Before 5.9 the kernel drops the SYN to do that, which delays the connection by a second.
	if release.Before(5, 9) {
		sysctls["net.ipv4.vs.conn_reuse_mode"] = 0
	}
	if options.StrictARP {
		sysctls["net.ipv4.conf.all.arp_ignore"], sysctls["net.ipv4.conf.all.arp_announce"] = 1, 2
	}
	return sysctls
}
