package model

import (
	"net/netip"
	"slices"

	"sluice/internal/netutil"
)

// Kind is the field of a Service that a frontend comes from.
type Kind uint8

// The kinds, from the strongest claim on a key to the weakest: the API server
// assigns the first two, a controller the third, and any author the last.
const (
	ClusterIP Kind = iota
	NodePort
	LoadBalancerIP
	ExternalIP
)

func (k Kind) String() string {
	return [...]string{"ClusterIP", "NodePort", "LoadBalancer IP", "external IP"}[k]
}

// TrafficSource is a class of client. A connection is in the first class that fits.
type TrafficSource uint8

// The classes.
const (
	FromPod           TrafficSource = iota // the plan's LocalTrafficDetector matches
	FromNode                               // the source is an address of this node
	FromOutside                            // any other
	NumTrafficSources = 3
)

func (s TrafficSource) String() string { return [...]string{"pod", "node", "outside"}[s] }

// Verdict is what becomes of a new connection.
type Verdict uint8

// The verdicts.
const (
	Drop    Verdict = iota
	Reject          // a reset for TCP, otherwise ICMP port unreachable
	Forward         // to one of the backends, which the rule's Algorithm selects
)

func (v Verdict) String() string { return [...]string{"drop", "reject", "forward"}[v] }

// ForwardingAction is the treatment of one class of client.
type ForwardingAction struct {
	Verdict Verdict
	// Masquerade replaces the source address with the node's. A connection whose
	// backend is the client itself (a hairpin) is masqueraded whatever this says.
	Masquerade bool
	Backends   BackendSet // not empty exactly when Verdict is Forward
}

// Equal reports whether two actions are the same, with their backends in the same order.
func (a ForwardingAction) Equal(other ForwardingAction) bool {
	return a.Verdict == other.Verdict && a.Masquerade == other.Masquerade && slices.Equal(a.Backends, other.Backends)
}

// PortName identifies a port of a Service.
type PortName struct {
	Service Name
	Port    string
}

func (p PortName) String() string {
	if p.Port == "" {
		return p.Service.String()
	}
	return p.Service.String() + ":" + p.Port
}

// Frontend says what happens to new connections to one key. It is immutable
// once the planner has returned it, so it may be kept and shared. To derive a
// frontend with other actions, use Clone: a plain copy shares the ForwardingRule.
type Frontend struct {
	netutil.Key
	Kind    Kind
	Created uint32 // the Service's creation time, in Unix seconds
	*ForwardingRule
}

// Clone returns a copy of the frontend with its own shallow copy of the ForwardingRule.
func (f *Frontend) Clone() *Frontend {
	clone := *f
	clone.ForwardingRule = new(*f.ForwardingRule)
	return &clone
}

// Equal reports whether two frontends are the same. Either may be nil.
func (f *Frontend) Equal(other *Frontend) bool {
	if f == nil || other == nil {
		return f == other
	}
	return f.Key == other.Key && f.Kind == other.Kind && f.ForwardingRule.Equal(other.ForwardingRule)
}

// ListBackends returns, sorted, the backends that the frontend has for any client or has ejected. It may be nil.
func (f *Frontend) ListBackends() []netip.AddrPort {
	if f == nil {
		return nil
	}
	inside, outside := f.GetBackendLists()
	return netutil.SortUnique(inside.ListAddrs(), outside.ListAddrs(), f.Ejected)
}
