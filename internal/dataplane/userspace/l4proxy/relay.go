// Package l4proxy forwards TCP connections and UDP flows from listening sockets to
// the backends of a plan's frontends. Its caller decides where to listen, and
// which frontend a new flow is for.
//
// On Linux a few event loops serve all sockets, so an idle listener or
// connection holds neither a goroutine nor a buffer. Elsewhere each socket has a
// goroutine, which borrows a buffer only while there is data.
package l4proxy

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"sync"
	"sync/atomic"
	"time"

	"sluice/internal/model"
	"sluice/internal/netutil"
)

// Options tune a relay. The zero value is right for a node's main data plane.
type Options struct {
	// SingleEventLoop is for an auxiliary data plane. On Linux it has one event loop in place of one for each
	// core, and that loop shares the process's GOMAXPROCS in place of adding to it.
	SingleEventLoop bool
	// MaxSockets bounds listeners, connections (two each) and UDP sessions together.
	// By default it leaves a quarter of the process's descriptors for other work. One client gets at most half.
	MaxSockets int
	// MaxSessions bounds UDP sessions; by default to 16,384, or half of MaxSockets. One client gets at most half.
	MaxSessions int
	// SessionIdleTimeout ends a silent UDP session; by default after two minutes. One
	// whose client has sent a single datagram gets a quarter of that.
	SessionIdleTimeout time.Duration
	// OnDial is called after each attempt to reach a backend. It may be called
	// concurrently, and must neither block nor call the relay.
	OnDial func(Dial)
	// Tracer, unless nil, follows the TCP connections that it samples.
	Tracer Tracer
	// IsLoop reports whether a dial would come back to the relay, which then
	// skips that backend. The rules for OnDial hold for it too.
	IsLoop func(netutil.Protocol, netip.AddrPort) bool

	engine engine // overrides newEngine, for tests
}

// Dial is the result of one attempt to reach a backend. A UDP attempt succeeds
// at once, and is reported again if the backend later refuses it.
type Dial struct {
	Frontend  *model.Frontend
	Backend   netip.AddrPort
	StartedAt time.Time
	Duration  time.Duration
	Err       error
}

// Flow is a new TCP connection or UDP session.
type Flow struct {
	Protocol netutil.Protocol
	Client   netip.AddrPort
	Local    netip.AddrPort // where it arrived, after any NAT; for TCP, the listener's address
	// Socket is the accepted TCP socket, for options such as SO_ORIGINAL_DST.
	// It is valid only until the Resolver returns.
	Socket uintptr
}

// Resolver finds a flow's frontend and traffic source, or refuses the flow. It
// may be called concurrently, and blocks other traffic while it runs. It is
// called again for a UDP session, at most once in resolveInterval: behind NAT, the same
// addresses may now belong to another frontend.
type Resolver func(Flow) (route Route, ok bool)

// Route is what a Resolver finds.
type Route struct {
	Key         netutil.Key
	Source      model.TrafficSource
	Destination netip.AddrPort // what the client has connected to
}

// To is the Resolver of a listener that serves one frontend to one traffic source.
func To(key netutil.Key, client model.TrafficSource) Resolver {
	return func(Flow) (Route, bool) { return Route{key, client, netip.AddrPortFrom(key.Addr, key.Port)}, true }
}

// boundSocket is a socket with an address.
type boundSocket interface {
	io.Closer
	address() netip.AddrPort
}

// engine moves bytes. All decisions are the Relay's.
type engine interface {
	// listenTCP passes each connection to Relay.admit.
	listenTCP(r *Relay, addr netip.AddrPort, resolve Resolver) (boundSocket, error)
	listenUDP(addr netip.AddrPort, to receiver) (packetSocket, error)
	dialUDP(backend netip.AddrPort, to receiver) (packetSocket, error)
	// close resets the connections that are left. The other sockets are closed already.
	close()
}

// Relay is safe for concurrent use.
type Relay struct {
	options          Options
	engine           engine
	counters         counters
	sockets          atomic.Int64
	connectionShares connectionShares
	affinity         affinityTable
	loads            loadTable
	sessions         sessionTable

	tableMu   sync.RWMutex
	frontends map[netutil.Key]*frontend

	listenMu  sync.Mutex
	listeners map[*Listener]struct{} // nil after CloseListeners
	shutDown  atomic.Bool
}

