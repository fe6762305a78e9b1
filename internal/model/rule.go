package model

import (
	"net/netip"
	"slices"
	"time"

	"sluice/internal/netutil"
)

// RuleClass distinguishes the forwarding rules of one Service port and family.
type RuleClass uint8

// The classes.
const (
	InternalRule   RuleClass = iota // the ClusterIP
	ExternalRule                    // the NodePort, external IPs, and load-balancer IPs without source ranges
	RestrictedRule                  // load-balancer IPs with source ranges
)

// RuleID identifies a ForwardingRule across its versions and across restarts.
type RuleID struct {
	Owner     PortName
	IPFamily  netutil.IPFamily
	Class     RuleClass
	HasRanges bool // its frontends are port ranges. The ranges of a plan are disjoint
}

// ForwardingRule is the treatment that several frontends of one Service port share. It is immutable.
//
// A plan has one pointer for each RuleID, and the pointer changes only when the
// contents do. The Change that brings a new version has a FrontendChange for every
// frontend of the rule. So a data plane may store a rule's backends once under
// its RuleID, and memoize by pointer.
type ForwardingRule struct {
	RuleID

	// Actions is indexed by TrafficSource. Those of FromPod and FromNode differ
	// at most in Masquerade. If one verdict is Reject, all are.
	Actions [NumTrafficSources]ForwardingAction

	// AffinityTimeout, unless 0, enables ClientIP session affinity: a client address keeps its backend until
	// that long after its latest connection, while the backend is in its ForwardingAction.
	// All frontends of one Owner and family share the session affinity entries, but its ranges may have their own.
	AffinityTimeout time.Duration

	// Serving lists, for UDP only and sorted, the backends on which existing flows may stay.
	Serving []netip.AddrPort

	// HasSourceRanges drops every client outside SourceRanges, before Actions apply.
	// SourceRanges are of the rule's family, sorted, masked and disjoint, and may be empty.
	SourceRanges    []netip.Prefix
	HasSourceRanges bool

	// Algorithm is one that the data plane's Capabilities have. HashKey is 0 unless it is ConsistentHash.
	Algorithm Algorithm
	HashKey   HashKey

	// Failover enables outlier detection, for single TCP ports only. Ejected lists, sorted, the outliers that were removed from
	// Actions, which in other rules are those of the Service's TCP ports. An action that would have no backend keeps them.
	Failover bool
	Ejected  []netip.AddrPort
}

// AllowsSource reports whether the rule's source ranges allow client.
func (r *ForwardingRule) AllowsSource(client netip.Addr) bool {
	return !r.HasSourceRanges || netutil.DisjointContains(r.SourceRanges, client)
}

// IsServing reports whether an existing UDP flow to destinationPort may stay on backend.
func (r *ForwardingRule) IsServing(backend netip.AddrPort, destinationPort uint16) bool {
	return netutil.ContainsSorted(r.Serving, backend) ||
		r.HasRanges && backend.Port() == destinationPort && netutil.ContainsSorted(r.Serving, netip.AddrPortFrom(backend.Addr(), 0))
}

// GetBackendLists returns the lists that a data plane must store: inside for FromPod and FromNode,
// and outside for FromOutside. outside is empty if it equals inside.
func (r *ForwardingRule) GetBackendLists() (inside, outside BackendSet) {
	inside, outside = r.Actions[FromNode].Backends, r.Actions[FromOutside].Backends
	if slices.Equal(inside, outside) {
		return inside, nil
	}
	return inside, outside
}

// Equal reports whether two rules have the same contents. Either may be nil.
func (r *ForwardingRule) Equal(other *ForwardingRule) bool {
	if r == other || r == nil || other == nil {
		return r == other
	}
	// TestRuleEqualComparesEveryField fails if a field is missing here.
	return r.RuleID == other.RuleID && r.AffinityTimeout == other.AffinityTimeout &&
		r.HasSourceRanges == other.HasSourceRanges && r.Failover == other.Failover && r.Algorithm == other.Algorithm && r.HashKey == other.HashKey &&
		slices.EqualFunc(r.Actions[:], other.Actions[:], ForwardingAction.Equal) && slices.Equal(r.Serving, other.Serving) &&
		slices.Equal(r.SourceRanges, other.SourceRanges) && slices.Equal(r.Ejected, other.Ejected)
}
