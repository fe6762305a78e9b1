package dataplane

// FlowCache is the part of a data plane that forwards established flows without consulting conntrack.
// Its methods are called from other goroutines than the data plane's.
type FlowCache interface {
	// InvalidateUDPFlows sends the next packet of every UDP flow through conntrack. Calls come one at a time.
	InvalidateUDPFlows() error
	// GetCacheStatus returns nil before the first plan.
	GetCacheStatus() (*FlowCacheStatus, error)
}

// FlowCacheStatus describes a flow cache since the agent started.
type FlowCacheStatus struct {
	Hits    uint64 `json:"hits"`   // packets that the cache forwarded
	Misses  uint64 `json:"misses"` // packets of long-lived Service flows that netfilter forwarded
	Entries int    `json:"entries"`
	Limit   int    `json:"limit"`

	AcceleratedInterfaces   int                      `json:"acceleratedInterfaces"`
	UnacceleratedInterfaces []UnacceleratedInterface `json:"unacceleratedInterfaces,omitempty"`
}

// UnacceleratedInterface is an interface whose packets bypass the cache in at least one direction.
type UnacceleratedInterface struct {
	Name   string `json:"name"`
	Reason string `json:"reason"`
}
