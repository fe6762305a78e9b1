package config

import (
	"time"

	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	logsapi "k8s.io/component-base/logs/api/v1"
	"k8s.io/kube-proxy/config/v1alpha1"
)

// document is a KubeProxyConfiguration. Flags and the file both fill one in.
type document struct {
	v1alpha1.KubeProxyConfiguration
	UDPIdleTimeout metav1.Duration `json:"udpIdleTimeout,omitzero"` // left the upstream type with its userspace mode
}

const (
	healthzPort = 10256
	metricsPort = 10249
	protobuf    = "application/vnd.kubernetes.protobuf"
)

// The modes that read each section.
var (
	likeIPTables  = []Mode{Auto, IPTables, EBPF, Userspace}
	allButNFT     = append([]Mode{IPVS}, likeIPTables...)
	onlyNFTables  = []Mode{NFTables}
	onlyIPVS      = []Mode{IPVS}
	onlyUserspace = []Mode{Userspace}
	allModes      = append([]Mode{NFTables}, allButNFT...)
)

// listSettings is the one list of what can be set: each setting's place in d, its
// default, its names in the file and on the command line, and its limits.
func (d *document) listSettings() settings {
	var all settings
	for _, group := range []settings{d.listNodeSettings(), d.listTrafficSettings(), d.listModeSettings(), d.listKernelSettings(), d.listLogSettings(), d.listUnusedSettings()} {
		all = append(all, group...)
	}
	return all
}

func (d *document) listNodeSettings() settings {
	client := &d.ClientConnection
	return settings{
		newSetting(&d.Mode, "", "mode", "proxy-mode",
			"The data plane: nftables, ebpf, iptables, ipvs or userspace. Unset means nftables, or iptables where the kernel lacks it, with the defaults of iptables mode. "+modeVariable+" overrides it."),
		newSetting(&d.HostnameOverride, "", "hostnameOverride", "hostname-override",
			"The name of this Node, if it is not the host name.").overridingFile(),
		newSetting(&d.BindAddress, "0.0.0.0", "bindAddress", "bind-address",
			"The node's primary IP, in place of the Node's. Nothing binds to it."),
		newSetting(&d.HealthzBindAddress, "0.0.0.0:10256", "healthzBindAddress", "healthz-bind-address",
			"The address of /healthz and /livez. An empty flag turns them off."),
		newSetting(&d.MetricsBindAddress, "127.0.0.1:10249", "metricsBindAddress", "metrics-bind-address",
			"The address of /metrics, /proxyMode and /configz. An empty flag turns them off."),
		newSetting(&d.BindAddressHardFail, false, "bindAddressHardFail", "bind-address-hard-fail",
			"Exit if the health or metrics address cannot be bound, rather than retry."),
		newSetting(&d.EnableProfiling, false, "enableProfiling", "profiling",
			"Serve /debug/pprof and /debug/flags/v on the metrics address."),
		newSetting(&client.Kubeconfig, "", "clientConnection.kubeconfig", "kubeconfig",
			"A kubeconfig file. Without it or --master, the pod's service account is used."),
		newSetting(&client.QPS, 5, "clientConnection.qps", "kube-api-qps",
			"Requests per second to the API server."),
		newSetting(&client.Burst, 10, "clientConnection.burst", "kube-api-burst",
			"Requests to the API server in one burst.", checkNonNegativeInt),
	}
}

func (d *document) listTrafficSettings() settings {
	return settings{
		newSetting(&d.DetectLocalMode, byClusterCIDR, "detectLocalMode", "detect-local-mode",
			"How to recognise traffic from pods: ClusterCIDR, NodeCIDR, BridgeInterface or InterfaceNamePrefix."),
		newSetting(&d.ClusterCIDR, "", "clusterCIDR", "cluster-cidr",
			"The pods' CIDR, or one of each family joined by a comma, for ClusterCIDR detection."),
		newSetting(&d.DetectLocal.BridgeInterface, "", "detectLocal.bridgeInterface", "pod-bridge-interface",
			"The pods' bridge, for BridgeInterface detection."),
		newSetting(&d.DetectLocal.InterfaceNamePrefix, "", "detectLocal.interfaceNamePrefix", "pod-interface-name-prefix",
			"How the names of the pods' links begin, for InterfaceNamePrefix detection."),
		newSetting(&d.NodePortAddresses, nil, "nodePortAddresses", "nodeport-addresses",
			"CIDRs of the node's addresses on which NodePorts answer, and the keywords 'primary' (the node IPs), 'localhost' and 'all'. Unset means all addresses, but 'primary' in nftables mode."),
	}
}

