package sysctl

// Groups selects the sysctls that only some modes need.
type Groups struct {
	IPVS      bool
	PortReuse bool // for a relay's outgoing connections
}
