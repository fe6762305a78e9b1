package registry

import (
	"cmp"

	"sluice/internal/config"
	"sluice/internal/dataplane/ebpf"
	"sluice/internal/dataplane/hostfirewall"
	"sluice/internal/dataplane/iptables"
	"sluice/internal/dataplane/localhostnodeport"
	"sluice/internal/dataplane/nftables"
	"sluice/internal/linux/kernel"
	"sluice/internal/netutil"
)

// autoModes lists the modes to try when none is set.
var autoModes = []config.Mode{config.NFTables, config.IPTables}

func compareKernel(version kernelVersion) (release string, isOlder bool) {
	current := kernel.GetRelease()
	return string(current), current.Before(version.major, version.minor)
}

// newKernelPlanes returns a data plane for each mode but userspace.
func newKernelPlanes(cfg *config.Config, onDrift func()) []Plane {
	rules := nftables.Options{
		Table: nftables.TableName + getTableSuffix(cfg), MasqueradeBit: cfg.MasqueradeBit, LocalhostNodePorts: cfg.LocalhostNodePorts, OnDrift: onDrift,
	}
	if cfg.ProxyName != "" {
		rules.Lease = leasePeriods * cfg.SyncPeriod
	}
	accelerated := ebpf.New(nftables.New(rules), ebpf.Options{
		HostSockets: cfg.SocketLB == config.SocketLBHost || cfg.SocketLB == config.SocketLBAll,
		PodSockets:  cfg.SocketLB == config.SocketLBAuto || cfg.SocketLB == config.SocketLBAll,
	})
	return []Plane{{
		Name: string(config.NFTables), DataPlane: nftables.New(rules),
	}, {
		Name:      string(config.IPTables),
		DataPlane: iptables.New(iptables.Options{MasqueradeBit: cfg.MasqueradeBit, LocalhostNodePorts: cfg.LocalhostNodePorts}),
	}, newIPVSPlane(cfg), {
		Name: string(config.EBPF), DataPlane: accelerated,
	}}
}

// newAuxiliaryPlanes returns the auxiliary data planes. translating is the mode whose rules match Service packets, or nil.
func newAuxiliaryPlanes(cfg *config.Config, translating *ModeSpec, isRelayed bool) []Plane {
	localhost := Plane{
		Name: "localhost NodePorts", Enabled: translating != nil && cfg.LocalhostNodePorts != [netutil.NumFamilies]bool{},
		DataPlane: localhostnodeport.New(localhostnodeport.Options{
			Families: cfg.LocalhostNodePorts, MasqueradeBit: cfg.MasqueradeBit, TableSuffix: getTableSuffix(cfg),
		}),
	}
	if cfg.ProxyName != "" { // the rules at kube-proxy's positions belong to the node's proxy
		localhost.Enabled = true // nothing else would remove an earlier process's table
		return []Plane{localhost}
	}
	spec := cmp.Or(translating, &ModeSpec{})
	return []Plane{{
		Name: "host firewall rules", Enabled: true,
		DataPlane: hostfirewall.New(hostfirewall.Options{
			MasqueradeBit: cfg.MasqueradeBit, Accept: cfg.NeedsAcceptRules(), AcceptRelayed: isRelayed,
			GuardResets:          true,
			Translator:           spec.translator,
			CreateKubeProxyTable: cfg.KubeProxyMode == config.NFTables && cfg.Manifests == "",
			AroundWrite:          func(write func() error) error { return nftables.WithoutRollbackFlags(nftables.TableName, write) },
		}),
	}, localhost}
}
