package api

import (
	"net/netip"
	"time"
)

// GroupBy is what connections are summed by.
type GroupBy string

// The groupings.
const (
	ByClient  GroupBy = "client"
	ByBackend GroupBy = "backend"
	ByService GroupBy = "service"
)

// MaxConnectionRows bounds the rows of one response.
const MaxConnectionRows = 100_000

// ConnectionsRequest selects open connections.
type ConnectionsRequest struct {
	Filter
	By    GroupBy `json:"by,omitempty"` // empty to list each
	Limit int     `json:"limit"`        // of the rows
}

// ConnectionList has either Connections or Groups.
type ConnectionList struct {
	Total       int               `json:"total"`       // open connections
	OmittedRows int               `json:"omittedRows"` // past the limit
	Connections []Connection      `json:"connections,omitzero"`
	Groups      []ConnectionGroup `json:"groups,omitzero"` // the largest first
	NamesError  string            `json:"namesError,omitempty"`
}

// Connection is an open TCP or SCTP connection, or a UDP flow.
type Connection struct {
	Service  string         `json:"service"` // namespace/name
	Port     string         `json:"port,omitempty"`
	Protocol string         `json:"protocol"`
	Client   Peer           `json:"client"`
	Frontend netip.AddrPort `json:"frontend,omitzero"` // absent if the packets are addressed to the backend
	Backend  Peer           `json:"backend"`
	State    string         `json:"state"` // as conntrack names it
}

// Peer is one end of a connection.
type Peer struct {
	Address netip.AddrPort `json:"address"`
	Owner
}

// Owner names the pod that has an address. Only the endpoints of Services are known.
type Owner struct {
	Namespace string `json:"namespace,omitempty"`
	Pod       string `json:"pod,omitempty"`
	Node      string `json:"node,omitempty"`
}

// FormatPod returns namespace/name, or "".
func (o Owner) FormatPod() string {
	if o.Pod == "" {
		return ""
	}
	return o.Namespace + "/" + o.Pod
}

// ConnectionGroup counts the open connections of one client, backend or Service.
type ConnectionGroup struct {
	Name string `json:"name"`
	Owner
	Connections int `json:"connections"`
	// State is that of a backend's endpoint, or "removed". It is set only if one Service is selected.
	State string `json:"state,omitempty"`
}

// MaxOwnerAddrs bounds the addresses of an OwnersRequest.
const MaxOwnerAddrs = 1000

// OwnersRequest asks for the pods that have some addresses.
type OwnersRequest struct {
	Filter              // the Services among whose endpoints they are looked up
	Addrs  []netip.Addr `json:"addrs"`
}

// ActivityRequest has the agent watch conntrack.
type ActivityRequest struct {
	Filter
	Duration    time.Duration `json:"duration"` // at most MaxWatch
	WithClients bool          `json:"withClients"`
}

// Activity is what conntrack showed during an ActivityRequest.
type Activity struct {
	Services      map[string]Failures         `json:"services"`
	Backends      map[netip.AddrPort]Failures `json:"backends"`
	ReadyBackends map[string]int              `json:"readyBackends"`     // of each of Services
	Clients       []ClientActivity            `json:"clients,omitempty"` // the busiest
	Warning       string                      `json:"warning,omitempty"` // why counts are missing or too low
}

// Failures counts the TCP connections that were forwarded, and that the backend did not accept.
type Failures struct {
	Refused    int `json:"refused"`    // while the agent watched
	Unanswered int `json:"unanswered"` // for a second or more. Conntrack keeps them for two minutes
}

// Add returns the sum of two counts.
func (f Failures) Add(other Failures) Failures {
	return Failures{Refused: f.Refused + other.Refused, Unanswered: f.Unanswered + other.Unanswered}
}

// ClientActivity counts one client's connections.
type ClientActivity struct {
	Address netip.Addr `json:"address"`
	New     int        `json:"new"` // while the agent watched
	Open    int        `json:"open"`
}
