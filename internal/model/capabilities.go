package model

// Capabilities describe the data plane, as far as the plan depends on it.
type Capabilities struct {
	// MakesAddressesLocal means that the node takes all traffic to a Service address, whatever its port.
	// The node is then cut off from any other machine that has that address.
	MakesAddressesLocal bool
	// LacksSCTP means that the data plane skips SCTP frontends.
	LacksSCTP bool
	// Every data plane has the algorithm Random, and weights and port ranges.
	HasConsistentHash, HasLeastConnections bool
	// StoresSlots means that a BackendSet that NeedsSlots takes an entry for each slot.
	StoresSlots bool
	// MaxRangeLength, unless 0, is how many ports of a range the data plane can serve.
	MaxRangeLength uint16

	// Each says that a part of a ForwardingRule is stored once, and not for each of its frontends.
	SharesBackends         bool
	SharesAffinityBackends bool // of a rule that has Affinity
	SharesSources          bool

	// One Service can ask for the product of its ports, addresses and endpoints. These limits bound its ports, its
	// frontends, and separately its stored backends and source ranges. 0 selects the default.
	MaxPorts, MaxFrontends, MaxEntries int
}
