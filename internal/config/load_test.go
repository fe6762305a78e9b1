package config

import (
	"log/slog"
	"net/netip"
	"os"
	"path/filepath"
	"reflect"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/spf13/pflag"

	"sluice/internal/model"
	"sluice/internal/netutil"
	"sluice/internal/observability/logging"
	"sluice/internal/planner"
)

const header = "apiVersion: " + apiVersion + "\nkind: " + kind + "\n"

func writeFile(t *testing.T, content string) string {
	t.Helper()
	path := filepath.Join(t.TempDir(), "config.conf")
	if err := os.WriteFile(path, []byte(content), 0o644); err != nil {
		t.Fatal(err)
	}
	return path
}

// load reads flags, and a whole file unless that is empty.
func load(t *testing.T, file, args string) (*Config, error) {
	t.Helper()
	set := pflag.NewFlagSet("test", pflag.ContinueOnError)
	flags := AddFlags(set)
	words := strings.Fields(args)
	if file != "" {
		words = append(words, "--config="+writeFile(t, file))
	}
	if err := set.Parse(words); err != nil {
		return nil, err
	}
	return flags.Load()
}

func mustLoad(t *testing.T, file, args string) *Config {
	t.Helper()
	cfg, err := load(t, file, args)
	if err != nil {
		t.Fatal(err)
	}
	return cfg
}

// getEffectiveConfig leaves out what only tells how the settings were given.
func getEffectiveConfig(cfg *Config) Config {
	c := *cfg
	c.File, c.YAML, c.Configz, c.Notices, c.FlagValues, c.KubeProxyMode = File{}, nil, nil, nil, nil, Auto
	return c
}

func loadDefaults(t *testing.T) Config {
	host, err := os.Hostname()
	if err != nil {
		t.Fatal(err)
	}
	return Config{
		Client:             Client{QPS: 5, Burst: 10},
		Policy:             planner.Config{NodeName: strings.ToLower(host), ProxyPorts: []uint16{10256, 10249}},
		MasqueradeBit:      14,
		LocalhostNodePorts: [2]bool{true, false},
		SyncPeriod:         30 * time.Second,
		AdminSocket:        DefaultAdminSocket(),
		SocketLB:           SocketLBAuto,
		ServiceMetrics:     500,
		HealthzAddress:     "0.0.0.0:10256",
		MetricsAddress:     "127.0.0.1:10249",
		IPVS:               IPVSOptions{Scheduler: "rr"},
		Conntrack:          Conntrack{MaxPerCore: 32768, Min: 131072, TCPEstablished: 24 * time.Hour, TCPCloseWait: time.Hour},
		OOMScoreAdj:        -999,
	}
}

func mustParsePrefixes(cidrs ...string) (all []netip.Prefix) {
	for _, cidr := range cidrs {
		all = append(all, netip.MustParsePrefix(cidr))
	}
	return all
}

func applyNFTablesDefaults(c *Config) {
	c.Mode, c.Policy.NodePorts.Primary, c.LocalhostNodePorts[netutil.IPv4] = NFTables, true, false
}

