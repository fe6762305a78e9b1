//go:build linux

package xtables

import (
	"context"
	"maps"
	"slices"
)

// Unhook removes, in one step, the jumps from a table's built-in chains to the chains that match.
func (t Tool) Unhook(ctx context.Context, table Table, match func(chain string) bool) error {
	chains, err := t.Read(ctx, table, BuiltIn(table)...)
	if err != nil {
		return err
	}
	var script Script
	for name, chain := range chains {
		for _, rule := range chain.Rules {
			if match(rule.Target()) {
				script.Table(table).Delete(name, rule)
			}
		}
	}
	return t.Restore(ctx, &script)
}

// DeleteChains removes the user-defined chains that match. One that another
// chain still jumps to is only emptied.
func (t Tool) DeleteChains(ctx context.Context, table Table, match func(chain string) bool) error {
	if t.Backend == NFT {
		return t.nftDeleteChains(ctx, table, match)
	}
	chains, err := t.Save(ctx, table, func(chain string) bool { return !match(chain) })
	if err != nil {
		return err
	}
	var script Script
	inUse := chains.Targets()
	for _, name := range slices.Sorted(maps.Keys(chains)) {
		switch {
		case !match(name):
		case inUse[name]:
			script.Table(table).Write(name)
		default:
			script.Table(table).DeleteChain(name)
		}
	}
	return t.Restore(ctx, &script)
}
