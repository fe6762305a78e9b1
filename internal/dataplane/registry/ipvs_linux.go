package registry

import (
	"sluice/internal/agent/migration"
	"sluice/internal/config"
	"sluice/internal/dataplane/ipvs"
	"sluice/internal/netutil"
)

func newIPVSPlane(cfg *config.Config) Plane {
	o := cfg.IPVS
	return Plane{
		Name: string(config.IPVS),
		DataPlane: ipvs.New(ipvs.Options{
			Scheduler: o.Scheduler, MasqueradeBit: cfg.MasqueradeBit,
			TCPTimeout: o.TCPTimeout, TCPFinTimeout: o.TCPFinTimeout, UDPTimeout: o.UDPTimeout,
			KubeProxyServers: func() ([]netutil.Key, error) { return migration.IPVSServers(o.ExcludeCIDRs) },
		}),
	}
}
