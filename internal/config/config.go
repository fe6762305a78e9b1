// Package config reads kube-proxy's flags and configuration file, and Sluice's own flags.
package config

import (
	"log/slog"
	"net/netip"
	"time"

	"sluice/internal/netutil"
	"sluice/internal/observability/logging"
	"sluice/internal/planner"
)

// Mode names a data plane.
type Mode string

// The modes. Auto is nftables, or iptables where the kernel lacks it, with what
// users of kube-proxy's iptables mode rely on.
const (
	Auto      Mode = ""
	NFTables  Mode = "nftables"
	EBPF      Mode = "ebpf"
	IPTables  Mode = "iptables"
	IPVS      Mode = "ipvs"
	Userspace Mode = "userspace"
)

// SocketLB says whose sockets ebpf mode translates as they connect.
type SocketLB string

// The choices.
const (
	SocketLBAuto SocketLB = "auto" // pods', where that is safe
	SocketLBHost SocketLB = "host" // the node's
	SocketLBAll  SocketLB = "all"  // both
	SocketLBOff  SocketLB = "off"
)

// Config is the validated settings, with defaults and precedence applied and
// each per-mode value taken from the section that Mode reads.
type Config struct {
	Mode Mode
	// KubeProxyMode is the mode that the file or flag names, whatever SLUICE_PROXY_MODE says.
	// kube-proxy would run it after a rollback; for kube-proxy, Auto means iptables.
	KubeProxyMode Mode

	DryRun    bool
	ProxyName string // unless empty, only the Services with this service-proxy-name label are served

	Manifests string // a file or directory to serve from, in place of an API server
	Client    Client

	Policy        planner.Config // all but Families, which the agent finds out
	MasqueradeBit uint8
	// LocalhostNodePorts says for each family whether NodePorts answer on loopback addresses.
	// It already accounts for Mode, Policy.NodePorts and the feature gates.
	LocalhostNodePorts [netutil.NumFamilies]bool
	SyncPeriod         time.Duration

	HealthzAddress string // host:port; empty turns the server off
	MetricsAddress string // likewise
	BindHardFail   bool
	Profiling      bool
	Configz        []byte            // the body of /configz
	FlagValues     map[string]string // for /flagz
	AdminSocket    string            // empty turns it off
	ServiceMetrics int               // how many Services may have series of their own

	IPVS           IPVSOptions // ExcludeCIDRs also binds a migration in another mode
	Userspace      UserspaceOptions
	SocketLB       SocketLB
	Conntrack      Conntrack
	OOMScoreAdj    int
	WindowsService bool // false on other systems
	Logging        logging.Options

	File    File   // what --config named; zero without it
	YAML    []byte // the effective settings, as a file for --config
	Notices []Notice
}

// OwnsNode is false for a process that runs beside the node's proxy, and leaves its rules, ports and sysctls alone.
func (c *Config) OwnsNode() bool { return !c.DryRun && c.ProxyName == "" }

// NeedsAcceptRules reports whether Service traffic gets accept rules in iptables. It is false where kube-proxy would write none.
func (c *Config) NeedsAcceptRules() bool { return c.Mode != NFTables }

// Client says how to reach the API server.
type Client struct {
	Kubeconfig string
	Master     string
	Servers    []string // host:port; unless empty, they replace the address that comes with the credentials
	QPS        float32
	Burst      int
}

// Conntrack holds the kernel's connection tracking settings. A zero value leaves one as it is.
type Conntrack struct {
	MaxPerCore     int
	Min            int // the floor of MaxPerCore times the CPUs; unused if MaxPerCore is 0
	TCPEstablished time.Duration
	TCPCloseWait   time.Duration
	TCPBeLiberal   bool
	UDP            time.Duration
	UDPStream      time.Duration
}

// IPVSOptions holds the settings of ipvs mode. A zero timeout leaves the kernel's as it is.
type IPVSOptions struct {
	Scheduler     string // never empty
	StrictARP     bool
	ExcludeCIDRs  []netip.Prefix
	TCPTimeout    time.Duration
	TCPFinTimeout time.Duration
	UDPTimeout    time.Duration
}

// UserspaceOptions holds the settings of userspace mode.
type UserspaceOptions struct {
	Ports          PortRange
	UDPIdleTimeout time.Duration // 0 leaves the choice to the relay
	// ListenOnly opens sockets and changes nothing else, whatever the process may do. The demo sets it.
	ListenOnly bool
}

// PortRange includes both its ends. The zero value lets the kernel choose ports.
type PortRange struct {
	First, Last uint16
}

// Notice is something to tell the operator about the settings, once logging is set up.
type Notice struct {
	Level   slog.Level
	Message string
	Setting string
}
