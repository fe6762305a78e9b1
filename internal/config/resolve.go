package config

import (
	"cmp"
	"errors"
	"fmt"
	"log/slog"
	"net/netip"
	"os"
	"runtime"
	"slices"
	"strings"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/kube-proxy/config/v1alpha1"

	"sluice/internal/model"
	"sluice/internal/netutil"
	"sluice/internal/observability/logging"
	"sluice/internal/planner"
)

// The ways to recognise traffic from pods.
const (
	byClusterCIDR     v1alpha1.LocalMode = "ClusterCIDR"
	byNodeCIDR        v1alpha1.LocalMode = "NodeCIDR"
	byBridge          v1alpha1.LocalMode = "BridgeInterface"
	byInterfacePrefix v1alpha1.LocalMode = "InterfaceNamePrefix"
)

// section points to the settings that each mode takes from its own part of the file.
type section struct {
	sync, minSync *metav1.Duration
	masqueradeAll bool
	masqueradeBit int32
}

func (d *document) getSection(mode Mode) section {
	ipt, nft := &d.IPTables, &d.NFTables
	switch mode {
	case NFTables:
		return section{&nft.SyncPeriod, &nft.MinSyncPeriod, nft.MasqueradeAll, *nft.MasqueradeBit}
	case IPVS:
		return section{&d.IPVS.SyncPeriod, &d.IPVS.MinSyncPeriod, ipt.MasqueradeAll, *ipt.MasqueradeBit}
	default:
		return section{&ipt.SyncPeriod, &ipt.MinSyncPeriod, ipt.MasqueradeAll, *ipt.MasqueradeBit}
	}
}

// resolve turns the document into a Config, which is valid only if no error was recorded.
func (l *loader) resolve() *Config {
	mode := l.resolveMode()
	l.checkSettings(mode)
	section, client := l.getSection(mode), l.ClientConnection
	l.addError(section.minSync, checkNonNegativeDuration(*section.minSync))
	if section.sync.Duration > 0 && section.minSync.Duration > section.sync.Duration {
		l.addError(section.minSync, fmt.Errorf("%s is longer than the sync period, %s", section.minSync.Duration, section.sync.Duration))
	}
	policy := planner.Config{
		NodeName:          l.resolveNodeName(),
		NodeIP:            l.resolveNodeIP(),
		LocalTraffic:      l.resolveLocalTrafficDetector(),
		PodsFromNode:      l.DetectLocalMode == byNodeCIDR,
		MasqueradeAll:     section.masqueradeAll,
		NodePorts:         l.resolveNodePortAddresses(mode),
		ClusterCIDRs:      parseValidPrefixes(strings.Split(l.ClusterCIDR, ",")),
		ProxyPorts:        l.listProxyPorts(),
		IgnoreExternalIPs: !l.isGateEnabled(externalIPsGate, true),
	}
	return &Config{
		Mode:               mode,
		KubeProxyMode:      l.namedMode,
		Client:             Client{Kubeconfig: client.Kubeconfig, QPS: client.QPS, Burst: int(client.Burst)},
		Policy:             policy,
		MasqueradeBit:      uint8(section.masqueradeBit),
		LocalhostNodePorts: l.resolveLocalhostNodePorts(mode, policy.NodePorts),
		SyncPeriod:         section.sync.Duration,
		HealthzAddress:     l.resolveListener(&l.HealthzBindAddress),
		MetricsAddress:     l.resolveListener(&l.MetricsBindAddress),
		BindHardFail:       l.BindAddressHardFail,
		Profiling:          l.EnableProfiling,
		IPVS:               l.resolveIPVS(mode),
		Userspace:          l.resolveUserspace(mode),
		Conntrack:          l.resolveConntrack(),
		OOMScoreAdj:        int(*l.OOMScoreAdj),
		WindowsService:     l.WindowsRunAsService && runtime.GOOS == "windows",
		Logging:            l.resolveLogging(),
	}
}

func (l *loader) resolveMode() Mode {
	mode := Mode(l.Mode)
	if mode == Auto && runtime.GOOS != "linux" {
		return Userspace // the only mode there
	}
	if slices.Contains(allModes, mode) {
		return mode
	}
	if mode == "kernelspace" {
		l.addError(&l.Mode, errors.New(`"kernelspace" is kube-proxy's mode for Windows HNS, which Sluice does not have; `+
			"on Windows use userspace, or leave it unset"))
		return Auto
	}
	l.addError(&l.Mode, fmt.Errorf("%q is not a mode; use nftables, ebpf, iptables, ipvs or userspace, or leave it unset (%s also takes auto)", mode, modeVariable))
	return Auto
}

// checkSettings checks the settings that mode reads, and names those chosen without effect.
// As in kube-proxy, another mode's section may hold anything.
func (l *loader) checkSettings(mode Mode) {
	for _, s := range l.settings {
		read := slices.Contains(s.modes, mode)
		if read || s.modes == nil {
			l.addError(s.target, s.check())
		}
		if !read && s.isCustom() && s.target != &l.FeatureGates {
			l.addNotice(slog.LevelInfo, NoEffect, l.names[s])
		}
	}
	l.checkGates()
}

func (l *loader) resolveNodeName() string {
	name := l.HostnameOverride
	if name == "" {
		name, _ = os.Hostname() // a failure shows as an empty name
	}
	name = strings.ToLower(strings.TrimSpace(name))
	if name == "" {
		l.addError(&l.HostnameOverride, errors.New("the node's name is empty"))
	}
	return name
}

