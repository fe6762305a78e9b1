package dataplane

import "sluice/internal/model"

// The capabilities of each mode. They are declared in this portable package so that the offline commands
// can plan for a Linux mode on any system. The benchmark's -stress flag measures the cost at the limits.
var (
	NFTablesCapabilities = model.Capabilities{SharesBackends: true, SharesSources: true, HasConsistentHash: true, StoresSlots: true}
	IPTablesCapabilities = model.Capabilities{
		SharesBackends: true, SharesAffinityBackends: true, SharesSources: true, MaxPorts: 2_000, MaxFrontends: 20_000, MaxEntries: 20_000,
	}
	IPVSCapabilities      = model.Capabilities{MakesAddressesLocal: true, HasConsistentHash: true, HasLeastConnections: true}
	UserspaceCapabilities = model.Capabilities{
		SharesBackends: true, SharesAffinityBackends: true, SharesSources: true, LacksSCTP: true, HasConsistentHash: true, HasLeastConnections: true,
	}
)
