package model

import (
	"net/netip"

	"sluice/internal/netutil"
)

// Index finds the frontend for a destination. It defines the lookup order that every data plane
// implements: the exact key first, then the NodePort, then a port range. It is not safe for concurrent use.
type Index struct {
	Frontends      map[netutil.Key]*Frontend
	NodePortAddrs  map[netip.Addr]struct{}
	NodePortRanges PrefixSet
	Ranges         RangeSet // the keys of Frontends that are ranges
}

// NewIndex returns an empty Index.
func NewIndex() Index {
	return Index{Frontends: map[netutil.Key]*Frontend{}, NodePortAddrs: map[netip.Addr]struct{}{}}
}

// SetFrontend stores f at key, or deletes key if f is nil.
func (x *Index) SetFrontend(key netutil.Key, f *Frontend) {
	if f == nil {
		delete(x.Frontends, key)
	} else {
		x.Frontends[key] = f
	}
	x.Ranges.Set(key, f != nil)
}

// Lookup returns the frontend that handles a connection to destination, or nil.
func (x *Index) Lookup(destination netutil.Key) *Frontend {
	if f := x.Frontends[x.ResolveKey(destination)]; f != nil {
		return f
	}
	if key, found := x.Ranges.Find(destination); found {
		return x.Frontends[key]
	}
	return nil
}

// ResolveKey returns the key that Lookup reads before the ranges: the NodePort key if destination has
// no frontend of its own and NodePorts answer on its address, and otherwise destination.
func (x *Index) ResolveKey(destination netutil.Key) netutil.Key {
	if x.Frontends[destination] != nil {
		return destination
	}
	if _, isNodePortAddr := x.NodePortAddrs[destination.Addr]; isNodePortAddr || x.NodePortRanges.Contains(destination.Addr) {
		destination.Addr = destination.Family().Unspecified()
	}
	return destination
}

// ListDestinations expands a NodePort key to each of NodePortAddrs in its family. Any other key is its own destination.
func (x *Index) ListDestinations(key netutil.Key) (destinations []netutil.Key) {
	if !key.IsNodePort() {
		return []netutil.Key{key}
	}
	for addr := range x.NodePortAddrs {
		if netutil.GetIPFamily(addr) == key.Family() {
			destinations = append(destinations, netutil.Key{Addr: addr, Port: key.Port, Protocol: key.Protocol})
		}
	}
	return destinations
}
