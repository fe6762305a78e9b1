package failover

import (
	"context"
	"log/slog"
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"sluice/internal/async"
	"sluice/internal/model"
	"sluice/internal/netutil"
	"sluice/internal/planner"
)

const (
	// How often the TrafficObserver is polled. While nothing fails, these wake-ups are most of the cost of failover.
	pollInterval, idlePollInterval = 200 * time.Millisecond, 500 * time.Millisecond
	// refreshInterval is how often the peers and ejections of failing backends are read from the plan.
	refreshInterval = time.Second
	retryInterval   = 5 * time.Second
	// readTimeShare limits each kind of read from the TrafficObserver to one part in this many of the time.
	readTimeShare = 11
)

// Ejection is a backend that this node has removed from some Services.
type Ejection struct {
	Backend   netip.AddrPort
	Services  []model.Name // sorted
	Since     time.Time    // the first unanswered connection attempt
	ExpiresAt time.Time    // when the backend gets real traffic again, at the latest
	Evidence  string
}

// Options are the dependencies of a Monitor.
type Options struct {
	Observer TrafficObserver
	Relayed  bool // the data plane connects to backends itself
	Planner  planner.Reader
	Send     func(model.Update)
	// Report is called when the plan ejects a backend, and when the ejection ends.
	Report func(e Ejection, ejected bool)
}

// Monitor runs failover for the whole node. While no Service asks for it, it sleeps.
type Monitor struct {
	Options
	wake      async.Signal
	ejections atomic.Pointer[[]Ejection]
	lastErr   atomic.Pointer[error]

	mu             sync.Mutex
	enabled        bool
	pendingChanges []model.FrontendChange

	detector    outlierDetector
	removals    removalTracker
	results     chan probeResult
	rules       ruleSet
	deadOwners  []model.Name // as of the last refreshEjections
	lastUpdate  model.Update
	nextRefresh time.Time
	answers     LastSeen
	answersErr  error

	answersThrottle async.Throttle
}

type probeResult struct {
	probeRound
	outcome probeOutcome
}

// New returns a monitor that does nothing before Run.
func New(options Options) *Monitor {
	return &Monitor{
		Options: options, wake: async.NewSignal(), results: make(chan probeResult, maxProbeRounds),
		answersThrottle: async.Throttle{TimeShare: readTimeShare},
		rules:           ruleSet{},
		detector:        outlierDetector{backends: map[netip.AddrPort]*backendHealth{}, relayed: options.Relayed},
		removals:        removalTracker{observer: options.Observer, byKey: map[netutil.Key]map[netip.AddrPort]time.Time{}},
	}
}

// OnChange queues a change. enabled says whether any Service has failover after it. It does not block.
func (m *Monitor) OnChange(c *model.Change, enabled bool) {
	m.mu.Lock()
	defer m.mu.Unlock()
	wasEnabled := m.enabled
	m.enabled = enabled
	for _, change := range c.Frontends {
		if change.Old != nil && change.Old.Failover || change.New != nil && change.New.Failover {
			m.pendingChanges = append(m.pendingChanges, change)
		}
	}
	if enabled && !wasEnabled {
		m.wake.Raise()
	}
}

// ListEjections returns the current ejections.
func (m *Monitor) ListEjections() []Ejection {
	if list := m.ejections.Load(); list != nil {
		return *list
	}
	return nil
}

// Err says why failover does not work now, or is nil.
func (m *Monitor) Err() error {
	if err := m.lastErr.Load(); err != nil {
		return *err
	}
	return nil
}

// Run monitors the traffic until ctx is done. Call it after the first OnChange.
func (m *Monitor) Run(ctx context.Context) {
	next := time.NewTimer(0)
	defer next.Stop()
	for {
		select {
		case <-ctx.Done():
			return
		case r := <-m.results:
			m.detector.handleProbeResult(r.probeRound, r.outcome, m.readAnswers, time.Now())
			m.probeAndPublish(ctx, time.Now())
		case <-m.wake:
			next.Reset(0)
		case <-next.C:
			if delay, isActive := m.pollObserver(ctx); isActive {
				next.Reset(delay)
			}
		}
	}
}

