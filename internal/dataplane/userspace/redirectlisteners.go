package userspace

import (
	"errors"
	"fmt"
	"net/netip"
	"syscall"

	"sluice/internal/dataplane/userspace/l4proxy"
	"sluice/internal/linux/rtnetlink"
	"sluice/internal/model"
	"sluice/internal/netutil"
)

// redirectListener identifies a socket that the kernel redirects to. The one at which a flow arrives
// gives its traffic source: pods count as the node, whose backends they share.
type redirectListener struct {
	family   netutil.IPFamily
	protocol netutil.Protocol
	source   model.TrafficSource
}

type redirectListeners struct {
	// Each is bound to every address, but rules must name one. REDIRECT
	// would take the incoming interface's, and many pods' interfaces have none.
	addrs    map[netutil.IPFamily]netip.Addr
	backends map[redirectListener]model.BackendSet // each of one element
}

// getBackends returns the backends that redirect a frontend's connections from source to the relay.
func (d *redirectListeners) getBackends(key netutil.Key, source model.TrafficSource) model.BackendSet {
	return d.backends[redirectListener{key.Family(), key.Protocol, max(source, model.FromNode)}]
}

func (d *redirectListeners) checkAddrs() error {
	for family, addr := range d.addrs {
		if now, err := rtnetlink.SelectReachableAddr(family, addr); err == nil && now != addr {
			return fmt.Errorf("the rules lead to %s, but the node's address is now %s", addr, now)
		}
	}
	return nil
}

// openListeners opens those that are missing, and chooses their address anew.
func (r *redirect) openListeners(families []netutil.IPFamily) error {
	if r.listeners.addrs == nil {
		r.listeners = redirectListeners{addrs: map[netutil.IPFamily]netip.Addr{}, backends: map[redirectListener]model.BackendSet{}}
	}
	for _, family := range families {
		addr, err := rtnetlink.SelectReachableAddr(family, r.listeners.addrs[family])
		if err != nil {
			return err
		}
		r.listeners.addrs[family] = addr
		for _, d := range []redirectListener{
			{family, netutil.TCP, model.FromNode}, {family, netutil.TCP, model.FromOutside},
			{family, netutil.UDP, model.FromNode}, {family, netutil.UDP, model.FromOutside},
		} {
			port, err := r.ensureListener(d)
			if err != nil {
				return err
			}
			r.listeners.backends[d] = model.NewBackendSet(netip.AddrPortFrom(addr, port))
		}
	}
	return nil
}

func (r *redirect) ensureListener(d redirectListener) (uint16, error) {
	if open := r.listeners.backends[d]; open != nil {
		return open[0].Port(), nil
	}
	first, last := r.plane.options.FirstPort, r.plane.options.LastPort
	resolve := func(flow l4proxy.Flow) (l4proxy.Route, bool) { return r.resolveFrontend(flow, d.source) }
	for port := int(first); port <= int(last); port++ {
		listener, err := r.plane.relay.Load().Listen(d.protocol, netip.AddrPortFrom(d.family.Unspecified(), uint16(port)), resolve)
		if err == nil {
			return listener.Port(), nil
		} else if !errors.Is(err, syscall.EADDRINUSE) {
			return 0, err
		}
	}
	return 0, fmt.Errorf("the relay needs two free %s ports in portRange %d-%d", d.protocol, first, last)
}

// resolveFrontend looks the frontend up by the flow's original destination. A client that
// connects directly to a redirectListener matches no frontend, and is refused.
func (r *redirect) resolveFrontend(flow l4proxy.Flow, source model.TrafficSource) (l4proxy.Route, bool) {
	var originalDst netip.AddrPort
	var err error
	if flow.Protocol == netutil.TCP {
		originalDst, err = r.originalDsts.ResolveTCP(flow.Socket, flow.Client)
	} else {
		originalDst, err = r.originalDsts.ResolveUDP(flow.Client, flow.Local)
	}
	if err != nil {
		return l4proxy.Route{}, false
	}
	key := netutil.Key{Addr: originalDst.Addr(), Port: originalDst.Port(), Protocol: flow.Protocol}
	if key.Addr.IsLoopback() && originalDst != flow.Local { // the redirector has translated a localhost NodePort
		key.Addr = key.Family().Unspecified()
	}
	f := r.plane.table.find(key)
	if f == nil || f.Addr.IsLoopback() {
		return l4proxy.Route{}, false
	}
	return l4proxy.Route{Key: f.Key, Source: source, Destination: originalDst}, true
}
