//go:build linux

package ipvs

import (
	"net/netip"
	"slices"

	"sluice/internal/model"
	"sluice/internal/netutil"
)

// keySet holds the objects to sync, each named by a key. One with a
// protocol is a virtual server or a dedicated frontend. The others are an address, a health port at the
// unspecified address, or that address alone for a family's Service ranges.
type keySet map[netutil.Key]struct{}

func (s keySet) add(key netutil.Key) { s[key] = struct{}{} }

// split returns the servers, and the other keys with the servers' addresses.
func (s keySet) split() (servers, others []netutil.Key) {
	rest := keySet{}
	for key := range s {
		if key.Protocol != 0 {
			servers, key = append(servers, key), netutil.Key{Addr: key.Addr}
		}
		if _, seen := rest[key]; !seen {
			rest.add(key)
			others = append(others, key)
		}
	}
	return servers, others
}

// desiredState is the current plan, indexed by virtual server and address.
type desiredState struct {
	families []netutil.IPFamily
	pods     model.LocalTrafficDetector

	model.Index // without NodePortRanges, since a virtual server has one address
	frontendsAt map[netip.Addr]int

	clusterIPs, nodeAddrs map[netip.Addr]struct{}
	serviceRanges         map[netip.Prefix]struct{}
	healthPorts           map[uint16]struct{}
}

// newDesiredState returns an empty desiredState for a plan's families and pods.
func newDesiredState(p *model.Plan) desiredState {
	return desiredState{
		families: p.Families, pods: p.LocalTraffic,
		Index: model.NewIndex(), frontendsAt: map[netip.Addr]int{},
		clusterIPs: map[netip.Addr]struct{}{}, nodeAddrs: map[netip.Addr]struct{}{},
		serviceRanges: map[netip.Prefix]struct{}{}, healthPorts: map[uint16]struct{}{},
	}
}

// applyChange applies c, and returns the keys that c makes dirty.
func (v *desiredState) applyChange(c *model.Change) keySet {
	c.ClusterIPs.ApplyTo(v.clusterIPs)
	c.NodeAddrs.ApplyTo(v.nodeAddrs)
	c.NodePortAddrs.ApplyTo(v.NodePortAddrs)
	c.ServiceRanges.ApplyTo(v.serviceRanges)
	c.HealthPorts.ApplyTo(v.healthPorts)

	dirty := keySet{}
	for _, addr := range slices.Concat(c.NodePortAddrs.Added, c.NodePortAddrs.Removed) {
		for key := range v.Frontends {
			if key.IsNodePort() && key.Family() == netutil.GetIPFamily(addr) {
				key.Addr = addr
				dirty.add(key)
			}
		}
	}
	for _, t := range c.Frontends {
		v.setFrontend(t)
		for _, key := range v.ListDestinations(t.Key()) {
			dirty.add(key)
		}
	}
	for _, addr := range slices.Concat(c.ClusterIPs.Added, c.ClusterIPs.Removed, c.NodeAddrs.Added, c.NodeAddrs.Removed) {
		dirty.add(netutil.Key{Addr: addr})
	}
	for _, family := range v.families {
		if !c.ServiceRanges.Empty() {
			dirty.add(netutil.Key{Addr: family.Unspecified()})
		}
		for _, port := range slices.Concat(c.HealthPorts.Added, c.HealthPorts.Removed) {
			dirty.add(netutil.Key{Addr: family.Unspecified(), Port: port})
		}
	}
	return dirty
}

func (v *desiredState) setFrontend(t model.FrontendChange) {
	key := t.Key()
	switch {
	case isReserved(key.Addr) || isDedicatedAddr(key.Addr): // only a manifest can name one
		return
	case key.IsNodePort(): // it has no address of its own to count
	case t.Old == nil:
		addCount(v.frontendsAt, key.Addr, +1)
	case t.New == nil:
		addCount(v.frontendsAt, key.Addr, -1)
	}
	v.SetFrontend(key, t.New)
}

func addCount(counts map[netip.Addr]int, addr netip.Addr, by int) {
	counts[addr] += by
	if counts[addr] == 0 {
		delete(counts, addr)
	}
}

// findFrontend returns the frontend of a key, or else the NodePort that answers there, or nil.
func (v *desiredState) findFrontend(key netutil.Key) *model.Frontend {
	if key.IsNodePort() { // no virtual server has the unspecified address
		return nil
	}
	if key.IsRange() {
		return v.Frontends[key]
	}
	return v.Frontends[v.ResolveKey(key)]
}

// findPlainFrontend is findFrontend for those that have a virtual server at key.
func (v *desiredState) findPlainFrontend(key netutil.Key) *model.Frontend {
	if f := v.findFrontend(key); f != nil && !isAlwaysDedicated(f) {
		return f
	}
	return nil
}

// takeSample returns up to sampleSize keys, and others each time.
func takeSample[K comparable, V any](set map[K]V) (keys []K) {
	for key := range set {
		keys = append(keys, key)
		if len(keys) == sampleSize {
			break
		}
	}
	return keys
}

func hasKey[K comparable, V any](set map[K]V, member K) bool {
	_, found := set[member]
	return found
}
