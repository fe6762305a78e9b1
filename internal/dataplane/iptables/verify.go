//go:build linux

package iptables

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"

	"sluice/internal/linux/xtables"
	"sluice/internal/model"
)

// DetectDrift tests each table's checksum, which a flush or a restored snapshot changes. It also
// compares the jumps and the fixed chains, but only if the kernel says that they have changed.
func (d *DataPlane) DetectDrift(ctx context.Context) error {
	if d.layouts == nil {
		return errors.New("no plan has been written")
	}
	for _, l := range d.layouts {
		for _, t := range []*table{l.nat, l.filter} {
			if err := checkTable(ctx, d.getTableRef(l, t), t, l.buildFixedChains(t)); err != nil {
				return err
			}
		}
	}
	return nil
}

// checkTable takes the stamp before it reads, so that it misses no drift in between.
func checkTable(ctx context.Context, at xtables.TableRef, t *table, expected []chain) error {
	if err := t.checksum.Check(); err != nil {
		return err
	}
	stamp, err := at.Tool.StampExcluding(at.Table, t.summary.chainCount, t.summary.ruleCount, namesWithBuiltIn(at.Table, expected)...)
	if err != nil || stamp == t.checkedStamp {
		return err
	}
	differences, err := compareChains(ctx, at, expected)
	if len(differences) > 0 {
		return errors.New(differences[0])
	}
	if err == nil {
		t.checkedStamp = stamp
	}
	return err
}

// Verify compares every chain with what a fresh start would write.
func (d *DataPlane) Verify(ctx context.Context, p *model.Plan) (differences []string, _ error) {
	for _, l := range d.layouts {
		for _, t := range []*table{l.nat, l.filter} {
			if err := t.checksum.Check(); err != nil {
				differences = append(differences, err.Error())
			}
		}
		for _, e := range newLayout(l.ruleOptions).buildFullSync(p) {
			at := d.getTableRef(l, e.table)
			found, err := compareChains(ctx, at, e.after)
			if err != nil {
				return nil, err
			}
			names, err := at.Tool.Names(at.Table, isOwnChain)
			if err != nil {
				return nil, err
			}
			differences = append(differences, found...)
			for _, name := range slices.Sorted(maps.Keys(findStaleChains(names, e.after))) {
				differences = append(differences, fmt.Sprintf("%s: chain %s should not exist", at, name))
			}
		}
	}
	return differences, nil
}

// VerifyFrontend compares the chains that a connection to the frontend can meet.
func (d *DataPlane) VerifyFrontend(ctx context.Context, f *model.Frontend) (differences []string, _ error) {
	for _, l := range d.layouts {
		if l.family != f.Family() {
			continue
		}
		for _, t := range []*table{l.nat, l.filter} {
			belowTop := t.getTree(f.Key).listChainsTo(f.Key)[1:]
			expected := slices.Concat(l.buildFixedChains(t), belowTop, t.buildRules(f).chains)
			if t == l.nat {
				expected = append(expected, l.buildForwardChains(f)...)
			}
			found, err := compareChains(ctx, d.getTableRef(l, t), expected)
			if err != nil {
				return nil, err
			}
			differences = append(differences, found...)
		}
	}
	return differences, nil
}

func namesWithBuiltIn(table xtables.Table, chains []chain) []string {
	names := xtables.BuiltIn(table)
	for _, c := range chains {
		names = append(names, c.name)
	}
	return names
}

// compareChains describes how a table's hooks and some of its chains differ from what they should be.
func compareChains(ctx context.Context, at xtables.TableRef, expected []chain) (differences []string, _ error) {
	found, err := at.Tool.Read(ctx, at.Table, namesWithBuiltIn(at.Table, expected)...)
	if err != nil {
		return nil, err
	}
	for _, hook := range hooks[at.Table] {
		if !hook.IsReachable(found[hook.From].Rules) {
			differences = append(differences, fmt.Sprintf("%s: chain %s lacks the rule %s", at, hook.From, hook.Jump))
		}
	}
	for _, c := range expected {
		for _, difference := range compareChain(c, found) {
			differences = append(differences, fmt.Sprintf("%s: chain %s %s", at, c.name, difference))
		}
	}
	return differences, nil
}

func compareChain(c chain, found xtables.Chains) (differences []string) {
	if !found.Has(c.name) {
		return []string{"is missing"}
	}
	got := found[c.name].Rules
	if c.hasRules(got) {
		return nil
	}
	expected := c.listRuleTexts()
	for _, r := range expected {
		if !slices.Contains(got, r) {
			differences = append(differences, "lacks the rule "+string(r))
		}
	}
	for _, r := range got {
		if !slices.Contains(expected, r) {
			differences = append(differences, fmt.Sprintf("has the foreign rule %q", r))
		}
	}
	if differences == nil {
		return []string{"has a rule twice or out of order"}
	}
	return differences
}