func TestLoad(t *testing.T) {
	const sections = "iptables: {syncPeriod: 2s, masqueradeBit: 2, masqueradeAll: true}\n" +
		"nftables: {syncPeriod: 3s, masqueradeBit: 3}\nipvs: {syncPeriod: 4s}\n"
	iptablesSection := func(mode Mode) func(*Config) {
		return func(c *Config) {
			c.Mode, c.SyncPeriod, c.MasqueradeBit, c.Policy.MasqueradeAll = mode, 2*time.Second, 2, true
		}
	}
	for name, test := range map[string]struct {
		file, args, env string
		expected        func(*Config)
	}{
		"no flags":        {expected: func(*Config) {}},
		"zeros in a file": {file: "metricsBindAddress: ''\niptables: {syncPeriod: 0s, masqueradeBit: null}\nclientConnection: {qps: 0}\nipvs:", expected: func(*Config) {}},
		"explicit zeros": {file: "oomScoreAdj: 0\niptables: {masqueradeBit: 0, localhostNodePorts: false}\nconntrack: {maxPerCore: 0, min: 0, tcpEstablishedTimeout: 0s, tcpCloseWaitTimeout: 0s}",
			expected: func(c *Config) {
				c.OOMScoreAdj, c.MasqueradeBit, c.LocalhostNodePorts[netutil.IPv4], c.Conntrack = 0, 0, false, Conntrack{}
			}},
		"unset mode's section": {file: sections, expected: iptablesSection(Auto)},
		"ebpf's section":       {file: sections + "mode: ebpf", expected: iptablesSection(EBPF)},
		"nftables' section": {file: sections + "mode: nftables",
			expected: func(c *Config) { applyNFTablesDefaults(c); c.SyncPeriod, c.MasqueradeBit = 3*time.Second, 3 }},
		"ipvs' section": {file: sections + "mode: ipvs",
			expected: func(c *Config) {
				iptablesSection(IPVS)(c)
				c.SyncPeriod, c.LocalhostNodePorts[netutil.IPv4] = 4*time.Second, false
			}},
		"variable over file": {file: sections + "mode: nftables", env: "ebpf", expected: iptablesSection(EBPF)},
		"variable over flag": {args: "--proxy-mode=ipvs", env: "nftables", expected: applyNFTablesDefaults},
		"auto over iptables": {file: sections + "mode: iptables", env: "auto", expected: iptablesSection(Auto)},
		"auto over ipvs":     {file: sections + "mode: ipvs", env: "auto", expected: iptablesSection(Auto)},
		"auto over nftables": {file: sections + "mode: nftables", env: "auto",
			expected: func(c *Config) {
				applyNFTablesDefaults(c)
				c.Mode, c.SyncPeriod, c.MasqueradeBit = Auto, 3*time.Second, 3
			}},
		"auto over nftables flags": {args: "--proxy-mode=nftables --masquerade-all --iptables-masquerade-bit=3", env: "auto",
			expected: func(c *Config) { applyNFTablesDefaults(c); c.Mode, c.Policy.MasqueradeAll = Auto, true }},
		"primary and localhost": {args: "--nodeport-addresses=primary,localhost",
			expected: func(c *Config) {
				c.Policy.NodePorts = model.NodePortAddresses{Primary: true, CIDRs: mustParsePrefixes("127.0.0.0/8", "::1/128")}
			}},
		"localhost in nftables mode without the gate": {file: "mode: nftables\nnodePortAddresses: [primary, localhost]",
			expected: func(c *Config) {
				applyNFTablesDefaults(c)
				c.Policy.NodePorts.CIDRs = mustParsePrefixes("127.0.0.0/8", "::1/128")
			}},
		"localhost in nftables mode with the gate": {
			file: "mode: nftables\nnodePortAddresses: [primary, localhost]\nfeatureGates: {KubeProxyNFTablesLocalhostNodePorts: true}",
			expected: func(c *Config) {
				applyNFTablesDefaults(c)
				c.Policy.NodePorts.CIDRs, c.LocalhostNodePorts = mustParsePrefixes("127.0.0.0/8", "::1/128"), [2]bool{true, true}
			}},
		"all does not name loopback for the gate": {file: "mode: nftables\nnodePortAddresses: [all]\nfeatureGates: {AllAlpha: true}",
			expected: func(c *Config) {
				applyNFTablesDefaults(c)
				c.Policy.NodePorts = model.NodePortAddresses{CIDRs: mustParsePrefixes("0.0.0.0/0", "::/0")}
			}},
		"external IPs gate": {args: "--feature-gates=AllowServiceExternalIPs=false", expected: func(c *Config) { c.Policy.IgnoreExternalIPs = true }},
		"iptables flags drive nftables, but for the bit": {args: "--proxy-mode=nftables --iptables-sync-period=7s --masquerade-all --iptables-masquerade-bit=3",
			expected: func(c *Config) { applyNFTablesDefaults(c); c.SyncPeriod, c.Policy.MasqueradeAll = 7*time.Second, true }},
		"a file replaces most flags": {
			file: "hostnameOverride: a\nlogging: {verbosity: 1, format: json}",
			args: "--kubeconfig=k --proxy-mode=ipvs --hostname_override=Node-B -v=4 --vmodule=x*=5 --master=m --manifests=dir",
			expected: func(c *Config) {
				c.Policy.NodeName, c.Client.Master, c.Manifests = "node-b", "m", "dir"
				c.Logging = logging.Options{JSON: true, Verbosity: 4, Files: []logging.FileVerbosity{{Pattern: "x*", Verbosity: 5}}}
			}},
		"an empty override": {file: "hostnameOverride: ' A '", args: "--hostname-override=", expected: func(c *Config) { c.Policy.NodeName = "a" }},
		"IPv6 listeners": {file: "bindAddress: '::'",
			expected: func(c *Config) { c.HealthzAddress, c.MetricsAddress = "[::]:10256", "[::1]:10249" }},
		"a bare listener": {file: "metricsBindAddress: 0.0.0.0", expected: func(c *Config) { c.MetricsAddress = "0.0.0.0:10249" }},
		"port flags": {args: "--healthz-port=0 --metrics-bind-address=::1 --metrics-port=9",
			expected: func(c *Config) { c.HealthzAddress, c.MetricsAddress, c.Policy.ProxyPorts = "", "[::1]:9", []uint16{9} }},
		"node IP": {args: "--bind-address=10.0.0.01", expected: func(c *Config) { c.Policy.NodeIP = netip.MustParseAddr("10.0.0.1") }},
		"dual stack": {file: "clusterCIDR: fd00::1/64, 10.1.2.3/16",
			expected: func(c *Config) {
				c.Policy.LocalTraffic.CIDRs, c.Policy.ClusterCIDRs = [2]netip.Prefix(mustParsePrefixes("10.1.0.0/16", "fd00::/64")), mustParsePrefixes("fd00::/64", "10.1.0.0/16")
			}},
		"node CIDR": {args: "--detect-local-mode=NodeCIDR --cluster-cidr=10.0.0.0/8", expected: func(c *Config) { c.Policy.PodsFromNode, c.Policy.ClusterCIDRs = true, mustParsePrefixes("10.0.0.0/8") }},
		"bridge":    {args: "--detect-local-mode=BridgeInterface --pod-bridge-interface=cni0", expected: func(c *Config) { c.Policy.LocalTraffic.Interface = "cni0" }},
		"prefix":    {args: "--detect-local-mode=InterfaceNamePrefix --pod-interface-name-prefix=cali", expected: func(c *Config) { c.Policy.LocalTraffic.InterfacePrefix = "cali" }},
		"NodePorts off loopback": {args: "--nodeport-addresses=10.0.0.0/8",
			expected: func(c *Config) {
				c.Policy.NodePorts.CIDRs, c.LocalhostNodePorts[netutil.IPv4] = mustParsePrefixes("10.0.0.0/8"), false
			}},
		"NodePorts on loopback": {args: "--nodeport-addresses=127.0.0.1/32", expected: func(c *Config) { c.Policy.NodePorts.CIDRs = mustParsePrefixes("127.0.0.1/32") }},
		"NodePorts in IPv6":     {args: "--nodeport-addresses=fd00::/8", expected: func(c *Config) { c.Policy.NodePorts.CIDRs = mustParsePrefixes("fd00::/8") }},
		"userspace": {file: "mode: userspace\nportRange: 40000-40009\nudpIdleTimeout: 250ms",
			expected: func(c *Config) { c.Mode, c.Userspace.Ports = Userspace, PortRange{40000, 40009} }},
		"the UDP timeout flag beside a file": {file: "mode: userspace\nportRange: 40000-40009\nudpIdleTimeout: 250ms", args: "--udp-timeout=2s",
			expected: func(c *Config) {
				c.Mode, c.Userspace = Userspace, UserspaceOptions{Ports: PortRange{40000, 40009}, UDPIdleTimeout: 2 * time.Second}
			}},
		"another mode's section may be invalid": {file: "nftables: {masqueradeBit: 99}\nportRange: x\nipvs: {excludeCIDRs: [x, 10.0.0.0/8]}",
			expected: func(c *Config) { c.IPVS.ExcludeCIDRs = mustParsePrefixes("10.0.0.0/8") }},
	} {
		t.Run(name, func(t *testing.T) {
			t.Setenv(modeVariable, test.env)
			if test.file != "" {
				test.file = header + test.file
			}
			expected := loadDefaults(t)
			test.expected(&expected)
			cfg := mustLoad(t, test.file, test.args)
			if got := getEffectiveConfig(cfg); !reflect.DeepEqual(got, expected) {
				t.Errorf("got  %+v\nexpected %+v", got, expected)
			}
			// A file cannot name these, nor turn a listener off.
			expected.Manifests, expected.Client.Master, expected.Userspace.UDPIdleTimeout = "", "", 0
			if got := getEffectiveConfig(mustLoad(t, string(cfg.YAML), "")); expected.HealthzAddress != "" && !reflect.DeepEqual(got, expected) {
				t.Errorf("written and read again:\ngot  %+v\nexpected %+v", got, expected)
			}
		})
	}
}

