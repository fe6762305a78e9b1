//go:build linux

package nftables

import (
	"context"
	"errors"
	"log/slog"
	"slices"
	"strconv"
	"strings"
	"syscall"

	"sluice/internal/linux/nft"
	"sluice/internal/model"
	"sluice/internal/netutil"
)

// generationSeparator stands between a set's or chain's name and its generation.
const generationSeparator = "."

// FullSync builds a new generation of sets and chains beside whatever the tables
// hold, hooks it in, and only then deletes the rest. Packets meet a whole
// generation throughout, and a failure leaves the old one serving.
func (d *DataPlane) FullSync(ctx context.Context, p *model.Plan) ([]netutil.Key, error) {
	// Watched, each element would cost a notification.
	if err := d.stopWatching(); err != nil {
		return nil, err
	}
	commitsBefore, err := d.conn.CountForeignCommits()
	if err != nil {
		return nil, err
	}
	if err := d.buildGeneration(ctx, p); err != nil {
		return nil, err
	}
	counters := newCounterReader(d.rulesets)
	if err := d.startWatching(counters); err != nil {
		return nil, err
	}
	commitsAfter, err := d.conn.CountForeignCommits()
	if err != nil {
		return nil, err
	}
	if err := d.hookGeneration(); err != nil {
		return nil, err
	}
	d.counters.Store(counters)
	orphans, err := d.deleteOldGenerations(p)
	if err != nil || commitsAfter == commitsBefore {
		return orphans, err
	}
	// Another program committed while no watcher ran, perhaps to these tables.
	return orphans, getFirstDifference(d.Verify(ctx, p))
}

func (d *DataPlane) buildGeneration(ctx context.Context, p *model.Plan) (err error) {
	d.rulesets = map[netutil.IPFamily]*ruleset{}
	for _, family := range p.Families {
		d.rulesets[family], err = d.addEmptyGeneration(nft.TableOf(d.options.Table, family), p.LocalTraffic)
		if err != nil {
			return err
		}
	}
	return d.PartialSync(ctx, &p.Change)
}

func (d *DataPlane) startWatching(counters *counterReader) (err error) {
	var tables []nft.Table
	ignoredSets := counters.listSets()
	for _, r := range d.rulesets {
		tables, ignoredSets = append(tables, r.table), append(ignoredSets, r.rollback.listSets()...)
	}
	d.watcher, err = d.conn.Watch(tables, d.options.OnDrift, ignoredSets...)
	return err
}

func (d *DataPlane) hookGeneration() error {
	var tx nft.Tx
	for _, r := range d.rulesets {
		r.isHooked = true
		r.addHooks(&tx)
		tx.FlushSet(r.rollback.superseded)
		tx.FlushSet(r.rollback.starting)
	}
	d.renewLeases(&tx)
	return d.conn.Commit(&tx)
}

func (d *DataPlane) addEmptyGeneration(table nft.Table, pods model.LocalTrafficDetector) (*ruleset, error) {
	found, err := d.listObjects(table)
	if err != nil {
		return nil, err
	}
	// What an interrupted attempt left would pile up in a crash loop. It goes later if it cannot go now.
	if err := d.deleteObjects(found.filter(found.isAbandoned)); err != nil {
		slog.Debug("Could not delete unhooked nftables objects", "table", table, "err", err)
	}
	r := newRuleset(table, found.lastGeneration+1, pods, d.options)
	var tx nft.Tx
	tx.AddTable(table)
	r.addFixedObjects(&tx)
	if err = d.conn.Commit(&tx); errors.Is(err, syscall.EEXIST) {
		// A set of another type has the name of a persistent one, so Sluice did not make this table.
		tx.ResetTable(table)
		r.addFixedObjects(&tx)
		err = d.conn.Commit(&tx)
	}
	return r, err
}

// deleteOldGenerations deletes all but the current generation, and returns the UDP frontends that go with them.
func (d *DataPlane) deleteOldGenerations(p *model.Plan) ([]netutil.Key, error) {
	orphans := map[netutil.Key]struct{}{}
	for family, r := range d.rulesets {
		found, err := d.listObjects(r.table)
		if err != nil {
			return nil, err
		}
		old := found.filter(func(name string) bool {
			return parseGeneration(name) != r.generation &&
				!slices.ContainsFunc(r.listPersistentSets(), func(set *nft.Set) bool { return set.Name == name })
		})
		if err := d.readUDPFrontends(old.sets, family, orphans); err != nil {
			return nil, err
		}
		if err := d.deleteObjects(old); err != nil {
			return nil, err
		}
	}
	return p.FilterAbsent(orphans), nil
}

func (d *DataPlane) readUDPFrontends(sets []*nft.Set, family netutil.IPFamily, into map[netutil.Key]struct{}) error {
	for _, set := range sets {
		if !strings.Contains(set.Name, frontendsName+generationSeparator) {
			continue
		}
		err := d.conn.Entries(set, func(e nft.Entry) {
			if key, ok := parseKey(e.Key(), family); ok && key.Protocol == netutil.UDP {
				end, _ := parseKey(e.KeyEnd(), family)
				key.LastPort = end.Port
				into[key] = struct{}{}
			}
		})
		if err != nil {
			return err
		}
	}
	return nil
}

// objects are chains and sets of one table.
type objects struct {
	chains []nft.Chain
	sets   []*nft.Set
}

// inventory is what a table holds.
type inventory struct {
	objects
	hookedGenerations []int
	lastGeneration    int
}

func (d *DataPlane) listObjects(table nft.Table) (inventory, error) {
	var found inventory
	chains, err := d.conn.Chains(table)
	if err != nil {
		return found, err
	}
	for _, chain := range chains {
		found.chains = append(found.chains, chain.Chain)
		found.lastGeneration = max(found.lastGeneration, parseGeneration(chain.Name))
		if chain.Hooked {
			found.hookedGenerations = append(found.hookedGenerations, parseGeneration(chain.Name))
		}
	}
	found.sets, err = d.conn.Sets(table)
	for _, set := range found.sets {
		found.lastGeneration = max(found.lastGeneration, parseGeneration(set.Name))
	}
	return found, err
}

// parseGeneration returns 0 for a name that has none.
func parseGeneration(name string) int {
	_, suffix, _ := strings.Cut(name, generationSeparator)
	generation, err := strconv.ParseUint(suffix, 10, 30)
	if err != nil {
		return 0
	}
	return int(generation)
}

func (i inventory) isAbandoned(name string) bool {
	generation := parseGeneration(name)
	return generation != 0 && !slices.Contains(i.hookedGenerations, generation)
}

func (o objects) filter(matches func(name string) bool) objects {
	return objects{
		chains: slices.DeleteFunc(slices.Clone(o.chains), func(c nft.Chain) bool { return !matches(c.Name) }),
		sets:   slices.DeleteFunc(slices.Clone(o.sets), func(s *nft.Set) bool { return !matches(s.Name) }),
	}
}

func (d *DataPlane) deleteObjects(o objects) error {
	var tx nft.Tx
	for _, set := range o.sets {
		if set.Verdicts { // older kernels count a deleted map's jumps until after the commit
			tx.FlushSet(set)
		}
	}
	tx.DeleteChains(o.chains...)
	for _, set := range o.sets {
		tx.DeleteSet(set)
	}
	return d.conn.Commit(&tx)
}
