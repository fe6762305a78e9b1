package sysctl

import (
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"os"
	"path/filepath"
	"runtime"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"
	"k8s.io/utils/cpuset"

	"sluice/internal/config"
	"sluice/internal/linux/kernel"
	"sluice/internal/linux/nfnetlink"
)

// maxScaledConntrackEntries caps the part of nf_conntrack_max that follows from the CPU count, as in kube-proxy.
const maxScaledConntrackEntries = 1 << 20

// SetOOMScore sets the process's oom_score_adj.
func SetOOMScore(score int) error {
	_, err := writeIfNeeded("/proc/self/oom_score_adj", score, isDifferent)
	return err
}

// Apply sets all that the settings ask for. It writes only those that differ, so after --init-only it needs no privilege.
func Apply(cfg *config.Config, groups Groups) error {
	err := applyConntrack(cfg.Conntrack)
	if groups.IPVS {
		err = errors.Join(err, applyIPVS(cfg.IPVS))
	}
	if groups.PortReuse {
		reuseClosedPorts()
	}
	return err
}

// reuseClosedPorts frees a closed connection's port after a second, not a minute. Otherwise the relay runs out at
// about 470 connections a second to one backend. Only the kernel's default, which does so for loopback alone, is changed.
func reuseClosedPorts() {
	const name, loopbackOnly = "tcp_tw_reuse", 2
	switch written, err := writeIfNeeded("/proc/sys/net/ipv4/"+name, 1, func(current, _ int) bool { return current == loopbackOnly }); {
	case err != nil:
		slog.Warn("Cannot set a sysctl, so a busy backend may use up the node's ports", "sysctl", name, "err", err)
	case written:
		slog.Info("Set sysctl", "sysctl", name, "value", 1)
	}
}

// applyConntrack applies the settings, and loads the conntrack module if it has to.
func applyConntrack(c config.Conntrack) error {
	dir := conntrackSysctls("/proc/sys/net/netfilter")
	if _, err := os.Stat(dir.getPath("count")); err != nil {
		loadConntrack()
	}
	return dir.apply(c, countHostCPUs())
}

// loadConntrack asks ctnetlink for its counters, which makes the kernel load the
// host's modules. If that fails, the settings are found missing and reported.
func loadConntrack() {
	const getStats = 4 // IPCTNL_MSG_CT_GET_STATS_CPU
	var conn nfnetlink.Conn
	defer conn.Close()
	_ = conn.Dump(nfnetlink.Message{Subsystem: unix.NFNL_SUBSYS_CTNETLINK, Command: getStats}, func(nfnetlink.Message) {})
}

// countHostCPUs counts the machine's CPUs, of which the process may be confined to a few.
func countHostCPUs() int {
	online, _ := os.ReadFile("/sys/devices/system/cpu/online")
	cpus, _ := cpuset.Parse(strings.TrimSpace(string(online)))
	return max(cpus.Size(), runtime.NumCPU())
}

// conntrackSysctls is the directory of the nf_conntrack_* files.
type conntrackSysctls string

func (s conntrackSysctls) getPath(name string) string {
	return filepath.Join(string(s), "nf_conntrack_"+name)
}

func (s conntrackSysctls) apply(c config.Conntrack, cpus int) error {
	var errs []error
	if c.MaxPerCore > 0 {
		limit := max(min(c.MaxPerCore*cpus, maxScaledConntrackEntries), c.Min)
		errs = append(errs, s.set("max", limit, isBelow, "conntrack.maxPerCore"))
		// The module's hashsize, by a name that needs no writable /sys. A small table is only slower.
		if err := s.set("buckets", limit/4, isBelow, "conntrack.maxPerCore"); err != nil && errs[0] == nil {
			slog.Warn("Cannot grow the conntrack hash table", "err", err)
		}
	}
	liberal := 0
	if c.TCPBeLiberal {
		liberal = 1
	}
	return errors.Join(append(errs,
		s.set("tcp_timeout_established", kernel.RoundUpToSeconds(c.TCPEstablished), isDifferent, "conntrack.tcpEstablishedTimeout"),
		s.set("tcp_timeout_close_wait", kernel.RoundUpToSeconds(c.TCPCloseWait), isDifferent, "conntrack.tcpCloseWaitTimeout"),
		s.set("tcp_be_liberal", liberal, isDifferent, "conntrack.tcpBeLiberal"),
		s.set("udp_timeout", kernel.RoundUpToSeconds(c.UDP), isDifferent, "conntrack.udpTimeout"),
		s.set("udp_timeout_stream", kernel.RoundUpToSeconds(c.UDPStream), isDifferent, "conntrack.udpStreamTimeout"),
	)...)
}

// set writes a sysctl, unless expected is 0. field is the setting that asks for it.
func (s conntrackSysctls) set(name string, expected int, needed func(current, expected int) bool, field string) error {
	if expected == 0 {
		return nil
	}
	path := s.getPath(name)
	written, err := writeIfNeeded(path, expected, needed)
	switch {
	case errors.Is(err, fs.ErrNotExist):
		slog.Warn("The kernel does not offer a conntrack setting", "sysctl", filepath.Base(path))
	case err != nil:
		return fmt.Errorf("cannot set %s to %d: %w; run --init-only with full privileges first, or turn off %s with a zero value", filepath.Base(path), expected, err, field)
	case written:
		slog.Info("Set sysctl", "sysctl", filepath.Base(path), "value", expected)
	}
	return nil
}

func isDifferent(current, expected int) bool { return current != expected }
func isBelow(current, expected int) bool     { return current < expected }

// writeIfNeeded writes expected to a kernel file that holds a number, if that is needed.
func writeIfNeeded(path string, expected int, needed func(current, expected int) bool) (written bool, err error) {
	text, err := os.ReadFile(path)
	if err != nil {
		return false, err
	}
	current, err := strconv.Atoi(strings.TrimSpace(string(text)))
	if err != nil || !needed(current, expected) {
		return false, err
	}
	return true, os.WriteFile(path, []byte(strconv.Itoa(expected)), 0o644)
}
