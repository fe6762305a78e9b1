//go:build linux

package iptables

import (
	"context"
	"maps"
	"slices"
	"sync"

	"sluice/internal/dataplane"
	"sluice/internal/linux/xtables"
	"sluice/internal/model"
	"sluice/internal/netutil"
)

// counterStore holds the counters and statistics that other goroutines read. Its lock is never held during I/O.
type counterStore struct {
	mu          sync.Mutex
	counting    map[xtables.TableRef]map[string]struct{} // the chains that have a counting rule
	accumulated totals                                   // the final counts of deleted rules
	reported    totals
	epoch       int // changes when totals start again

	rules    map[xtables.TableRef]*dataplane.RuleCount
	failures [netutil.NumFamilies]uint64
}

type totals map[label]uint64

func (t totals) add(counters []xtables.Counter) {
	for _, counter := range counters {
		if l, ok := parseLabel(counter.Comment); ok && l.counted != "" && counter.Packets > 0 {
			t[l] += counter.Packets
		}
	}
}

func (s *counterStore) reset() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.counting, s.accumulated, s.reported, s.rules = map[xtables.TableRef]map[string]struct{}{}, totals{}, totals{}, map[xtables.TableRef]*dataplane.RuleCount{}
	s.epoch++
}

// readFinalCounters reads the counters of rules that are about to be deleted.
func readFinalCounters(at xtables.TableRef, deletedLabels map[string][]string) ([]xtables.Counter, error) {
	labels := map[string]bool{}
	for _, ofChain := range deletedLabels {
		for _, text := range ofChain {
			labels[text] = true
		}
	}
	counters, err := at.Tool.Counters(at.Table, slices.Collect(maps.Keys(deletedLabels))...)
	return slices.DeleteFunc(counters, func(c xtables.Counter) bool { return !labels[c.Comment] }), err
}

// record accounts for an edit that the kernel has committed.
func (s *counterStore) record(at xtables.TableRef, e *tableEdit, written int, final []xtables.Counter) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.counting[at] == nil {
		s.counting[at], s.rules[at] = map[string]struct{}{}, &dataplane.RuleCount{Family: at.Tool.Family, Table: string(at.Table)}
	}
	if written > 0 {
		s.rules[at].Last = written
	}
	s.rules[at].Total = e.table.summary.ruleCount
	for name := range e.before {
		delete(s.counting[at], name)
	}
	for _, c := range e.after {
		if c.hasCounters() {
			s.counting[at][c.name] = struct{}{}
		}
	}
	s.accumulated.add(final)
}

// resetTotals drops the totals of the frontends that a change removes or adds.
func (s *counterStore) resetTotals(c *model.Change) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, t := range c.Frontends {
		if t.New != nil && t.Old != nil {
			continue
		}
		for _, counted := range []string{model.Forward.String(), model.Reject.String(), model.Drop.String(), countedChecked, countedAllowed, countedDenied} {
			delete(s.accumulated, label{t.Key(), counted})
			delete(s.reported, label{t.Key(), counted})
		}
	}
}

func (s *counterStore) recordPartialSyncFailure(family netutil.IPFamily) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.failures[family]++
}

// ReadCounters counts by frontend. The nat table sees the first packet of a connection and no other.
func (d *DataPlane) ReadCounters(context.Context) (dataplane.Counters, error) {
	sums, chains, epoch := d.counters.snapshot()
	for at, names := range chains {
		counters, err := at.Tool.Counters(at.Table, names...)
		if err != nil {
			return dataplane.Counters{}, err
		}
		sums.add(counters)
	}
	return dataplane.Counters{Counts: d.counters.report(sums, epoch)}, nil
}

// snapshot comes before the kernel is read, so that a rule that goes meanwhile is not counted twice.
func (s *counterStore) snapshot() (accumulated totals, counting map[xtables.TableRef][]string, epoch int) {
	s.mu.Lock()
	defer s.mu.Unlock()
	counting = map[xtables.TableRef][]string{}
	for at, names := range s.counting {
		counting[at] = slices.Collect(maps.Keys(names))
	}
	return maps.Clone(s.accumulated), counting, s.epoch
}

// report never lets a total fall: a reading misses a rule that goes meanwhile, and that must not look like a new start.
func (s *counterStore) report(sums totals, epoch int) []dataplane.Count {
	s.mu.Lock()
	defer s.mu.Unlock()
	if epoch != s.epoch {
		return nil
	}
	for l, sum := range sums {
		if l.counted == countedChecked {
			l, sum = label{l.key, countedDenied}, sum-min(sum, sums[label{l.key, countedAllowed}])
		}
		if l.counted != countedAllowed && sum > 0 {
			s.reported[l] = max(sum, s.reported[l])
		}
	}
	byKey := make(map[netutil.Key]dataplane.Count, len(s.reported))
	for l, sum := range s.reported {
		count := byKey[l.key]
		switch count.Key = l.key; l.counted {
		case model.Forward.String():
			count.Connections = sum
		case model.Reject.String():
			count.Rejections = sum
		default:
			count.Drops += sum
		}
		byKey[l.key] = count
	}
	return slices.Collect(maps.Values(byKey))
}

// RuleStats may be called from any goroutine.
func (d *DataPlane) RuleStats() dataplane.RuleStats {
	d.counters.mu.Lock()
	defer d.counters.mu.Unlock()
	stats := dataplane.RuleStats{FailedChanges: d.counters.failures}
	for _, count := range d.counters.rules {
		stats.Tables = append(stats.Tables, *count)
	}
	return stats
}