func TestKubeProxyModeIgnoresTheVariable(t *testing.T) {
	for _, override := range []string{"", "auto", "ebpf"} {
		t.Setenv(modeVariable, override)
		for _, cfg := range []*Config{mustLoad(t, header+"mode: ipvs", ""), mustLoad(t, "", "--proxy-mode=ipvs")} {
			if cfg.KubeProxyMode != IPVS {
				t.Errorf("%s=%s: KubeProxyMode is %q, expected ipvs", modeVariable, override, cfg.KubeProxyMode)
			}
		}
	}
}

func TestEveryInvalidSettingIsNamed(t *testing.T) {
	for _, test := range []struct{ file, args, expected string }{
		{file: "mode: kernelspace\nbindAddress: x\nhealthzBindAddress: 'host:1'\nmetricsBindAddress: '1.1.1.1:0'\noomScoreAdj: 1001\n" +
			"clusterCIDR: 10.0.0.0/8,11.0.0.0/8\nnodePortAddresses: [primary, secondary]\nconfigSyncPeriod: -1s\nipvs: 3\n" +
			"iptables: {syncPeriod: soon, masqueradeBit: 32, masqueradeAll: 1}\nconntrack: {min: -1, udpTimeout: -1s, maxPerCore: 9999999999}\nlogging: {format: xml}",
			expected: "mode bindAddress healthzBindAddress metricsBindAddress oomScoreAdj clusterCIDR nodePortAddresses configSyncPeriod ipvs " +
				"iptables.syncPeriod iptables.masqueradeBit iptables.masqueradeAll conntrack.min conntrack.udpTimeout conntrack.maxPerCore logging.format"},
		{file: "mode: ipvs\nipvs: {excludeCIDRs: [x], tcpTimeout: -1s, syncPeriod: 1s, minSyncPeriod: 2s}\ndetectLocalMode: Guess",
			expected: "ipvs.excludeCIDRs ipvs.tcpTimeout ipvs.minSyncPeriod detectLocalMode"},
		{file: "detectLocalMode: BridgeInterface\ndetectLocal: {bridgeInterface: \"a\\n-F\"}", expected: "detectLocal.bridgeInterface"},
		{args: "--proxy-mode=nftables --iptables-sync-period=0 --detect-local-mode=InterfaceNamePrefix --nodeport-addresses=10.0.0.1",
			expected: "--iptables-sync-period --pod-interface-name-prefix --nodeport-addresses"},
		{args: "--proxy-mode=userspace --proxy-port-range=9-1 --vmodule=[=1", expected: "--proxy-port-range --vmodule"},
	} {
		if test.file != "" {
			test.file = header + test.file
		}
		_, err := load(t, test.file, test.args)
		if err == nil {
			t.Fatalf("accepted %s %s", test.file, test.args)
		}
		var got []string
		for _, line := range strings.Split(err.Error(), "\n")[1:] {
			name, _, _ := strings.Cut(strings.TrimSpace(line), ":")
			got = append(got, name)
		}
		if !slices.Equal(slices.Sorted(slices.Values(got)), slices.Sorted(strings.FieldsSeq(test.expected))) {
			t.Errorf("expected errors for %s, got %v", test.expected, err)
		}
	}
}

