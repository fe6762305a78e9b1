package api

import (
	"net/netip"
	"slices"
	"time"
)

// Bounds on how long one request runs.
const (
	MaxWatch        = 30 * time.Second
	MaxProbeTimeout = 5 * time.Second
)

// ExplainRequest selects the connections to explain.
type ExplainRequest struct {
	Target    string     `json:"target"`              // a Service's name with an optional :port, or ip[:port[/protocol]]
	Namespace string     `json:"namespace,omitempty"` // for a name that has none; empty for any
	From      netip.Addr `json:"from,omitzero"`       // zero for every class of client
	// Watch is how long to watch for refused connections, which leave no conntrack entry.
	Watch time.Duration `json:"watch,omitempty"`
	// ProbeTimeout, unless 0, has the agent connect to each backend and frontend.
	ProbeTimeout time.Duration `json:"probeTimeout,omitempty"`
}

// Explanation describes the handling of new connections to a target.
type Explanation struct {
	Findings []Finding `json:"findings"` // at least one. The first is the most severe, and is the verdict
	Notes    []string  `json:"notes,omitempty"`
	// Verdict is set where an address has no frontend: reject, drop or untouched.
	Verdict   string                `json:"verdict,omitempty"`
	Frontends []FrontendExplanation `json:"frontends,omitempty"`
	// EndpointOf lists the Service ports that lead to an address that has no frontend, each with only that endpoint.
	EndpointOf []Port `json:"endpointOf,omitempty"`
}

// IsHealthy reports whether the target has a frontend or is an endpoint's IP, and no drift was found.
func (e *Explanation) IsHealthy() bool {
	if len(e.Frontends) == 0 {
		return len(e.EndpointOf) > 0 && e.Verdict == ""
	}
	return !slices.ContainsFunc(e.Frontends, func(a FrontendExplanation) bool { return len(a.Kernel.Differences) > 0 })
}

// FrontendExplanation explains one frontend.
type FrontendExplanation struct {
	Service string `json:"service"`
	Frontend
	Match      string      `json:"match"`
	Treatments []Treatment `json:"treatments,omitempty"` // none if another Service holds the frontend
	Kernel     Kernel      `json:"kernel"`
	Probe      ProbeResult `json:"probe,omitempty"`
}

// Kernel is the result of reading the kernel back.
type Kernel struct {
	Unchecked   string   `json:"unchecked,omitempty"` // why it was not read
	Agrees      bool     `json:"agrees"`
	Differences []string `json:"differences,omitempty"`
}

// Treatment is the forwarding action of a frontend for some traffic sources.
// Treatments that differ only in Masquerade have the same Sentences, which cover them all.
type Treatment struct {
	Clients    []string   `json:"clients"` // pod, node, outside
	Verdict    string     `json:"verdict"`
	Masquerade bool       `json:"masquerade"` // backends see the node's address in place of the client's
	Sentences  []string   `json:"sentences"`
	Endpoints  []Endpoint `json:"endpoints,omitempty"`
}

// ProbeResult is the outcome of one connection from the node. It is empty for an address that was not probed.
type ProbeResult string

// The outcomes.
const (
	ProbeAnswered    ProbeResult = "answered"
	ProbeRefused     ProbeResult = "refused"
	ProbeTimedOut    ProbeResult = "timed out"
	ProbeUnreachable ProbeResult = "unreachable"
	ProbeNoReply     ProbeResult = "no reply" // UDP only, where it proves nothing
)

// IsFailure reports whether the probe shows a fault.
func (r ProbeResult) IsFailure() bool {
	return r == ProbeRefused || r == ProbeTimedOut || r == ProbeUnreachable
}

// ObservedConnections counts what conntrack has seen of one backend's connections, from any client.
type ObservedConnections struct {
	Answered   int `json:"answered"`   // entries that have had a reply
	Unanswered int `json:"unanswered"` // entries that have had none, from clients with no later success
	Refused    int `json:"refused"`    // TCP resets in reply to a SYN, while the command watched
}
