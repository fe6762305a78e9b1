package failover

import (
	"cmp"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"strings"
	"time"

	"sluice/internal/model"
)

const (
	// unansweredThreshold is how long a connection attempt may be pending before its backend is probed.
	unansweredThreshold   = 300 * time.Millisecond
	confirmProbeCount     = 3
	controlProbeCount     = 2
	recoveryProbeInterval = time.Second

	baseEjectionTime = 15 * time.Second // doubles with each consecutive ejection
	maxEjectionTime  = 4 * time.Minute
	inconclusiveTime = 5 * time.Second // for a failure that a NetworkPolicy may cause, which ejects nothing
	ignoreTime       = 5 * time.Second // for a server that is not a backend, or has no peers

	// These bound the work that a port scan, or the loss of many nodes, can cause.
	maxTrackedBackends = 1 << 14
	maxProbeRounds     = 256
	maxClients         = 8
)

type healthState uint8

const (
	stateHealthy      healthState = iota // only an attempt after backendHealth.since starts probes
	stateProbing                         // probes are under way
	stateProbingPeers                    // they failed, and peers are probed to rule out a NetworkPolicy
	stateFailing
)

// backendHealth is the detector's state for one backend.
type backendHealth struct {
	state         healthState
	since         time.Time    // of the first unanswered attempt; in stateHealthy, the time after which attempts count
	failedClients []netip.Addr // whose attempts went unanswered
	relayed       bool         // all clients are one: the relay
	peerInfo      peerBackends

	probeOutcome probeOutcome
	probing      bool
	lastProbe    time.Time

	policyExcluded bool // NetworkPolicy is ruled out, so it may be ejected
	expiresAt      time.Time
	ejectionCount  int
}

func (health *backendHealth) hasFailedClient(client netip.Addr) bool {
	return health.relayed || slices.Contains(health.failedClients, client)
}

func (health *backendHealth) formatEvidence() string {
	clients := strings.Trim(fmt.Sprint(health.failedClients), "[]")
	if health.relayed {
		clients = "the relay"
	}
	return fmt.Sprintf("connections from %s have failed since %s, none has succeeded, and %d probes %s",
		clients, health.since.UTC().Format(time.TimeOnly+" MST"), confirmProbeCount, health.probeOutcome)
}

// peerBackends says whether a backend is local, and which backends share a Service port with it.
type peerBackends struct {
	local bool
	peers map[netip.AddrPort]bool // the other backends of its Service ports, and whether each is local
}

// probeRound is the probes to send for one backend. targets are that backend or its peers.
type probeRound struct {
	backend netip.AddrPort
	targets []netip.AddrPort
}

// outlierDetector decides which backends are dead. It does no I/O and reads no clock.
type outlierDetector struct {
	backends        map[netip.AddrPort]*backendHealth
	probeRoundCount int
	relayed         bool
}

// listSuspects returns the healthy backends that have an attempt unanswered for unansweredThreshold.
func (d *outlierDetector) listSuspects(unanswered LastSeen, now time.Time) (backends []netip.AddrPort) {
	for pair, since := range unanswered {
		health := d.backends[pair.Backend]
		if now.Sub(since) >= unansweredThreshold && (health == nil || health.state == stateHealthy && since.After(health.since)) {
			backends = append(backends, pair.Backend)
		}
	}
	slices.SortFunc(backends, netip.AddrPort.Compare)
	return slices.Compact(backends)
}

// startProbing moves a result of listSuspects to stateProbing, unless it has no peers.
func (d *outlierDetector) startProbing(backend netip.AddrPort, peerInfo peerBackends, now time.Time) {
	health := d.backends[backend]
	if health == nil {
		if len(d.backends) >= maxTrackedBackends && len(peerInfo.peers) == 0 {
			return
		}
		health = &backendHealth{relayed: d.relayed}
		d.backends[backend] = health
	}
	if len(peerInfo.peers) == 0 {
		health.markHealthy(now.Add(ignoreTime))
		return
	}
	health.state, health.since, health.failedClients, health.peerInfo = stateProbing, now, nil, peerInfo
}

// recordFailures adds the unanswered attempts to the backends in stateProbing.
func (d *outlierDetector) recordFailures(unanswered LastSeen) {
	for pair, since := range unanswered {
		health := d.backends[pair.Backend]
		if health == nil || health.state != stateProbing || health.probing {
			continue
		}
		if since.Before(health.since) {
			health.since = since
		}
		if len(health.failedClients) < maxClients && !slices.Contains(health.failedClients, pair.Client) {
			health.failedClients = append(health.failedClients, pair.Client)
		}
	}
}

func (health *backendHealth) markHealthy(from time.Time) {
	health.state, health.since, health.policyExcluded, health.peerInfo = stateHealthy, from, false, peerBackends{}
}