// New starts a relay with no frontend and no listener.
func New(options Options) (*Relay, error) {
	options.MaxSockets = cmp.Or(options.MaxSockets, descriptorLimit()/4*3)
	options.MaxSessions = cmp.Or(options.MaxSessions, min(16384, (options.MaxSockets+1)/2))
	options.SessionIdleTimeout = cmp.Or(options.SessionIdleTimeout, 2*time.Minute)
	r := &Relay{options: options, engine: options.engine, frontends: map[netutil.Key]*frontend{}, listeners: map[*Listener]struct{}{}}
	r.sessions.Relay, r.sessions.byClient = r, map[netip.Addr]*sessionQueues{}
	r.loads.counts = map[loadKey]uint64{}
	r.connectionShares.socketCounts, r.connectionShares.open = map[netip.Addr]int64{}, map[*openConnection]struct{}{}
	if r.engine == nil {
		var err error
		r.engine, err = newEngine(options.SingleEventLoop)
		if err != nil {
			return nil, fmt.Errorf("start the relay: %w", err)
		}
	}
	return r, nil
}

// ErrFull says that the relay has as many sockets as it may.
var ErrFull = errors.New("the relay has reached its share of file descriptors")

func (r *Relay) reserveSockets(sockets int64) bool {
	if r.sockets.Add(sockets) > int64(r.options.MaxSockets) {
		r.sockets.Add(-sockets)
		return false
	}
	return true
}

// Listener is a socket on which flows arrive.
type Listener struct {
	relay  *Relay
	socket boundSocket
}

// Port is the port that the listener has.
func (l *Listener) Port() uint16 { return l.socket.address().Port() }

// Listen serves the flows that arrive at addr, which is of one family. For port 0 the
// system chooses. SCTP gives errors.ErrUnsupported, and so does UDP on an unspecified
// address except on Linux, where replies can name their source.
func (r *Relay) Listen(protocol netutil.Protocol, addr netip.AddrPort, resolve Resolver) (*Listener, error) {
	r.listenMu.Lock()
	defer r.listenMu.Unlock()
	socket, err := r.listen(protocol, addr, resolve)
	if err != nil {
		return nil, fmt.Errorf("listen on %s/%s: %w", addr, protocol, err)
	}
	l := &Listener{r, socket}
	r.listeners[l] = struct{}{}
	return l, nil
}

func (r *Relay) listen(protocol netutil.Protocol, addr netip.AddrPort, resolve Resolver) (socket boundSocket, err error) {
	if r.listeners == nil {
		return nil, net.ErrClosed
	}
	if !r.reserveSockets(1) {
		return nil, ErrFull
	}
	switch protocol {
	case netutil.TCP:
		socket, err = r.engine.listenTCP(r, addr, resolve)
	case netutil.UDP:
		socket, err = r.sessions.listen(addr, resolve)
	default:
		err = errors.ErrUnsupported
	}
	if err != nil {
		r.sockets.Add(-1)
	}
	return socket, err
}

// Close frees the address. The listener's UDP sessions end; its TCP connections go on.
func (l *Listener) Close() {
	l.relay.listenMu.Lock()
	defer l.relay.listenMu.Unlock()
	if _, open := l.relay.listeners[l]; open {
		delete(l.relay.listeners, l)
		l.release()
	}
}

func (l *Listener) release() {
	l.socket.Close()
	l.relay.sockets.Add(-1)
}

// CloseListeners closes every listener, and refuses new ones. TCP connections go on.
func (r *Relay) CloseListeners() {
	r.listenMu.Lock()
	listeners := r.listeners
	r.listeners = nil
	r.listenMu.Unlock()
	for l := range listeners {
		l.release()
	}
}

// Shutdown calls CloseListeners, lets open connections finish until ctx ends, and resets the rest.
func (r *Relay) Shutdown(ctx context.Context) {
	if r.shutDown.Swap(true) {
		return
	}
	r.CloseListeners()
	for r.counters.open.Load() > 0 && ctx.Err() == nil {
		time.Sleep(10 * time.Millisecond)
	}
	r.engine.close()
}
