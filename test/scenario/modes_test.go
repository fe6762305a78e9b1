//go:build linux

package scenario

import (
	"cmp"

	"sluice/internal/linux/lvs"
	"sluice/internal/linux/testbed"
)

// A trait is something that only some modes have. A scenario asks for one with `requires`.
type trait string

const (
	kernelPath   trait = "kernel"        // no relay: source addresses survive, and connections outlive the process
	sctpTraffic  trait = "sctp"          // it translates SCTP
	allAddresses trait = "all-addresses" // NodePorts are on every address by default
	localhost    trait = "localhost"     // NodePorts are on 127.0.0.1 by default
	primaryOnly  trait = "primary-only"  // NodePorts are only on the node's own IPs by default

	consistentHash   trait = "consistent-hash" // it has that algorithm
	leastConnections trait = "least-connections"

	separateAffinity trait = "separate-affinity" // each frontend has its own affinity entries, which last while their connections are tracked
	afterNAT         trait = "after-nat"         // it takes a retransmitted SYN even if conntrack holds that as untranslated
	singleAddresses  trait = "single-addresses"  // NodePorts do not answer on a prefix that is local by a route
	portClash        trait = "port-clash"        // two connections from one source port to one backend conflict
	drains           trait = "drains"            // its connections do not pass to the next mode, and so its state stays until they end
)

var traits = []trait{
	kernelPath, sctpTraffic, allAddresses, localhost, primaryOnly, consistentHash, leastConnections,
	separateAffinity, afterNAT, singleAddresses, portClash, drains,
}

// facilities probes the machine for what some modes and traits depend on.
var facilities = map[string]func() error{
	"br_netfilter":      testbed.CanBridge,
	"bpf":               testbed.CanUseBPF,
	"ipvs":              lvs.Load,
	string(sctpTraffic): testbed.HasSCTP,
}

// mode is one way to run the proxy.
type mode struct {
	name         string
	proxy        testbed.Proxy // without its Path
	traits       []trait
	requirements []string // keys of facilities
	// iptablesBackend is the one that the node's other software uses; empty means nft.
	iptablesBackend string
	// subset, unless empty, is a pattern of the scenarios that the mode runs without -all-modes. It is
	// for a variant of another mode's data plane, and selects those in which the two can differ.
	subset string

	// Shell commands for a node.
	setupScript   string // runs before the proxy first starts
	driftScript   string // destroys the mode's kernel state, as a firewall reload would
	residueScript string // prints something as long as any of that state is there
}

func (m mode) withSubset(pattern string) mode {
	m.subset = pattern
	return m
}

// defineIPTables defines shell functions for the node's iptables: ipt4, ipt6, and ipt for both.
func (m mode) defineIPTables() string {
	backend := cmp.Or(m.iptablesBackend, "nft")
	return `ipt4() { iptables-` + backend + ` -w "$@"; }; ipt6() { ip6tables-` + backend + ` -w "$@"; }; ipt() { ipt4 "$@"; ipt6 "$@"; }; `
}

const (
	nftDriftScript   = "nft flush ruleset"
	nftResidueScript = "nft list tables | sed -n /sluice/p"
)

var modes = []mode{
	{
		name:        "nftables",
		subset:      "^(cleanup|cluster-ip|external-cluster|flushed|health-check|neighbour-.*|nodeport-.*|sctp)$",
		proxy:       testbed.Proxy{Mode: "nftables"},
		traits:      []trait{kernelPath, sctpTraffic, primaryOnly, consistentHash},
		driftScript: nftDriftScript, residueScript: nftResidueScript,
	},
	ebpfMode("all"),
	ebpfMode("off").withSubset("^(cluster-ip|hairpin|long-lived|restart|tcp-established|udp-stale)$"),
	iptablesMode("nft"),
	iptablesMode("legacy").withSubset("^(affinity.*|cleanup|commands|external-local|flushed|many-backends|neighbour-.*|no-endpoints|nodeport-localhost|restart|rollout|sctp|source-ranges)$"),
	{
		name:        "userspace",
		proxy:       testbed.Proxy{Mode: "userspace"},
		traits:      []trait{allAddresses, localhost, consistentHash, leastConnections},
		driftScript: nftDriftScript, residueScript: nftResidueScript,
	},
	{
		name:        "unset",
		traits:      []trait{kernelPath, sctpTraffic, allAddresses, localhost, consistentHash},
		driftScript: nftDriftScript, residueScript: nftResidueScript,
	},
	{
		name:            "unset-legacy",
		traits:          []trait{kernelPath, sctpTraffic, allAddresses, localhost, consistentHash},
		iptablesBackend: "legacy", subset: "^neighbour-",
		setupScript: iptablesMode("legacy").setupScript,
		driftScript: nftDriftScript, residueScript: nftResidueScript,
	},
	{
		name:         "ipvs",
		proxy:        testbed.Proxy{Mode: "ipvs"},
		traits:       []trait{kernelPath, sctpTraffic, allAddresses, separateAffinity, afterNAT, singleAddresses, portClash, drains, consistentHash, leastConnections},
		requirements: []string{"ipvs"},
		driftScript:  "nft flush ruleset; ipvsadm -C; ipset flush; ip link del kube-ipvs0; ip route flush table local proto 85",
		residueScript: "ipvsadm -Sn; ipset list -n; ip link show type dummy; ip route show table all proto 85; ip -6 route show table all proto 85; " +
			"{ iptables-save; ip6tables-save; } 2>&1 | sed -n /SLUICE/p",
	},
}

// iptablesMode chooses the back end as kubelet does, with a hint.
func iptablesMode(backend string) mode {
	forEach := func(command string) string {
		return "for ipt in iptables-" + backend + " ip6tables-" + backend + "; do " + command + "; done"
	}
	return mode{
		name:            "iptables-" + backend,
		proxy:           testbed.Proxy{Mode: "iptables"},
		traits:          []trait{kernelPath, sctpTraffic, allAddresses, localhost},
		iptablesBackend: backend,
		setupScript:     forEach("$ipt -w -t mangle -N KUBE-IPTABLES-HINT"),
		driftScript:     forEach("$ipt -w -t nat -F; $ipt -w -F"),
		residueScript:   forEach("$ipt-save 2>&1 | sed -n /SLUICE/p"),
	}
}

func ebpfMode(socketLB string) mode {
	return mode{
		name:         "ebpf-sockets-" + socketLB,
		proxy:        testbed.Proxy{Mode: "ebpf", Args: []string{"--socket-lb=" + socketLB}},
		traits:       []trait{kernelPath, sctpTraffic, allAddresses, localhost, consistentHash},
		requirements: []string{"bpf"},
		driftScript:  nftDriftScript, residueScript: nftResidueScript,
	}
}