// scheduleProbes expires ejections and unused entries, and returns the probe rounds that are due.
func (d *outlierDetector) scheduleProbes(now time.Time) (rounds []probeRound) {
	for backend, health := range d.backends {
		if health.state == stateFailing && now.After(health.expiresAt) {
			health.markHealthy(now) // real traffic tests it again
		}
		if health.state == stateHealthy && !health.probing && now.Sub(health.since) > UnansweredRetention+time.Duration(min(health.ejectionCount, 1))*maxEjectionTime {
			delete(d.backends, backend)
		}
		if targets := d.selectProbeTargets(backend, health, now); targets != nil && !health.probing && d.probeRoundCount < maxProbeRounds {
			health.probing, health.lastProbe = true, now
			d.probeRoundCount++
			rounds = append(rounds, probeRound{backend, targets})
		}
	}
	return rounds
}

func (d *outlierDetector) selectProbeTargets(backend netip.AddrPort, health *backendHealth, now time.Time) []netip.AddrPort {
	switch {
	case health.state == stateProbing:
		return slices.Repeat([]netip.AddrPort{backend}, confirmProbeCount)
	case health.state == stateProbingPeers && !health.probing:
		if controls := d.selectControlPeers(health); controls != nil {
			return controls
		}
		health.markFailing(false, now)
	case health.state == stateFailing && now.Sub(health.lastProbe) >= recoveryProbeInterval:
		return []netip.AddrPort{backend}
	}
	return nil
}

// selectControlPeers returns healthy peers to which a NetworkPolicy would apply as it does to health.
// Local peers do not qualify, since a node can always reach its own pods.
func (d *outlierDetector) selectControlPeers(health *backendHealth) (selectControlPeers []netip.AddrPort) {
	for peer, local := range health.peerInfo.peers {
		if other := d.backends[peer]; !local && (other == nil || other.state == stateHealthy) && len(selectControlPeers) < controlProbeCount {
			selectControlPeers = append(selectControlPeers, peer)
		}
	}
	return selectControlPeers
}

// handleProbeResult applies the outcome of a round. It calls readAnswers only if it needs the successes of real traffic.
func (d *outlierDetector) handleProbeResult(round probeRound, outcome probeOutcome, readAnswers func() (LastSeen, error), now time.Time) {
	health := d.backends[round.backend]
	health.probing = false
	d.probeRoundCount--
	if health.state == stateHealthy {
		health.since = now // the probe was an unanswered attempt too
		return
	}
	answersProbe := round.targets[0] == round.backend && outcome == probeSucceeded
	var answers LastSeen
	if !answersProbe {
		var err error
		answers, err = readAnswers()
		if err != nil {
			// Real traffic may have succeeded, so this round must not eject. An ejection in force stays.
			if health.state != stateFailing {
				health.markHealthy(now)
			}
			return
		}
	}
	switch {
	case answersProbe || health.hasRecentSuccess(round.backend, answers):
		health.markHealthy(now)
		health.ejectionCount = 0
	case health.state == stateProbingPeers:
		health.markFailing(outcome == probeSucceeded, now)
	case health.state == stateProbing && len(round.targets) == confirmProbeCount:
		health.probeOutcome, health.state = outcome, stateProbingPeers
		if health.peerInfo.local || health.hasPeerSuccess(answers) {
			health.markFailing(true, now)
		}
	}
}

// hasRecentSuccess reports whether real traffic shows that backend is alive. A success from before health.since
// counts too, unless one of failedClients had one: that indicates a dead backend, not a NetworkPolicy.
func (health *backendHealth) hasRecentSuccess(backend netip.AddrPort, answers LastSeen) bool {
	var hadSuccess, clientNowFails bool
	for pair, last := range answers {
		if pair.Backend != backend {
			continue
		}
		if last.After(health.since) {
			return true
		}
		hadSuccess, clientNowFails = true, clientNowFails || health.hasFailedClient(pair.Client)
	}
	return hadSuccess && !clientNowFails && health.state != stateFailing
}

// hasPeerSuccess reports whether a peer has answered one of failedClients since health.since.
func (health *backendHealth) hasPeerSuccess(answers LastSeen) bool {
	for pair, last := range answers {
		if _, peer := health.peerInfo.peers[pair.Backend]; peer && last.After(health.since) && health.hasFailedClient(pair.Client) {
			return true
		}
	}
	return false
}

func (health *backendHealth) markFailing(policyExcluded bool, now time.Time) {
	health.state, health.policyExcluded, health.expiresAt = stateFailing, policyExcluded, now.Add(inconclusiveTime)
	if policyExcluded {
		health.expiresAt = now.Add(min(baseEjectionTime<<min(health.ejectionCount, 8), maxEjectionTime))
		health.ejectionCount++
	}
}

// listFailing returns the backends whose probes fail, the earliest first.
func (d *outlierDetector) listFailing() []netip.AddrPort {
	backends := slices.DeleteFunc(slices.Collect(maps.Keys(d.backends)), func(b netip.AddrPort) bool { return d.backends[b].state != stateFailing })
	slices.SortFunc(backends, func(a, b netip.AddrPort) int {
		return cmp.Or(d.backends[a].since.Compare(d.backends[b].since), a.Compare(b))
	})
	return backends
}

// listDead returns the value for Update.Dead.
func (d *outlierDetector) listDead() []model.DeadBackend {
	dead := []model.DeadBackend{}
	for _, backend := range d.listFailing() {
		dead = append(dead, model.DeadBackend{AddrPort: backend, PolicyExcluded: d.backends[backend].policyExcluded})
	}
	return dead
}