func TestNotices(t *testing.T) {
	cfg := mustLoad(t, header+`
Mode: ipvs
iptables.syncPeriod: 1s
conntrack: {max: 3}
iptables: {minSyncPeriod: 5s}
nftables: {minSyncPeriod: 1s, masqueradeBit: 14, masqueradeAll: true}
logging: {flushFrequency: 5000000000}
clientConnection: {contentType: application/json}
featureGates: {WatchListClient: true, Watch: true}
`, "--kubeconfig=k --boot-id-file=b --healthz-port=9 --metrics-port=10249")
	got := map[string]slog.Level{}
	for _, notice := range cfg.Notices {
		got[notice.Setting] = notice.Level
	}
	warn, info := slog.LevelWarn, slog.LevelInfo
	expected := map[string]slog.Level{
		"Mode": warn, "iptables.syncPeriod": warn, "conntrack.max": warn, "featureGates.Watch": warn, "--kubeconfig": warn,
		"iptables.minSyncPeriod": info, "nftables.masqueradeAll": info, "clientConnection.contentType": info,
		"featureGates.WatchListClient": info, "--boot-id-file": info, "--healthz-port": info,
	}
	if len(cfg.Notices) != len(expected) || !reflect.DeepEqual(got, expected) {
		t.Errorf("got %v, expected %v", cfg.Notices, expected)
	}
}

// A newer upstream type fails this test until its new fields are in the table.
func TestEveryFieldIsASetting(t *testing.T) {
	var d document
	all := d.listSettings()
	var walk func(prefix string, section reflect.Value)
	walk = func(prefix string, section reflect.Value) {
		for field, value := range section.Fields() {
			name, _, _ := strings.Cut(field.Tag.Get("json"), ",")
			switch s := all.findByTarget(value.Addr().Interface()); {
			case field.Name == "TypeMeta":
			case field.Anonymous:
				walk(prefix, value)
			case s == nil && value.Kind() == reflect.Struct:
				walk(prefix+name+".", value)
			case s == nil || s.field != prefix+name:
				t.Errorf("%s%s is bound to %+v", prefix, name, s)
			}
		}
	}
	walk("", reflect.ValueOf(&d).Elem())
}

func TestAllowedExternalIPs(t *testing.T) {
	for args, expected := range map[string][]netip.Prefix{
		"":                            nil,
		"--allowed-external-ips=none": {},
		"--allowed-external-ips=":     {},
		"--allowed-external-ips=192.0.2.9/24,2001:db8::1": mustParsePrefixes("192.0.2.0/24", "2001:db8::1/128"),
	} {
		if got := mustLoad(t, header, args).Policy.ExternalIPs; !reflect.DeepEqual(got, expected) {
			t.Errorf("%q: got %#v", args, got)
		}
	}
}
