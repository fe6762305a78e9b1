package query

import (
	"context"
	"errors"
	"maps"
	"math"
	"net/netip"
	"slices"
	"time"

	"sluice/internal/async"
	"sluice/internal/linux/conntrack"
	"sluice/internal/netutil"
)

const (
	// maxAttempts bounds the unreplied entries that one explanation examines.
	maxAttempts = 16384
	// A connection counts as unanswered after minUnansweredTime. The table's timeouts have only
	// seconds, so a younger entry must be in two scans that are this far apart.
	minUnansweredTime = 250 * time.Millisecond
	// recentTime is how long an unanswered attempt outweighs the same client's established connections,
	// which a new firewall rule does not affect.
	recentTime        = 10 * time.Second
	maxFailingClients = 10
	// Lost packets are evidence only if they are at least one in lostShareDivisor of those translated.
	lostShareDivisor = 20
)

// backendWatch gathers conntrack's evidence about some backends. It matches an entry by the source of its
// replies, which is the backend in every mode: after DNAT, behind IPVS, and for a relay's or a translated socket's connection.
type backendWatch struct {
	*evidence
	querier      *Querier
	tcpFrontends map[netutil.Key]bool
	filters      []conntrack.Filter

	attempts     map[attemptKey]*attempt
	attemptCount int
	createdCount int // of TCP entries
}

// attemptKey identifies the connections of one client to one backend.
type attemptKey struct {
	client  netip.Addr
	backend backendKey
}

// attempt is the unreplied entries of an attemptKey.
type attempt struct {
	idleTimes map[uint16]time.Duration // by source port
	// An entry that has been idle for longer than supersededAfter is older than one of the client's successes.
	supersededAfter time.Duration
}

func newBackendWatch(q *Querier, s *explainContext, found *evidence) *backendWatch {
	w := &backendWatch{evidence: found, querier: q, tcpFrontends: map[netutil.Key]bool{}, attempts: map[attemptKey]*attempt{}}
	for _, c := range s.claims {
		if c.Protocol == netutil.TCP && !c.IsRange() && c.Winner == c.Frontend {
			w.tcpFrontends[c.Key] = true
		}
	}
	filters := filterSet{}
	for backend := range found.backends {
		filters[conntrack.Filter{Family: netutil.GetIPFamily(backend.Address.Addr()), Protocol: backend.Protocol, ReplySourcePort: backend.Address.Port()}] = true
	}
	w.filters = filters.reduce()
	return w
}

// run reads the table, and receives events for duration.
func (w *backendWatch) run(ctx context.Context, duration time.Duration) error {
	if duration == 0 {
		return w.readTable(ctx, 0)
	}
	// The events' goroutine alone writes refusals and createdCount until stop returns.
	stop := startReceiving(ctx, true, w.handleEvent)
	end := time.Now().Add(duration)
	before, beforeErr := w.sumConnections(ctx)
	tableErr := w.readTable(ctx, time.Until(end))
	_ = async.Sleep(ctx, time.Until(end)) // the caller checks ctx
	after, afterErr := w.sumConnections(ctx)
	eventsErr := stop()
	if eventsErr == nil {
		w.watchedFor = duration
	}
	if errors.Join(beforeErr, afterErr, tableErr, eventsErr) == nil && after > before {
		w.lostCount = w.countLostPackets(int(after - before))
	}
	if tableErr != nil {
		return tableErr
	}
	return eventsErr
}

func (w *backendWatch) sumConnections(ctx context.Context) (uint64, error) {
	if w.querier.Relayed || len(w.tcpFrontends) == 0 { // a relay counts only the connections that a backend has accepted
		return 0, nil
	}
	return w.querier.NodeTraffic.SumConnections(ctx, w.tcpFrontends)
}

// countLostPackets compares the data plane's count with conntrack's. A data plane counts a SYN as it translates it,
// and conntrack creates the entry only if no filter on this node then drops it.
func (w *backendWatch) countLostPackets(translatedCount int) int {
	if w.querier.NodeTraffic.Features.HasDelayedCounters {
		// The count may include connections from before the watch, so only a total lack of entries is evidence.
		for _, backend := range w.backends {
			if w.createdCount > 0 || backend.Answered > 0 || backend.Unanswered > 0 {
				return 0
			}
		}
	}
	lostCount := max(translatedCount-w.createdCount, 0)
	if lostCount*lostShareDivisor < translatedCount { // a policy engine may still hold the last few in a queue
		return 0
	}
	return lostCount
}

