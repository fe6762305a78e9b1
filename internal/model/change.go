package model

import (
	"maps"
	"net/netip"
	"slices"

	"sluice/internal/netutil"
)

// Plan is all that a node must do, given as the change from an empty node, so
// that a data plane needs only one way to write things.
type Plan struct {
	Families     []netutil.IPFamily
	LocalTraffic LocalTrafficDetector // a new detector always comes with a new Plan
	Change
}

// FilterAbsent returns those of the keys at which the plan has no frontend. It uses up the set.
func (p *Plan) FilterAbsent(keys map[netutil.Key]struct{}) []netutil.Key {
	for _, c := range p.Frontends {
		delete(keys, c.New.Key)
	}
	return slices.Collect(maps.Keys(keys))
}

// Change is the difference between two plans. It names each thing at most once.
type Change struct {
	Frontends []FrontendChange

	// A connection to one of ClusterIPs that matches no frontend is rejected.
	ClusterIPs Delta[netip.Addr]
	// A connection to any other address in ServiceRanges is dropped. They are the ServiceCIDRs without
	// what the node reaches by a route more specific than the default, and may overlap.
	ServiceRanges Delta[netip.Prefix]
	// NodePortAddrs are the node's addresses on which NodePorts answer. None is a loopback address.
	NodePortAddrs Delta[netip.Addr]
	// NodePortRanges are prefixes that a route of type local gives to the node. NodePorts answer on all
	// their addresses. They are masked and disjoint, none is a single address or overlaps the
	// loopback range, and they may contain members of NodePortAddrs.
	NodePortRanges Delta[netip.Prefix]
	// NodeAddrs are the addresses on the node's interfaces, but for the link-local ones that come and go with each pod.
	NodeAddrs Delta[netip.Addr]

	// HealthPorts are the health check node ports, which a host firewall must let in.
	HealthPorts Delta[uint16]
}

// Empty reports whether the change changes nothing.
func (c *Change) Empty() bool {
	return len(c.Frontends) == 0 && c.ClusterIPs.Empty() && c.ServiceRanges.Empty() &&
		c.NodePortAddrs.Empty() && c.NodePortRanges.Empty() && c.NodeAddrs.Empty() && c.HealthPorts.Empty()
}

// FrontendChange is the change at one key. Old is nil for a new frontend, and New for a removed one.
type FrontendChange struct{ Old, New *Frontend }

// Key is the key of both frontends.
func (c FrontendChange) Key() netutil.Key {
	if c.New != nil {
		return c.New.Key
	}
	return c.Old.Key
}

// Delta is the change of a set.
type Delta[T comparable] struct{ Added, Removed []T }

// Empty reports whether the set stays the same.
func (d Delta[T]) Empty() bool { return len(d.Added) == 0 && len(d.Removed) == 0 }

// ApplyTo makes the change to a set.
func (d Delta[T]) ApplyTo(set map[T]struct{}) {
	for _, member := range d.Removed {
		delete(set, member)
	}
	for _, member := range d.Added {
		set[member] = struct{}{}
	}
}

// ListMembers returns the added and the removed members.
func (d Delta[T]) ListMembers() []T { return slices.Concat(d.Added, d.Removed) }