func (d *document) listModeSettings() settings {
	const (
		syncUsage          = "How often the kernel's state is checked and repaired."
		minSyncUsage       = "Without effect: changes are applied as they come."
		masqueradeAllUsage = "Masquerade all traffic to ClusterIPs."
		masqueradeBitUsage = "The bit of the packet mark that asks for masquerading."
	)
	ipt, nft, ipvs := &d.IPTables, &d.NFTables, &d.IPVS
	syncPeriod, second := toMetaDuration(30*time.Second), toMetaDuration(time.Second)
	return settings{
		newSetting(&ipt.SyncPeriod, syncPeriod, "iptables.syncPeriod", "iptables-sync-period", syncUsage, checkPositiveDuration).withModes(likeIPTables),
		newSetting(&ipt.MinSyncPeriod, second, "iptables.minSyncPeriod", "iptables-min-sync-period", minSyncUsage).withModes(nil),
		newSetting(&ipt.MasqueradeAll, false, "iptables.masqueradeAll", "masquerade-all", masqueradeAllUsage).withModes(allButNFT),
		newSetting(&ipt.MasqueradeBit, new(int32(14)), "iptables.masqueradeBit", "iptables-masquerade-bit", masqueradeBitUsage, newRangeCheck(0, 31)).withModes(allButNFT),
		newSetting(&ipt.LocalhostNodePorts, new(true), "iptables.localhostNodePorts", "iptables-localhost-nodeports",
			"Let NodePorts answer on IPv4 loopback addresses.").withModes(likeIPTables),

		newSetting(&nft.SyncPeriod, syncPeriod, "nftables.syncPeriod", "", syncUsage, checkPositiveDuration).withModes(onlyNFTables),
		newSetting(&nft.MinSyncPeriod, second, "nftables.minSyncPeriod", "", minSyncUsage).withModes(nil),
		newSetting(&nft.MasqueradeAll, false, "nftables.masqueradeAll", "", masqueradeAllUsage).withModes(onlyNFTables),
		newSetting(&nft.MasqueradeBit, new(int32(14)), "nftables.masqueradeBit", "", masqueradeBitUsage, newRangeCheck(0, 31)).withModes(onlyNFTables),

		newSetting(&ipvs.SyncPeriod, syncPeriod, "ipvs.syncPeriod", "ipvs-sync-period", syncUsage, checkPositiveDuration).withModes(onlyIPVS),
		newSetting(&ipvs.MinSyncPeriod, second, "ipvs.minSyncPeriod", "ipvs-min-sync-period", minSyncUsage).withModes(nil).keepingZero(),
		newSetting(&ipvs.Scheduler, "", "ipvs.scheduler", "ipvs-scheduler",
			"The kernel's scheduler. Unset means rr.").withModes(onlyIPVS),
		newSetting(&ipvs.StrictARP, false, "ipvs.strictARP", "ipvs-strict-arp",
			"Set arp_ignore to 1 and arp_announce to 2.").withModes(onlyIPVS),
		newSetting(&ipvs.ExcludeCIDRs, nil, "ipvs.excludeCIDRs", "ipvs-exclude-cidrs",
			"CIDRs whose virtual servers belong to others and are left alone."),
		newSetting(&ipvs.TCPTimeout, toMetaDuration(0), "ipvs.tcpTimeout", "ipvs-tcp-timeout",
			"The timeout of idle TCP connections. 0 leaves it as it is.", checkNonNegativeDuration).withModes(onlyIPVS),
		newSetting(&ipvs.TCPFinTimeout, toMetaDuration(0), "ipvs.tcpFinTimeout", "ipvs-tcpfin-timeout",
			"The timeout of TCP connections after a FIN. 0 leaves it as it is.", checkNonNegativeDuration).withModes(onlyIPVS),
		newSetting(&ipvs.UDPTimeout, toMetaDuration(0), "ipvs.udpTimeout", "ipvs-udp-timeout",
			"The timeout of UDP flows. 0 leaves it as it is.", checkNonNegativeDuration).withModes(onlyIPVS),

		newSetting(&d.PortRange, "", "portRange", "proxy-port-range",
			"The ports that the kernel may redirect to, as FIRST-LAST. The relay takes two. Unset lets the kernel choose.").withModes(onlyUserspace),
		newSetting(&d.UDPIdleTimeout, toMetaDuration(0), "udpIdleTimeout", "udp-timeout",
			"How long the relay keeps an idle UDP flow. 0 leaves the choice to the relay. Only the flag has an effect, also with --config.",
			checkNonNegativeDuration).withModes(onlyUserspace).overridingFile(),
		newSetting(&d.WindowsRunAsService, false, "windowsRunAsService", "windows-service",
			"Run under the Windows service manager. Without effect on other systems.").withModes(onlyUserspace),
	}
}

