package planner

import "sluice/internal/netutil"

// reportUnsupportedPorts warns of each port of the Service that the data plane cannot serve.
func (b *serviceBuilder) reportUnsupportedPorts() {
	for _, port := range b.service.Ports {
		if b.Capabilities.LacksSCTP && port.Protocol == netutil.SCTP {
			b.warnings.add("UnsupportedProtocol", "port %d is not served: this proxy mode does not support SCTP", port.Port)
		}
	}
}
