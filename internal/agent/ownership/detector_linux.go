package ownership

import (
	"context"
	"net/netip"
	"os"
	"slices"
	"sync"
)

// kube-proxy's default ports for health and metrics.
var defaultPorts = []uint16{10256, 10249}

// Detector finds live proxies that take no Lock: kube-proxy, and the first release of Sluice.
// Its caller must have the Lock. Its methods are for one goroutine at a time.
type Detector struct {
	ports       []uint16
	adminSocket string
	probed      map[string]bool // by inode, whether a listener replied as a proxy does
	warnOnce    sync.Once
}

// NewDetector takes this process's admin socket path and HTTP addresses. A proxy that
// is being replaced usually has the same ones, or else the defaults.
func NewDetector(adminSocket string, httpAddresses ...string) *Detector {
	d := &Detector{ports: slices.Clone(defaultPorts), adminSocket: adminSocket}
	for _, address := range httpAddresses {
		if parsed, err := netip.ParseAddrPort(address); err == nil {
			d.ports = append(d.ports, parsed.Port())
		}
	}
	return d
}

// FindProxies changes nothing. Evidence that it cannot read counts as absent, so that it never blocks a start.
func (d *Detector) FindProxies(ctx context.Context) Proxies {
	found := findProxyProcesses()
	found.Descriptions = slices.Concat(found.Descriptions, d.findProxyListeners(ctx), d.findAdminSockets())
	return found
}

func isTrustedUID(uid int) bool { return uid == 0 || uid == os.Geteuid() }
