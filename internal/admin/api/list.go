package api

import (
	"fmt"
	"net/netip"

	"sluice/internal/model"
)

// Filter selects Services. An empty field selects any.
type Filter struct{ Namespace, Name string }

func (f Filter) String() string {
	if f.Namespace == "" {
		return f.Name
	}
	return f.Namespace + "/" + f.Name
}

// Matches reports whether the filter selects a Service.
func (f Filter) Matches(name model.Name) bool {
	return (f.Namespace == "" || f.Namespace == name.Namespace) && (f.Name == "" || f.Name == name.Name)
}

// Service is a Service as this node serves it.
type Service struct {
	Namespace string        `json:"namespace"`
	Name      string        `json:"name"`
	Skipped   string        `json:"skipped,omitempty"` // why it has no frontend
	Notices   []string      `json:"notices,omitempty"`
	Split     []SplitMember `json:"split,omitempty"`
	Frontends []Frontend    `json:"frontends,omitempty"`
}

// SplitMember is a Service that gets a share of another's connections.
type SplitMember struct {
	Service string `json:"service"`
	Weight  uint16 `json:"weight"`
}

// Frontend is an address of a Service port.
type Frontend struct {
	Port            string         `json:"port,omitempty"` // the Service port's name
	Kind            string         `json:"kind"`
	Address         netip.AddrPort `json:"address"`            // unspecified for a NodePort
	LastPort        uint16         `json:"lastPort,omitempty"` // of a port range, whose first port is in Address
	Protocol        string         `json:"protocol"`
	State           string         `json:"state"` // for clients in the cluster: forward, reject or drop; or conflict
	Backends        int            `json:"backends"`
	OutsideBackends int            `json:"outsideBackends"`
	Algorithm       string         `json:"algorithm,omitempty"` // the one in force; empty for the default
	HashKey         string         `json:"hashKey,omitempty"`
	Notes           []string       `json:"notes,omitempty"`
}

// FormatAddress returns the address with its port or range, and its protocol.
func (f *Frontend) FormatAddress() string {
	if f.LastPort != 0 {
		return fmt.Sprintf("%s-%d/%s", f.Address, f.LastPort, f.Protocol)
	}
	return f.Address.String() + "/" + f.Protocol
}

// Port is a Service port in one family, with its endpoints.
type Port struct {
	Namespace  string     `json:"namespace"`
	Name       string     `json:"name"`
	Port       string     `json:"port,omitempty"`
	Protocol   string     `json:"protocol"`
	Family     string     `json:"family"`
	Endpoints  []Endpoint `json:"endpoints"`
	NamesError string     `json:"namesError,omitempty"` // why the endpoints lack their pods and nodes
}

// Endpoint is an endpoint at the port that its slice gives.
type Endpoint struct {
	Address     netip.AddrPort `json:"address"` // with port 0 for a port range, which keeps the client's port
	Pod         string         `json:"pod,omitempty"`
	Node        string         `json:"node,omitempty"`
	State       string         `json:"state"` // ready, terminating or not ready
	Local       bool           `json:"local,omitempty"`
	Share       float64        `json:"share,omitempty"`  // of the new connections, from 0 to 1
	Member      string         `json:"member,omitempty"` // the Service of a traffic split that it comes from
	HintedZones []string       `json:"hintedZones,omitempty"`
	LeftOut     string         `json:"leftOut,omitempty"` // why it gets no new connections

	// Only explain sets these.
	Probe    ProbeResult         `json:"probe,omitempty"`
	Observed ObservedConnections `json:"observed,omitzero"`
}

// FormatAddress returns the address, with * for the port of a port range.
func (e *Endpoint) FormatAddress() string { return FormatBackend(e.Address) }

// FormatBackend writes the port 0 of a port range's backend as *.
func FormatBackend(backend netip.AddrPort) string {
	text := backend.String()
	if backend.Port() == 0 {
		return text[:len(text)-1] + "*"
	}
	return text
}
