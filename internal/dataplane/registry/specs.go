package registry

import (
	"slices"

	"sluice/internal/agent/sysctl"
	"sluice/internal/config"
	"sluice/internal/dataplane"
	"sluice/internal/dataplane/hostfirewall"
	"sluice/internal/model"
)

// ModeSpec declares what a mode provides, and what it needs from the rest of the program.
// Specs exist on every system, so that the offline commands can plan for a Linux mode.
type ModeSpec struct {
	Mode         config.Mode
	Capabilities model.Capabilities
	// FailureMetric is the suffix of kube-proxy's counter of failed writes in this mode, if it has one.
	FailureMetric string
	Sysctls       sysctl.Groups

	// minKernel is the oldest kernel on which the mode is selected automatically.
	minKernel kernelVersion
	// fasterMode is a mode that docs/performance.md shows to be faster.
	fasterMode config.Mode
	// includes is a mode whose kernel state this one uses, and which must not be removed beside it.
	includes config.Mode
	// translator selects the rollback markers in iptables' nat table.
	translator hostfirewall.Translator
	// adoptsIPVS means that kube-proxy's virtual servers are kept at a take-over, not drained.
	adoptsIPVS bool
	// usesBPF means that the pinned BPF objects must stay.
	usesBPF bool
	// coexists means that the mode can keep its state apart from that of the node's proxy, for --service-proxy-name.
	coexists bool
	// runsUnprivileged means that the mode serves without NET_ADMIN too.
	runsUnprivileged bool
}

var modeSpecs = []ModeSpec{{
	Mode: config.NFTables, Capabilities: dataplane.NFTablesCapabilities, FailureMetric: "nftables_sync_failures_total",
	translator: hostfirewall.NFTables, minKernel: kernelVersion{5, 13}, coexists: true,
}, {
	Mode: config.IPTables, Capabilities: dataplane.IPTablesCapabilities, FailureMetric: "iptables_restore_failures_total",
	translator: hostfirewall.IPTables, fasterMode: config.NFTables,
}, {
	Mode: config.IPVS, Capabilities: dataplane.IPVSCapabilities, FailureMetric: "iptables_restore_failures_total",
	translator: hostfirewall.IPVS, adoptsIPVS: true, Sysctls: sysctl.Groups{IPVS: true},
}, {
	Mode: config.EBPF, Capabilities: dataplane.NFTablesCapabilities,
	translator: hostfirewall.NFTables, includes: config.NFTables, usesBPF: true,
}, {
	Mode: config.Userspace, Capabilities: dataplane.UserspaceCapabilities,
	fasterMode: config.NFTables, runsUnprivileged: true, Sysctls: sysctl.Groups{PortReuse: true},
}}

// GetSpec returns the first spec for config.Auto.
func GetSpec(mode config.Mode) ModeSpec {
	return modeSpecs[max(0, slices.IndexFunc(modeSpecs, func(spec ModeSpec) bool { return spec.Mode == mode }))]
}

// GetCapabilities returns the capabilities of a mode without creating its data plane. For config.Auto it assumes nftables.
func GetCapabilities(mode config.Mode) model.Capabilities { return GetSpec(mode).Capabilities }
