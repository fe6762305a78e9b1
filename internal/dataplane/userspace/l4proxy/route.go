package l4proxy

import (
	"net/netip"
	"sync/atomic"
	"time"

	"sluice/internal/model"
	"sluice/internal/netutil"
)

const (
	dialTimeout      = 3 * time.Second  // survives one lost SYN
	lastDialTimeout  = 15 * time.Second // when there is no other backend to try
	totalDialTimeout = 30 * time.Second // after which no further backend is tried
	acceptRetryDelay = 50 * time.Millisecond
)

// frontend is what the relay keeps for a key, from one version of the plan to the next.
type frontend struct {
	current           atomic.Pointer[model.Frontend] // nil once deleted
	roundRobinIndices [model.NumTrafficSources]atomic.Uint32
	slotTables        [model.NumTrafficSources]atomic.Pointer[slotTable]
	sessions          map[*session]struct{} // guarded by sessions.mu
	flowCounts        flowCounter
}

// Set adds or changes a frontend. Connections go on, and so do the UDP sessions
// that it still admits and serves; the others move with their next datagram.
func (r *Relay) Set(f *model.Frontend) {
	r.tableMu.Lock()
	entry := r.frontends[f.Key]
	if entry == nil {
		entry = &frontend{}
		r.frontends[f.Key] = entry
	}
	entry.current.Store(f)
	r.tableMu.Unlock()
	entry.flowCounts.mergeRemovedBackends(f)
	r.sessions.closeInvalidSessions(entry)
}

// Delete removes a frontend and ends its UDP sessions. Connections go on.
func (r *Relay) Delete(key netutil.Key) {
	r.tableMu.Lock()
	entry := r.frontends[key]
	delete(r.frontends, key)
	r.tableMu.Unlock()
	if entry != nil {
		entry.current.Store(nil)
		r.sessions.closeInvalidSessions(entry)
	}
}

// admission is what a flow needs until it ends.
type admission struct {
	open  *openConnection // nil for a UDP session
	trace *Trace          // nil unless sampled
	load  *loadKey        // nil unless the algorithm is least connections
}

// attempt is the state of backend selection for one flow, which dials backends until one answers.
type attempt struct {
	relay    *Relay
	entry    *frontend
	frontend *model.Frontend
	source   model.TrafficSource
	admission
	client      netip.Addr
	clientPort  uint16
	destination netip.AddrPort

	firstIndex, triedCount   int
	member, backend          netip.AddrPort // as the frontend has it, and with the port to dial
	startedAt, dialStartedAt time.Time
}

// routeFlow returns nil for a flow that is to be refused.
func (r *Relay) routeFlow(flow Flow, resolve Resolver) *attempt {
	route, ok := resolve(flow)
	key, source := route.Key, route.Source
	r.tableMu.RLock()
	entry := r.frontends[key]
	r.tableMu.RUnlock()
	var f *model.Frontend
	if ok && entry != nil {
		f = entry.current.Load()
	}
	client := flow.Client.Addr().WithZone("")
	if f == nil || !f.AllowsSource(client) || f.Actions[source].Verdict != model.Forward {
		r.counters.refused.Add(1)
		return nil
	}
	a := &attempt{
		relay: r, entry: entry, frontend: f, source: source, client: client,
		clientPort: flow.Client.Port(), destination: route.Destination, startedAt: time.Now(),
	}
	if f.Algorithm == model.LeastConnections {
		a.load = &loadKey{owner: f.Owner}
	}
	if f.AffinityTimeout == 0 {
		a.firstIndex = a.selectIndex()
	} else {
		a.firstIndex = r.affinity.selectBackend(a)
	}
	return a
}

// admitConnection routes a TCP connection. Unless it returns nil, the engine must call finish.
func (r *Relay) admitConnection(flow Flow, resolve Resolver) *attempt {
	a := r.routeFlow(flow, resolve)
	if a == nil {
		return nil
	}
	a.open = &openConnection{owner: a.frontend.Owner, client: netip.AddrPortFrom(a.client, a.clientPort), destination: a.destination}
	if !r.reserveConnection(a.open) {
		r.counters.overloads.Add(1)
		return nil
	}
	r.counters.open.Add(1)
	r.counters.connections.Add(1)
	if tracer := r.options.Tracer; tracer != nil && tracer.Sample(a.frontend) {
		a.trace = &Trace{Frontend: a.frontend, Client: flow.Client, Accepted: a.startedAt}
	}
	return a
}

// finishConnection records the end of a connection.
func (r *Relay) finishConnection(flow admission, toBackend, toClient int64, err error) {
	r.loads.release(flow.load)
	if trace := flow.trace; trace != nil {
		trace.Ended, trace.BytesToBackend, trace.BytesToClient, trace.Err = time.Now(), toBackend, toClient, err
		r.options.Tracer.Record(trace)
	}
	r.releaseConnection(flow.open)
	r.counters.open.Add(-1)
}

func (a *attempt) backends() model.BackendSet { return a.frontend.Actions[a.source].Backends }

// nextBackend moves on to a backend that has not been tried, and reports whether there is one.
func (a *attempt) nextBackend() bool {
	backends := a.backends()
	for a.dialStartedAt = time.Now(); a.triedCount < len(backends) && a.dialStartedAt.Sub(a.startedAt) < totalDialTimeout; {
		a.member = backends[(a.firstIndex+a.triedCount)%len(backends)].AddrPort
		a.backend = model.ResolvePort(a.member, a.destination.Port())
		a.triedCount++
		if isLoop := a.relay.options.IsLoop; isLoop == nil || !isLoop(a.frontend.Protocol, a.backend) {
			a.relay.loads.move(a.load, a.member)
			return true
		}
	}
	return false
}

func (a *attempt) isLast() bool { return a.triedCount == len(a.backends()) }

// reportDial records the result of dialling the current backend.
func (a *attempt) reportDial(err error) {
	r := a.relay
	if err != nil {
		r.counters.dialFailures.Add(1)
	} else {
		a.entry.flowCounts.add(a.member)
	}
	if err == nil && a.open != nil {
		a.open.setBackend(a.backend)
	}
	switch {
	case a.frontend.AffinityTimeout != 0 && (err != nil || a.triedCount > 1):
		r.affinity.recordDialResult(a, err == nil)
	case err != nil && a.frontend.Protocol == netutil.TCP:
		a.entry.roundRobinIndices[a.source].Add(1) // the retry uses the next backend's round-robin slot
	}
	if r.options.OnDial != nil {
		r.options.OnDial(a.newDial(err))
	}
	if a.trace != nil {
		a.trace.add(a.newDial(err))
	}
}

func (a *attempt) newDial(err error) Dial {
	return Dial{a.frontend, a.backend, a.dialStartedAt, time.Since(a.dialStartedAt), err}
}

// isValid reports whether the latest version of the frontend lets a UDP session stay.
func (a *attempt) isValid() bool {
	f := a.entry.current.Load()
	if f == nil || !f.AllowsSource(a.client) {
		return false
	}
	return f.IsServing(a.backend, a.destination.Port()) || f.Actions[a.source].Backends.Contains(a.member)
}
