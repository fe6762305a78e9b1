package l4proxy

import (
	"maps"
	"net/netip"
	"slices"
	"sync"
	"time"

	"sluice/internal/model"
)

const (
	maxAffinityEntries = 1 << 17 // further clients are served without affinity
	affinityGCInterval = 10 * time.Second
)

// affinityTable holds the session affinity entries, for all frontends of a Service port together.
type affinityTable struct {
	mu            sync.Mutex
	entries       map[affinityKey]affinityEntry
	lastGCAt      time.Time
	overflowCount uint64 // entries that did not fit
}

type affinityKey struct {
	owner   model.PortName
	client  netip.Addr
	isRange bool // its backends have no port
}

type affinityEntry struct {
	backend   netip.AddrPort
	expiresAt time.Time
}

func (a *attempt) affinityKey() affinityKey {
	return affinityKey{a.frontend.Owner, a.client, a.frontend.HasRanges}
}

// selectBackend returns the index of the client's backend. It sets the entry before the dial,
// so that connections made at the same time agree.
func (t *affinityTable) selectBackend(a *attempt) int {
	t.mu.Lock()
	defer t.mu.Unlock()
	bound := t.entries[a.affinityKey()]
	index := slices.IndexFunc(a.backends(), func(backend model.Backend) bool { return backend.AddrPort == bound.backend })
	if index < 0 || a.startedAt.After(bound.expiresAt) {
		index = a.selectIndex()
	}
	t.setEntry(a, a.backends()[index].AddrPort)
	return index
}

// recordDialResult sets the client's entry to a backend that answered, or deletes its entry for one that did not.
func (t *affinityTable) recordDialResult(a *attempt, answered bool) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if answered {
		t.setEntry(a, a.member)
	} else if t.entries[a.affinityKey()].backend == a.member {
		delete(t.entries, a.affinityKey())
	}
}

func (t *affinityTable) setEntry(a *attempt, backend netip.AddrPort) {
	if t.entries == nil {
		t.entries = map[affinityKey]affinityEntry{}
	}
	t.deleteExpired(a.startedAt)
	if _, known := t.entries[a.affinityKey()]; known || len(t.entries) < maxAffinityEntries {
		t.entries[a.affinityKey()] = affinityEntry{backend, a.startedAt.Add(a.frontend.AffinityTimeout)}
	} else {
		t.overflowCount++
	}
}

func (t *affinityTable) deleteExpired(now time.Time) {
	if now.Sub(t.lastGCAt) > affinityGCInterval {
		t.lastGCAt = now
		maps.DeleteFunc(t.entries, func(_ affinityKey, b affinityEntry) bool { return now.After(b.expiresAt) })
	}
}
