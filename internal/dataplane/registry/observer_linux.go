package registry

import (
	"sluice/internal/config"
	"sluice/internal/failover"
	"sluice/internal/failover/nftobserver"
	"sluice/internal/netutil"
)

func newKernelObserver(families []netutil.IPFamily, direct bool, tableSuffix string) failover.TrafficObserver {
	return nftobserver.New(families, direct, tableSuffix)
}

// RemoveObserver deletes what failover left in the kernel.
func RemoveObserver(cfg *config.Config) error {
	if Unprivileged(cfg) {
		return nil
	}
	return nftobserver.Remove(getTableSuffix(cfg))
}