func (d *document) listKernelSettings() settings {
	ct := &d.Conntrack
	return settings{
		newSetting(&ct.MaxPerCore, new(int32(32768)), "conntrack.maxPerCore", "conntrack-max-per-core",
			"Raise nf_conntrack_max to this many flows per CPU. 0 leaves it as it is.", newPointerCheck(checkNonNegativeInt)),
		newSetting(&ct.Min, new(int32(131072)), "conntrack.min", "conntrack-min",
			"Raise nf_conntrack_max to at least this, unless the number per CPU is 0.", newPointerCheck(checkNonNegativeInt)),
		newSetting(&ct.TCPEstablishedTimeout, new(toMetaDuration(24*time.Hour)), "conntrack.tcpEstablishedTimeout", "conntrack-tcp-timeout-established",
			"The timeout of idle TCP connections. 0 leaves it as it is.", newPointerCheck(checkNonNegativeDuration)),
		newSetting(&ct.TCPCloseWaitTimeout, new(toMetaDuration(time.Hour)), "conntrack.tcpCloseWaitTimeout", "conntrack-tcp-timeout-close-wait",
			"The timeout of TCP connections in CLOSE_WAIT. 0 leaves it as it is.", newPointerCheck(checkNonNegativeDuration)),
		newSetting(&ct.TCPBeLiberal, false, "conntrack.tcpBeLiberal", "conntrack-tcp-be-liberal",
			"Set nf_conntrack_tcp_be_liberal, so that packets outside the window are not invalid."),
		newSetting(&ct.UDPTimeout, toMetaDuration(0), "conntrack.udpTimeout", "conntrack-udp-timeout",
			"The timeout of unanswered UDP flows. 0 leaves it as it is.", checkNonNegativeDuration),
		newSetting(&ct.UDPStreamTimeout, toMetaDuration(0), "conntrack.udpStreamTimeout", "conntrack-udp-timeout-stream",
			"The timeout of answered UDP flows. 0 leaves it as it is.", checkNonNegativeDuration),
		newSetting(&d.OOMScoreAdj, new(int32(-999)), "oomScoreAdj", "oom-score-adj",
			"The process's oom_score_adj.", newRangeCheck(-1000, 1000)),
	}
}

func (d *document) listLogSettings() settings {
	const (
		splitUsage      = "Write errors to stderr and all else to stdout."
		unbufferedUsage = "Without effect: the log is not buffered."
	)
	log, text, json := &d.Logging, &d.Logging.Options.Text, &d.Logging.Options.JSON
	flush := logsapi.TimeOrMetaDuration{Duration: toMetaDuration(5 * time.Second), SerializeAsString: true}
	var noBuffer resource.QuantityValue
	all := settings{
		newSetting(&log.Format, "text", "logging.format", "logging-format", "The log's format: text or json.", newEnumCheck("text", "json")),
		newSetting(&log.Verbosity, 0, "logging.verbosity", "v", "The log's verbosity. Sluice's debug messages show from 2."),
		newSetting(&log.VModule, nil, "logging.vmodule", "vmodule", "Verbosity by source file.", checkFilePatterns),
		newSetting(&text.SplitStream, false, "logging.options.text.splitStream", "log-text-split-stream", splitUsage),
		newSetting(&json.SplitStream, false, "logging.options.json.splitStream", "log-json-split-stream", splitUsage),
		newSetting(&log.FlushFrequency, flush, "logging.flushFrequency", "log-flush-frequency", unbufferedUsage).withModes(nil),
		newSetting(&text.InfoBufferSize, noBuffer, "logging.options.text.infoBufferSize", "log-text-info-buffer-size", unbufferedUsage).withModes(nil),
		newSetting(&json.InfoBufferSize, noBuffer, "logging.options.json.infoBufferSize", "log-json-info-buffer-size", unbufferedUsage).withModes(nil),
	}
	for _, s := range all {
		s.overridingFile()
	}
	return all
}

// listUnusedSettings lists what is accepted only because kube-proxy accepts it.
func (d *document) listUnusedSettings() settings {
	const (
		protobufUsage = "Without effect: the client speaks protobuf."
		windowsUsage  = "Without effect: it belongs to kernelspace mode."
	)
	client, win := &d.ClientConnection, &d.Winkernel
	all := settings{
		newSetting(&d.FeatureGates, nil, "featureGates", "feature-gates", "Only "+externalIPsGate+" and "+localhostNodePortsGate+" have an effect."),
		newSetting(&client.ContentType, protobuf, "clientConnection.contentType", "kube-api-content-type", protobufUsage),
		newSetting(&client.AcceptContentTypes, "", "clientConnection.acceptContentTypes", "", protobufUsage),
		newSetting(&d.ConfigSyncPeriod, toMetaDuration(15*time.Minute), "configSyncPeriod", "config-sync-period",
			"Without effect: there is no cache of objects to replay.", checkPositiveDuration),
		newSetting(&d.ShowHiddenMetricsForVersion, "", "showHiddenMetricsForVersion", "show-hidden-metrics-for-version",
			"Without effect: no metric is hidden."),
		newSetting(&win.NetworkName, "", "winkernel.networkName", "", windowsUsage),
		newSetting(&win.SourceVip, "", "winkernel.sourceVip", "", windowsUsage),
		newSetting(&win.EnableDSR, false, "winkernel.enableDSR", "", windowsUsage),
		newSetting(&win.RootHnsEndpointName, "", "winkernel.rootHnsEndpointName", "", windowsUsage),
		newSetting(&win.ForwardHealthCheckVip, false, "winkernel.forwardHealthCheckVip", "", windowsUsage),
	}
	for _, s := range all {
		s.withModes(nil)
	}
	return all
}

func toMetaDuration(d time.Duration) metav1.Duration { return metav1.Duration{Duration: d} }
