//go:build !linux

package registry

import (
	"sluice/internal/config"
	"sluice/internal/failover"
	"sluice/internal/netutil"
)

// newKernelObserver is never called: only Linux has modes that need one.
func newKernelObserver([]netutil.IPFamily, bool, string) failover.TrafficObserver { return nil }

// RemoveObserver has nothing to do.
func RemoveObserver(*config.Config) error { return nil }
