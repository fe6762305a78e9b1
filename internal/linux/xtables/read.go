//go:build linux

package xtables

import (
	"bytes"
	"context"
	"fmt"
	"maps"
	"slices"
	"strings"
)

// chainsPerListing is how many chains one section lists. The nft back end's programs
// keep their names in a sorted list, at a cost that grows with the square of their number.
const chainsPerListing = 200

// Chain is what a chain holds.
type Chain struct {
	Policy string // of a built-in chain; empty for a user-defined one
	Rules  []Rule
}

// Chains is some or all of a table, by name.
type Chains map[string]Chain

// Has reports whether a chain exists.
func (c Chains) Has(name string) bool {
	_, ok := c[name]
	return ok
}

// Targets returns every chain and verdict that a rule jumps to.
func (c Chains) Targets() map[string]bool {
	targets := map[string]bool{}
	for _, chain := range c {
		for _, rule := range chain.Rules {
			targets[rule.Target()] = true
		}
	}
	return targets
}

// HasTable reports whether a table exists. It starts no process.
func (t Tool) HasTable(table Table) (bool, error) {
	if t.Backend == NFT {
		return t.nftHasTable(table)
	}
	return t.legacyHasTable(table)
}

// Save returns all the chains of a table, and the rules of those that withRules
// accepts. With the nft back end its time grows with the square of the number of chains.
func (t Tool) Save(ctx context.Context, table Table, withRules func(chain string) bool) (Chains, error) {
	if exists, err := t.HasTable(table); !exists {
		return nil, err
	}
	p := parser{chains: Chains{}, withRules: withRules}
	err := t.save(ctx, table, &p)
	return p.chains, err
}

// Read returns those of the named chains that exist. With the nft back end it
// touches no other chain, so a table that is huge, or holds rules that iptables cannot read, does no harm.
func (t Tool) Read(ctx context.Context, table Table, names ...string) (Chains, error) {
	requested := make(map[string]bool, len(names))
	for _, name := range names {
		requested[name] = true
	}
	named := func(chain string) bool { return requested[chain] }
	if t.Backend == Legacy {
		chains, err := t.Save(ctx, table, named)
		maps.DeleteFunc(chains, func(name string, _ Chain) bool { return !named(name) })
		return chains, err
	}
	existing, err := t.FilterExisting(ctx, table, names...)
	if len(existing) == 0 {
		return nil, err
	}
	var script Script // one process can list many chains only as a script
	for chunk := range slices.Chunk(existing, chainsPerListing) {
		for _, name := range chunk {
			fmt.Fprintf(&script.Table(table).commands, "-S %s\n", name)
		}
		script.Commit()
	}
	p := parser{chains: Chains{}, withRules: named}
	err = t.restore(ctx, &script, &p)
	return p.chains, err
}

// FilterExisting returns those of the named chains that exist. With the nft back end it starts no process.
func (t Tool) FilterExisting(ctx context.Context, table Table, names ...string) ([]string, error) {
	if t.Backend == Legacy {
		chains, err := t.Read(ctx, table, names...)
		return slices.Sorted(maps.Keys(chains)), err
	}
	uses, err := t.nftGetUseCounts(table, names)
	return slices.Sorted(maps.Keys(uses)), err
}

// Stamp returns a value that changes when one of the named chains comes or goes,
// or gains or loses a rule or a jump to it. It may change for other reasons too.
// It starts no process, and its cost does not grow with the table.
func (t Tool) Stamp(table Table, names ...string) (string, error) {
	if t.Backend == Legacy {
		return t.legacyStamp(table)
	}
	uses, err := t.nftGetUseCounts(table, names)
	return fmt.Sprint(uses), err
}

// parser reads the output of iptables-save or iptables -S as it comes, and keeps only the rules of the chains that withRules accepts.
type parser struct {
	chains      Chains
	withRules   func(chain string) bool
	partialLine []byte
}

func (p *parser) Write(data []byte) (int, error) {
	for line := range bytes.Lines(data) {
		p.partialLine = append(p.partialLine, line...)
		if whole, ok := bytes.CutSuffix(p.partialLine, []byte("\n")); ok {
			p.parseLine(string(whole))
			p.partialLine = p.partialLine[:0]
		}
	}
	return len(data), nil
}

func (p *parser) parseLine(parseLine string) {
	if declaration, ok := strings.CutPrefix(parseLine, ":"); ok {
		parseLine = "-P " + declaration
	}
	verb, rest, _ := strings.Cut(parseLine, " ")
	name, rest, _ := strings.Cut(rest, " ")
	switch {
	case verb == "-P" || verb == "-N":
		policy, _, _ := strings.Cut(rest, " ")
		p.chains[name] = Chain{Policy: strings.TrimPrefix(policy, "-")}
	case verb == "-A" && p.withRules(name):
		chain := p.chains[name]
		chain.Rules = append(chain.Rules, Rule(rest))
		p.chains[name] = chain
	}
}
