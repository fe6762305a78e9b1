package healthcheck

import (
	"maps"
	"net"
	"net/http"
	"net/netip"
	"slices"
	"strconv"
	"sync"

	"sluice/internal/agent/httpserver"
	"sluice/internal/model"
	"sluice/internal/netutil"
	"sluice/internal/planner"
)

// maxNodePortConns bounds the connections of all health check node ports together.
const maxNodePortConns = 512

// NodePorts serves the health check node ports, which tell a load balancer
// whether this node has endpoints for a Service. Its methods are for one goroutine.
type NodePorts struct {
	tracker     *Tracker
	selection   model.NodePortAddresses
	onBindError func(planner.HealthCheck, error)

	addrs   map[netip.Addr]struct{} // to listen on
	servers map[model.Name]*portServer
	unbound map[*portServer]struct{}
	limiter *httpserver.ConnLimiter

	boundPorts   map[uint16]struct{} // those on which this process listens at every address
	changedPorts map[uint16]bool     // since TakeBoundDelta, with whether each was bound then
}

// portServer is one Service's port.
type portServer struct {
	tracker   *Tracker
	limiter   *httpserver.ConnLimiter
	listeners map[netip.Addr]listener

	mu    sync.Mutex
	check planner.HealthCheck
}

// NewNodePorts returns a server with no ports. It calls failed once for a port that it cannot open.
func NewNodePorts(tracker *Tracker, selection model.NodePortAddresses, failed func(planner.HealthCheck, error)) *NodePorts {
	n := &NodePorts{
		tracker: tracker, selection: selection, onBindError: failed,
		addrs: map[netip.Addr]struct{}{}, servers: map[model.Name]*portServer{}, unbound: map[*portServer]struct{}{},
		limiter: httpserver.NewConnLimiter(maxNodePortConns), boundPorts: map[uint16]struct{}{}, changedPorts: map[uint16]bool{},
	}
	for _, family := range tracker.families {
		// The wildcard also gets probes sent to a load balancer's IP that a route makes local.
		if selection.All(family) {
			n.addrs[family.Unspecified()] = struct{}{}
		}
	}
	return n
}

// SetAddrs follows the addresses on which NodePorts answer.
func (n *NodePorts) SetAddrs(delta model.Delta[netip.Addr]) {
	covered := func(addr netip.Addr) bool { return n.selection.All(netutil.GetIPFamily(addr)) }
	delta.Added = slices.DeleteFunc(slices.Clone(delta.Added), covered)
	delta.Removed = slices.DeleteFunc(slices.Clone(delta.Removed), covered)
	if delta.Empty() {
		return
	}
	delta.ApplyTo(n.addrs)
	for _, server := range n.servers {
		n.bind(server)
	}
}

// Set opens, updates and closes Services' ports.
func (n *NodePorts) Set(checks map[model.Name]planner.HealthCheck) {
	// Closing comes first, since a port may be passing from one Service to another.
	for name, check := range checks {
		if server := n.servers[name]; server != nil && server.check.Port != check.Port {
			server.closeListenersExcept(nil)
			n.setBound(server.check.Port, false)
			delete(n.servers, name)
			delete(n.unbound, server)
		}
	}
	for name, check := range checks {
		if server := n.servers[name]; server != nil {
			server.setCheck(check)
		} else if check.Port != 0 {
			n.servers[name] = &portServer{tracker: n.tracker, limiter: n.limiter, listeners: map[netip.Addr]listener{}, check: check}
			n.bind(n.servers[name])
		}
	}
}

// HasUnbound reports whether Retry has anything to do.
func (n *NodePorts) HasUnbound() bool { return len(n.unbound) > 0 }

// Retry tries again to open the ports that could not be.
func (n *NodePorts) Retry() {
	for server := range n.unbound {
		n.bind(server)
	}
}

// BoundPorts returns the ports that a host firewall may open. On any other, a foreign program could be listening.
func (n *NodePorts) BoundPorts() []uint16 { return slices.Sorted(maps.Keys(n.boundPorts)) }

// TakeBoundDelta returns how BoundPorts has changed since the last call.
func (n *NodePorts) TakeBoundDelta() (delta model.Delta[uint16]) {
	for port, wasBound := range n.changedPorts {
		if _, isBound := n.boundPorts[port]; isBound && !wasBound {
			delta.Added = append(delta.Added, port)
		} else if wasBound && !isBound {
			delta.Removed = append(delta.Removed, port)
		}
	}
	clear(n.changedPorts)
	return delta
}

func (n *NodePorts) setBound(port uint16, bound bool) {
	if _, changed := n.changedPorts[port]; !changed {
		_, n.changedPorts[port] = n.boundPorts[port]
	}
	if bound {
		n.boundPorts[port] = struct{}{}
	} else {
		delete(n.boundPorts, port)
	}
}

// Close closes all ports.
func (n *NodePorts) Close() {
	for _, server := range n.servers {
		server.closeListenersExcept(nil)
	}
}

func (n *NodePorts) bind(server *portServer) {
	server.closeListenersExcept(n.addrs)
	err := server.listenOn(n.addrs)
	n.setBound(server.check.Port, err == nil && len(server.listeners) > 0)
	if err == nil {
		delete(n.unbound, server)
	} else if _, known := n.unbound[server]; !known {
		n.unbound[server] = struct{}{}
		n.onBindError(server.check, err)
	}
}

func (s *portServer) closeListenersExcept(addrs map[netip.Addr]struct{}) {
	for addr, listener := range s.listeners {
		if _, keep := addrs[addr]; !keep {
			listener.close()
			delete(s.listeners, addr)
		}
	}
}

func (s *portServer) listenOn(addrs map[netip.Addr]struct{}) (failure error) {
	for addr := range addrs {
		if _, open := s.listeners[addr]; open {
			continue
		}
		family := netutil.GetIPFamily(addr)
		network := [...]string{netutil.IPv4: "tcp4", netutil.IPv6: "tcp6"}[family]
		socket, err := net.ListenTCP(network, net.TCPAddrFromAddrPort(netip.AddrPortFrom(addr, s.check.Port)))
		if err != nil {
			failure = err
			continue
		}
		server := httpserver.New(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { s.serveProbe(w, family) }), s.limiter)
		s.listeners[addr] = listener{socket, server}
		go func() { _ = server.Serve(socket) }() // it ends when closed
	}
	return failure
}

type listener struct {
	socket net.Listener
	server *http.Server
}

// close frees the port at once, even if the server has not begun to serve.
func (l listener) close() { _, _ = l.server.Close(), l.socket.Close() }

func (s *portServer) setCheck(check planner.HealthCheck) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.check = check
}

type serviceReport struct {
	Service struct {
		Namespace string `json:"namespace"`
		Name      string `json:"name"`
	} `json:"service"`
	LocalEndpoints      int  `json:"localEndpoints"`
	ServiceProxyHealthy bool `json:"serviceProxyHealthy"`
}

func (s *portServer) serveProbe(w http.ResponseWriter, family netutil.IPFamily) {
	s.mu.Lock()
	check := s.check
	s.mu.Unlock()
	r := serviceReport{LocalEndpoints: check.LocalEndpoints[family], ServiceProxyHealthy: s.tracker.IsHealthy()}
	r.Service.Namespace, r.Service.Name = check.Service.Namespace, check.Service.Name
	w.Header().Set("X-Load-Balancing-Endpoint-Weight", strconv.Itoa(r.LocalEndpoints))
	writeReport(w, r.LocalEndpoints > 0 && r.ServiceProxyHealthy, r, "\t")
}
