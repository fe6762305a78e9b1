//go:build linux

package nftables

import (
	"context"
	"errors"
	"maps"
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"sluice/internal/dataplane"
	"sluice/internal/linux/nft"
	"sluice/internal/model"
	"sluice/internal/netutil"
)

const (
	// counterIdleTimeout is how long a counter stays unused before it makes room for others.
	counterIdleTimeout = 10 * time.Minute
	// Only a dump can find a deleted frontend's counters. One is scheduled after
	// cleanupDelay plus cleanupIntervalFactor times the duration of the previous dump.
	cleanupDelay, cleanupIntervalFactor = time.Second, 50
)

// counterReader reads one generation's counters.
type counterReader struct {
	readMutex    sync.Mutex
	sets         []*counterSet
	overflowSets []*nft.Set
	readDuration atomic.Int64 // nanoseconds, for the last reading

	mu                 sync.Mutex // never held while the kernel is read
	deletedKeys        map[netutil.Key]struct{}
	isCleanupScheduled bool
}

// counterSet remembers its counters, since a dump can miss one while packets add others.
type counterSet struct {
	*nft.Set
	family    netutil.IPFamily
	verdict   model.Verdict // that it counts
	hasRanges bool
	values    map[string]counterValue // by the element's key
}

type counterValue struct {
	total     uint64
	changedAt time.Time
}

func newCounterReader(rulesets map[netutil.IPFamily]*ruleset) *counterReader {
	reader := counterReader{deletedKeys: map[netutil.Key]struct{}{}}
	for family, r := range rulesets {
		reader.overflowSets = append(reader.overflowSets, r.affinityOverflows)
		for _, s := range r.listDirectMaps() {
			for verdict, set := range [...]*nft.Set{model.Drop: s.drops, model.Reject: s.rejections, model.Forward: s.connections} {
				reader.sets = append(reader.sets, &counterSet{
					Set: set, family: family, verdict: model.Verdict(verdict), hasRanges: s == &r.ranges, values: map[string]counterValue{},
				})
			}
		}
	}
	return &reader
}

func (reader *counterReader) listSets() (sets []*nft.Set) {
	for _, c := range reader.sets {
		sets = append(sets, c.Set)
	}
	return sets
}

// trackDeletions schedules the deletion of deleted frontends' counters.
func (reader *counterReader) trackDeletions(frontends []model.FrontendChange) {
	if reader == nil {
		return
	}
	reader.mu.Lock()
	defer reader.mu.Unlock()
	for _, t := range frontends {
		if t.New == nil {
			reader.deletedKeys[t.Key()] = struct{}{}
		} else {
			delete(reader.deletedKeys, t.Key())
		}
	}
	if !reader.isCleanupScheduled && len(reader.deletedKeys) > 0 {
		reader.isCleanupScheduled = true
		// After a failure they expire by counterIdleTimeout.
		time.AfterFunc(cleanupDelay+cleanupIntervalFactor*time.Duration(reader.readDuration.Load()), func() { _, _ = reader.read(time.Now()) })
	}
}

// ReadCounters reads the counters on a socket of its own.
func (d *DataPlane) ReadCounters(context.Context) (dataplane.Counters, error) {
	if reader := d.counters.Load(); reader != nil {
		return reader.read(time.Now())
	}
	return dataplane.Counters{}, nil
}

// read also deletes the counters that are idle, or whose frontend is gone.
func (reader *counterReader) read(now time.Time) (counters dataplane.Counters, err error) {
	reader.readMutex.Lock()
	defer reader.readMutex.Unlock()
	reader.mu.Lock()
	deletedKeys := reader.deletedKeys
	reader.deletedKeys, reader.isCleanupScheduled = map[netutil.Key]struct{}{}, false
	reader.mu.Unlock()
	defer func(begin time.Time) { reader.readDuration.Store(int64(time.Since(begin))) }(time.Now())

	var conn nft.Conn
	defer conn.Close()
	for _, c := range reader.sets {
		err = errors.Join(err, c.read(&conn, now, deletedKeys))
		for key, r := range c.values {
			counters.Counts = append(counters.Counts, c.parseCount([]byte(key), r.total))
		}
	}
	return counters, err
}

func (c *counterSet) read(conn *nft.Conn, now time.Time, deletedKeys map[netutil.Key]struct{}) error {
	obsolete := map[string]struct{}{} // a dump can also repeat one
	err := conn.Entries(c.Set, func(e nft.Entry) {
		key := string(e.Key())
		if last, known := c.values[key]; !known || last.total != e.Packets() {
			c.values[key] = counterValue{e.Packets(), now}
		}
		if _, orphan := deletedKeys[c.parseCount(e.Key(), 0).Key]; orphan || now.Sub(c.values[key].changedAt) >= counterIdleTimeout {
			obsolete[key] = struct{}{}
		}
	})
	var tx nft.Tx
	keys, remove := slices.Collect(maps.Keys(obsolete)), func(tx *nft.Tx, key string) { tx.DeleteElement(c.Set, []byte(key)) }
	if err := errors.Join(err, writeInBatches(conn, &tx, keys, remove), conn.Commit(&tx)); err != nil {
		return err
	}
	for key := range obsolete {
		delete(c.values, key)
	}
	return nil
}

func (c *counterSet) parseCount(element []byte, total uint64) (count dataplane.Count) {
	switch addrSize := c.family.Unspecified().BitLen() / 8; {
	case c.verdict == model.Drop:
		count.Drops = total
	case c.verdict == model.Reject:
		count.Rejections = total
	case c.hasRanges:
		backend, _ := netip.AddrFromSlice(element[:addrSize])
		count.Connections, count.Backend, element = total, netip.AddrPortFrom(backend, 0), element[addrSize:]
	default:
		count.Connections = total
		count.Backend, element = c.Table.Family.CutAddrPort(element)
	}
	if c.hasRanges {
		count.Key = parseRangeRuleKey(element, c.family)
	} else {
		count.Key, _ = parseKey(element, c.family)
	}
	return count
}
