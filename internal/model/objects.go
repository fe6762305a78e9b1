// Package model has the types that pass between the parts of the proxy: the records that a source
// sends to the planner, and the plan that a data plane applies. It imports no Kubernetes package.
package model

import (
	"cmp"
	"net/netip"
	"slices"
	"time"

	"sluice/internal/netutil"
)

// Name identifies an object. Namespace is empty for cluster-wide objects.
type Name struct{ Namespace, Name string }

func (n Name) String() string { return n.Namespace + "/" + n.Name }

// Compare orders names by namespace, then name.
func (n Name) Compare(other Name) int {
	return cmp.Or(cmp.Compare(n.Namespace, other.Namespace), cmp.Compare(n.Name, other.Name))
}

// Service is what a proxy needs to know of a Kubernetes Service.
type Service struct {
	Name    Name
	UID     string
	Created time.Time  // the older Service keeps a contested frontend
	Skip    SkipReason // unless 0, the fields below are empty

	InternalLocal   bool   // internalTrafficPolicy: Local
	ExternalLocal   bool   // externalTrafficPolicy: Local
	HealthCheckPort uint16 // 0 for none

	// HasSourceRanges limits LoadBalancerIPs to SourceRanges, which may be empty.
	HasSourceRanges bool
	SourceRanges    []netip.Prefix

	ClusterIPs      []netip.Addr // at most one of each family
	ExternalIPs     []netip.Addr
	LoadBalancerIPs []netip.Addr // those in VIP mode
	Ports           []ServicePort
	AffinityTimeout time.Duration // the timeout of ClientIP session affinity; 0 for none
	Annotations     *Annotations  // nil for none
}

// SkipReason is why a Service gets no frontend.
type SkipReason uint8

// The reasons.
const (
	Served SkipReason = iota
	Headless
	ExternalName
	OtherProxy
	OtherFamily // the planner finds this one
)

func (s SkipReason) String() string {
	return [...]string{
		"", "it is headless", "it is of type ExternalName", "its service-proxy-name label gives it to another proxy",
		"this node does not serve its IP family",
	}[s]
}

// ServicePort is one entry of a Service's ports.
type ServicePort struct {
	Name     string
	Protocol netutil.Protocol
	Port     uint16
	NodePort uint16 // 0 for none
}

// EndpointSlice is what a proxy needs to know of an EndpointSlice.
type EndpointSlice struct {
	Name        Name
	Service     string // in the slice's namespace
	Family      netutil.IPFamily
	Ports       []SlicePort
	Endpoints   []Endpoint
	TriggerTime time.Time    // when the cause of its last change happened, if known
	Annotations *Annotations // nil for none
}

// SlicePort is the backend port for the Service port of the same name and protocol.
type SlicePort struct {
	Name     string
	Protocol netutil.Protocol
	Port     uint16
}

// Endpoint is one address of a slice.
type Endpoint struct {
	Addr                netip.Addr
	*EndpointAttributes // shared among the endpoints that are alike
}

// EndpointAttributes are all that is known of an endpoint but its address.
type EndpointAttributes struct {
	Local                       bool // it runs on this node
	Ready, Serving, Terminating bool
	Hints                       *Hints // nil for none
}

// Equal reports whether two endpoints would be treated alike.
func (e EndpointAttributes) Equal(other EndpointAttributes) bool {
	if a, b := e.Hints, other.Hints; a != nil && b != nil && slices.Equal(a.Nodes, b.Nodes) && slices.Equal(a.Zones, b.Zones) {
		e.Hints = b
	}
	return e == other
}

// Hints name the clients that an endpoint is meant for.
type Hints struct{ Nodes, Zones []string }

// Node is what a proxy needs to know of its own Node. It is zero while there is none.
type Node struct {
	Exists     bool
	Zone       string
	IPs        []netip.Addr   // the first of each family, the primary one first
	PodCIDRs   []netip.Prefix // the first of each family counts
	Ineligible bool           // being deleted, or marked for it by the autoscaler
}

// ServiceCIDR is a range from which cluster IPs are assigned.
type ServiceCIDR struct {
	Name     Name
	Prefixes []netip.Prefix
}

// Batch holds the changes to one kind of object. The planner keeps the objects, so
// their sender must not modify them afterwards.
type Batch[T any] struct {
	Set        []*T
	Deleted    []Name
	IsSnapshot bool // Set is all there is: every other object of the kind is gone
}

// IsEmpty reports whether the batch changes nothing.
func (b Batch[T]) IsEmpty() bool { return len(b.Set) == 0 && len(b.Deleted) == 0 && !b.IsSnapshot }

// Update holds changes that take effect together. A zero field changes nothing.
type Update struct {
	Services     Batch[Service]
	Slices       Batch[EndpointSlice]
	ServiceCIDRs Batch[ServiceCIDR]
	NodeAddrs    Batch[NodeAddrs] // a source may withhold them until Planner.NeedsNodeAddrs
	Node         *Node
	APIServer    netip.AddrPort // the address at which the proxy reaches it
	Host         *Host
	// Dead, unless nil, lists all backends that look dead, the earliest first.
	// DeadOwners names the Services that have any of them.
	Dead       []DeadBackend
	DeadOwners []Name

	ReceivedAt time.Time // when the source received it
}

// Host is the state of the machine's own interfaces and routes.
type Host struct {
	Addrs  []netip.Addr
	Routes *Routes // nil where routes are not followed
}

// Routes is the part of the node's routing tables that the plan depends on. All prefixes are masked.
type Routes struct {
	// Local lists the destinations that a route of type local assigns to the node.
	Local []netip.Prefix
	// Unicast lists the destinations of all routes that overlap Scope, default routes excepted.
	Unicast []netip.Prefix
	Scope   []netip.Prefix // the value of Planner.ServiceCIDRs for which the tables were read
}

// NodeAddrs lists the addresses of one of the cluster's Nodes.
type NodeAddrs struct {
	Name  Name
	Addrs []netip.Addr
}

// HasLocalPolicy reports whether a Local traffic policy applies. Under an external one, clients
// in the cluster get what a trip out to the load balancer and back would give them.
func (s *Service) HasLocalPolicy(kind Kind, client TrafficSource) bool {
	if kind == ClusterIP {
		return s.InternalLocal
	}
	return s.ExternalLocal && client == FromOutside
}

// IsDraining reports whether the endpoint still serves while it terminates.
func (e *Endpoint) IsDraining() bool { return e.Serving && e.Terminating }

// GetNodeHints returns the nodes of the endpoint's topology hints.
func (e *Endpoint) GetNodeHints() []string {
	if e.Hints == nil {
		return nil
	}
	return e.Hints.Nodes
}

// GetZoneHints returns the zones of the endpoint's topology hints.
func (e *Endpoint) GetZoneHints() []string {
	if e.Hints == nil {
		return nil
	}
	return e.Hints.Zones
}
