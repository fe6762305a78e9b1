package registry

import (
	"sluice/internal/dataplane/hostfirewall"
	"sluice/internal/dataplane/userspace/l4proxy"
	"sluice/internal/failover"
	"sluice/internal/netutil"
)

// Observe returns what sees the mode's traffic for failover, and has a relay report to the
// tracer, which may be nil. It must come before the first plan.
func (s *Selection) Observe(tracer l4proxy.Tracer) failover.TrafficObserver {
	relay := s.Main.Relay
	if relay == nil {
		return newKernelObserver(s.Families, false, s.tableSuffix)
	}
	if mode := s.getTranslatingMode(); mode != nil && mode.translator == hostfirewall.NFTables {
		relay.Observe(tracer, nil)
		return newKernelObserver(s.Families, true, s.tableSuffix)
	}
	dials := &failover.DialObserver{}
	relay.Observe(tracer, func(d l4proxy.Dial) {
		if d.Frontend.Protocol == netutil.TCP {
			dials.Observe(d.Backend, d.Duration, d.Err)
		}
	})
	return dials
}
