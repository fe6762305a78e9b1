package hostfirewall

// Translator is the kind of data plane that takes Service connections.
type Translator uint8

// The kinds.
const (
	NFTables Translator = iota
	IPTables
	IPVS
)