func (w *backendWatch) handleEvent(event conntrack.Event, e *conntrack.Entry) {
	backend := w.backends[getBackendKey(e)]
	switch {
	case event == conntrack.Refused && backend != nil:
		backend.Refused++
	case event == conntrack.Created && e.Protocol == netutil.TCP && (backend != nil || w.isToFrontend(e)):
		w.createdCount++
	}
}

// isToFrontend covers the backends that the request's clients do not have, or that are newer than its view.
func (w *backendWatch) isToFrontend(e *conntrack.Entry) bool {
	key := getDestinationKey(e)
	nodePort := netutil.Key{Addr: key.Family().Unspecified(), Port: key.Port, Protocol: key.Protocol}
	return w.tcpFrontends[key] || w.tcpFrontends[nodePort]
}

// readTable may wait up to maxWait, to see whether the newest entries get a reply.
func (w *backendWatch) readTable(ctx context.Context, maxWait time.Duration) error {
	if err := w.scanBackends(ctx, true, w.addAttempt); err != nil {
		return err
	}
	recheckAt := time.Now().Add(minUnansweredTime)
	if err := w.scanBackends(ctx, false, w.addAnswer); err != nil {
		return err
	}
	w.hasConntrack = true
	isStillUnreplied := map[netip.AddrPort]bool{}
	if w.attemptCount > 0 && maxWait >= minUnansweredTime {
		_ = async.Sleep(ctx, time.Until(recheckAt)) // the scan checks ctx
		err := w.scanBackends(ctx, true, func(e *conntrack.Entry, _ *backendEvidence) {
			if w.attempts[getAttemptKey(e)] != nil && len(isStillUnreplied) < 2*maxAttempts {
				isStillUnreplied[e.Client] = true
			}
		})
		if err != nil {
			return err
		}
	}
	w.countUnanswered(isStillUnreplied)
	return nil
}

func (w *backendWatch) scanBackends(ctx context.Context, onlyUnreplied bool, visit func(*conntrack.Entry, *backendEvidence)) error {
	for _, filter := range w.filters {
		filter.OnlyUnreplied = onlyUnreplied
		err := conntrack.Scan(ctx, filter, func(e *conntrack.Entry) {
			if backend := w.backends[getBackendKey(e)]; backend != nil {
				visit(e, backend)
			}
		})
		if err != nil {
			return err
		}
	}
	return nil
}

func getAttemptKey(e *conntrack.Entry) attemptKey {
	return attemptKey{e.Client.Addr(), getBackendKey(e)}
}

func (w *backendWatch) addAttempt(e *conntrack.Entry, _ *backendEvidence) {
	if w.attemptCount == maxAttempts || e.Protocol == netutil.TCP && e.State != conntrack.SYNSent || e.Protocol == netutil.UDP && w.udpProbeSources[e.Client] {
		return
	}
	w.attemptCount++
	key := getAttemptKey(e)
	if w.attempts[key] == nil {
		w.attempts[key] = &attempt{idleTimes: map[uint16]time.Duration{}, supersededAfter: math.MaxInt64}
	}
	w.attempts[key].idleTimes[e.Client.Port()] = e.IdleTime
}

func (w *backendWatch) addAnswer(e *conntrack.Entry, backend *backendEvidence) {
	if !e.HasReply {
		return
	}
	if backend.Answered == 0 || e.IdleTime < backend.answeredIdleTime {
		backend.answeredIdleTime = e.IdleTime
	}
	backend.Answered++
	if a := w.attempts[getAttemptKey(e)]; a != nil {
		supersededAfter := e.IdleTime
		if e.State == conntrack.Established {
			supersededAfter = max(supersededAfter, recentTime)
		}
		a.supersededAfter = min(a.supersededAfter, supersededAfter)
	}
}

func (w *backendWatch) countUnanswered(isStillUnreplied map[netip.AddrPort]bool) {
	for _, key := range slices.SortedFunc(maps.Keys(w.attempts), func(a, b attemptKey) int { return a.client.Compare(b.client) }) {
		a, backend := w.attempts[key], w.backends[key.backend]
		for port, idleTime := range a.idleTimes {
			if idleTime > a.supersededAfter || idleTime == 0 && !isStillUnreplied[netip.AddrPortFrom(key.client, port)] {
				continue
			}
			if backend.Unanswered == 0 || idleTime < backend.unansweredIdleTime {
				backend.unansweredIdleTime = idleTime
			}
			backend.Unanswered++
			if len(backend.failingClients) < maxFailingClients && !slices.Contains(backend.failingClients, key.client) {
				backend.failingClients = append(backend.failingClients, key.client)
			}
		}
	}
}