// resolveNodeIP is the address that bindAddress names, unless that is a wildcard.
func (l *loader) resolveNodeIP() netip.Addr {
	addr, err := netutil.ParseAddrSloppy(l.BindAddress)
	l.addError(&l.BindAddress, err)
	if addr.IsUnspecified() {
		return netip.Addr{}
	}
	return addr
}

func (l *loader) resolveListener(address *string) string {
	if *address == "" {
		return ""
	}
	addr, err := parseAddrPort(*address)
	l.addError(address, err)
	return addr.String()
}

func (l *loader) listProxyPorts() (ports []uint16) {
	for _, address := range []string{l.HealthzBindAddress, l.MetricsBindAddress} {
		if addr, err := parseAddrPort(address); err == nil {
			ports = append(ports, addr.Port())
		}
	}
	return ports
}

// parseValidPrefixes skips invalid CIDRs, for a setting that kube-proxy does not validate with every other setting.
func parseValidPrefixes(cidrs []string) (valid []netip.Prefix) {
	for _, cidr := range cidrs {
		if prefix, err := netutil.ParsePrefixSloppy(cidr); err == nil {
			valid = append(valid, prefix)
		}
	}
	return valid
}

func (l *loader) resolveLocalTrafficDetector() (pods model.LocalTrafficDetector) {
	switch l.DetectLocalMode {
	case byClusterCIDR, "":
		pods.CIDRs = l.resolveClusterCIDRs()
	case byNodeCIDR:
	case byBridge:
		pods.Interface = l.DetectLocal.BridgeInterface
		l.addError(&l.DetectLocal.BridgeInterface, checkInterfaceName(pods.Interface))
	case byInterfacePrefix:
		pods.InterfacePrefix = l.DetectLocal.InterfaceNamePrefix
		l.addError(&l.DetectLocal.InterfaceNamePrefix, checkInterfaceName(pods.InterfacePrefix))
	default:
		modes := newEnumCheck(string(byClusterCIDR), string(byNodeCIDR), string(byBridge), string(byInterfacePrefix))
		l.addError(&l.DetectLocalMode, modes(string(l.DetectLocalMode)))
	}
	return pods
}

func (l *loader) resolveClusterCIDRs() (byFamily [netutil.NumFamilies]netip.Prefix) {
	if strings.TrimSpace(l.ClusterCIDR) == "" {
		return byFamily
	}
	for _, cidr := range l.parsePrefixes(&l.ClusterCIDR, strings.Split(l.ClusterCIDR, ",")) {
		family := netutil.GetIPFamily(cidr.Addr())
		if byFamily[family].IsValid() {
			l.addError(&l.ClusterCIDR, fmt.Errorf("%s is a second %s CIDR; give at most one of each family", cidr, family))
		}
		byFamily[family] = cidr
	}
	return byFamily
}

// parsePrefixes parses the CIDRs of the setting that target points to.
func (l *loader) parsePrefixes(target any, cidrs []string) (valid []netip.Prefix) {
	for _, cidr := range cidrs {
		prefix, err := netutil.ParsePrefixSloppy(cidr)
		l.addError(target, err)
		if err == nil {
			valid = append(valid, prefix)
		}
	}
	return valid
}

func (l *loader) resolveIPVS(mode Mode) IPVSOptions {
	// Other modes use the CIDRs only to spare others' servers in a migration, and skip the invalid.
	excluded := parseValidPrefixes(l.IPVS.ExcludeCIDRs)
	if mode == IPVS {
		excluded = l.parsePrefixes(&l.IPVS.ExcludeCIDRs, l.IPVS.ExcludeCIDRs)
	}
	return IPVSOptions{
		Scheduler:     cmp.Or(l.IPVS.Scheduler, "rr"),
		StrictARP:     l.IPVS.StrictARP,
		ExcludeCIDRs:  excluded,
		TCPTimeout:    l.IPVS.TCPTimeout.Duration,
		TCPFinTimeout: l.IPVS.TCPFinTimeout.Duration,
		UDPTimeout:    l.IPVS.UDPTimeout.Duration,
	}
}

func (l *loader) resolveUserspace(mode Mode) UserspaceOptions {
	if mode != Userspace {
		return UserspaceOptions{}
	}
	ports, err := parsePortRange(l.PortRange)
	if err == nil && ports.First != 0 && ports.First == ports.Last {
		err = fmt.Errorf("%q is too narrow: the relay needs two ports", l.PortRange)
	}
	l.addError(&l.PortRange, err)
	return UserspaceOptions{Ports: ports, UDPIdleTimeout: l.UDPIdleTimeout.Duration}
}

func (l *loader) resolveConntrack() Conntrack {
	ct := l.Conntrack
	return Conntrack{
		MaxPerCore:     int(*ct.MaxPerCore),
		Min:            int(*ct.Min),
		TCPEstablished: ct.TCPEstablishedTimeout.Duration,
		TCPCloseWait:   ct.TCPCloseWaitTimeout.Duration,
		TCPBeLiberal:   ct.TCPBeLiberal,
		UDP:            ct.UDPTimeout.Duration,
		UDPStream:      ct.UDPStreamTimeout.Duration,
	}
}

func (l *loader) resolveLogging() logging.Options {
	log := l.Logging
	options := logging.Options{JSON: log.Format == "json", Verbosity: int(log.Verbosity), SplitStream: log.Options.Text.SplitStream}
	if options.JSON {
		options.SplitStream = log.Options.JSON.SplitStream
	}
	for _, item := range log.VModule {
		options.Files = append(options.Files, logging.FileVerbosity{Pattern: item.FilePattern, Verbosity: int(item.Verbosity)})
	}
	return options
}