// pollObserver runs one detection cycle. If isActive, the next one is due after delay.
func (m *Monitor) pollObserver(ctx context.Context) (delay time.Duration, isActive bool) {
	start := time.Now()
	enabled := m.applyPendingChanges(start)
	if !enabled && len(m.removals.byKey) == 0 && len(m.detector.backends) == 0 && len(m.ListEjections()) == 0 {
		if err := m.Observer.Stop(); err != nil {
			slog.Debug("Failed to remove the failover rules", "err", err)
		}
		m.lastErr.Store(nil)
		return 0, false
	}
	delay, err := pollInterval, m.Observer.Sync()
	if err == nil {
		delay, err = m.detectFailures(start)
	}
	throttle := async.Throttle{TimeShare: readTimeShare}
	throttle.RecordRun(start, time.Since(start))
	delay = max(delay, throttle.GetDelay(time.Now()))
	m.probeAndPublish(ctx, time.Now())
	if err == nil {
		m.lastErr.Store(nil)
		return min(delay, retryInterval), true
	}
	previousErr := m.lastErr.Swap(&err)
	if previousErr == nil {
		slog.Error("Failover cannot observe traffic; will retry", "err", err)
	}
	return retryInterval, true
}

func (m *Monitor) applyPendingChanges(now time.Time) (enabled bool) {
	m.mu.Lock()
	changes, enabled := m.pendingChanges, m.enabled
	m.pendingChanges = nil
	m.mu.Unlock()
	cache, remainingCount := newMemberCache(), maxRemovals
	for _, change := range changes {
		m.rules.apply(change)
		remainingCount -= m.removals.applyChange(change, cache, remainingCount, now)
	}
	m.removals.deleteExpired(now)
	return enabled
}

func (m *Monitor) detectFailures(now time.Time) (delay time.Duration, err error) {
	unanswered, err := m.Observer.ListUnanswered()
	if suspects := m.detector.listSuspects(unanswered, now); len(suspects) > 0 {
		peersByBackend := m.findUsage(suspects).peersByBackend
		for _, backend := range suspects {
			m.detector.startProbing(backend, peersByBackend[backend], now)
		}
	}
	m.detector.recordFailures(unanswered)
	if len(unanswered) == 0 && len(m.detector.backends) == 0 {
		return idlePollInterval, err
	}
	return pollInterval, err
}

// probeAndPublish starts the probes that are due, sends the dead backends to the planner, and reports ejections.
func (m *Monitor) probeAndPublish(ctx context.Context, now time.Time) {
	for _, r := range m.detector.scheduleProbes(now) {
		go func() { m.results <- probeResult{r, probeTargets(ctx, r.targets...)} }()
	}
	if !slices.Equal(m.detector.listDead(), m.lastUpdate.Dead) || now.After(m.nextRefresh) && (len(m.detector.backends) > 0 || len(m.ListEjections()) > 0) {
		m.nextRefresh = now.Add(refreshInterval)
		m.applyPendingChanges(now)
		m.refreshEjections(now)
	}
	if dead := m.detector.listDead(); !slices.Equal(dead, m.lastUpdate.Dead) || !slices.Equal(m.deadOwners, m.lastUpdate.DeadOwners) {
		m.lastUpdate, m.nextRefresh = model.Update{Dead: dead, DeadOwners: m.deadOwners}, now.Add(pollInterval/2)
		m.Send(m.lastUpdate)
	}
}

// readAnswers caches its result, and an error too, for as long as answersThrottle forbids another read.
func (m *Monitor) readAnswers() (LastSeen, error) {
	if start := time.Now(); m.answersThrottle.GetDelay(start) == 0 {
		m.answers, m.answersErr = m.Observer.ListAnswered()
		if m.answersErr != nil {
			slog.Warn("Failed to list answered connections; ejecting no backend until that succeeds", "err", m.answersErr)
		}
		m.answersThrottle.RecordRun(start, time.Since(start))
	}
	return m.answers, m.answersErr
}
