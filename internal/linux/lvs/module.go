//go:build linux

package lvs

import (
	"time"

	"sluice/internal/async"
	"sluice/internal/linux/xtables"
	"sluice/internal/netutil"
)

// Load returns an error unless IPVS answers. It has the kernel load the module if need be.
func Load() error {
	if !Loaded() {
		// Older kernels do not load it for a request of its own, but do for the iptables match that depends on it.
		for _, backend := range []xtables.Backend{xtables.NFT, xtables.Legacy} {
			if (xtables.Tool{Family: netutil.IPv4, Backend: backend}).Supports("ipvs") == nil {
				break
			}
		}
	}
	var conn Conn
	defer conn.Close()
	_, err := conn.Timeouts()
	return err
}

// NewDrainBackoff returns the delays between the rounds of a drain: short at first, when most connections end.
// Even the first round waits, for the replies that are in flight to UDP clients.
func NewDrainBackoff() async.Backoff { return async.NewPollBackoff(time.Second, 30*time.Second) }
