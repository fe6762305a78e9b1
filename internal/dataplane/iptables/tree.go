//go:build linux

package iptables

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"sluice/internal/linux/xtables"
	"sluice/internal/netutil"
)

const (
	maxLeafSize = 16
	// The nft back end nests at most 15 chains. Beyond a tree's, a packet meets
	// one before it, three of a frontend's, and three of backends.
	maxTreeDepth = 7
	portDigits   = 4
)

// tree leads a packet to the one rule for its destination. Each chain branches
// on the first hex digit in which its destinations differ, so the shape depends
// on the destinations alone and not on the order in which they came.
type tree struct {
	root    string
	entries []*entry // sorted by path
	pending []*entry
}

type entry struct {
	key  netutil.Key
	path string // the digits of the address, one for the protocol, and those of the port
	rule rule
}

func encodePath(key netutil.Key) string {
	path := fmt.Sprintf("%x%.1s%04x", key.Addr.AsSlice(), key.Protocol, key.Port)
	if key.IsRange() {
		path += fmt.Sprintf("%04x", key.LastPort)
	}
	return path
}

func comparePath(e *entry, path string) int { return strings.Compare(e.path, path) }

// set gives a destination its rule at the next flush. The zero rule removes it.
func (t *tree) set(key netutil.Key, r rule) {
	t.pending = append(t.pending, &entry{key, encodePath(key), r})
}

// flush adds the chains that have changed to an edit.
func (t *tree) flush(e *tableEdit) {
	if len(t.pending) == 0 {
		return
	}
	slices.SortFunc(t.pending, func(a, b *entry) int { return comparePath(a, b.path) })
	before, rest := t.getRoot(), t.entries
	merged := make([]*entry, 0, len(rest)+len(t.pending))
	for _, next := range t.pending {
		at, found := slices.BinarySearchFunc(rest, next.path, comparePath)
		merged, rest = append(merged, rest[:at]...), rest[at:]
		if found {
			rest = rest[1:]
		}
		if next.rule != (rule{}) {
			merged = append(merged, next)
		}
	}
	merged = append(merged, rest...)
	t.entries, t.pending = merged, nil
	t.diff(e, before, t.getRoot())
}

// branch is the entries whose paths begin with the same digits. Only the top may have none.
type branch struct {
	name    string
	depth   int
	entries []*entry
}

func (t *tree) getRoot() branch { return branch{name: t.root, depth: 1, entries: t.entries} }

// diff descends only where the branches differ. Either may be zero.
func (t *tree) diff(e *tableEdit, before, after branch) {
	if before.depth == after.depth && slices.Equal(before.entries, after.entries) {
		return
	}
	old, oldChildren := t.render(before)
	current, children := t.render(after)
	for _, child := range children {
		var was branch
		if i := slices.IndexFunc(oldChildren, func(b branch) bool { return b.name == child.name }); i >= 0 {
			was, oldChildren[i] = oldChildren[i], branch{}
		}
		t.diff(e, was, child)
	}
	for _, removed := range oldChildren {
		t.diff(e, removed, branch{})
	}
	if before.name != "" {
		e.deleteChain(old)
	}
	if after.name != "" {
		e.addChain(current)
	}
}

// isLeaf is also true for the ranges of one address and protocol, which the digits of a port do not separate.
func (b branch) isLeaf() bool {
	if len(b.entries) <= maxLeafSize || b.depth == maxTreeDepth {
		return true
	}
	first, last := b.entries[0].key, b.entries[len(b.entries)-1].key
	return first.IsRange() && first.WithoutPorts() == last.WithoutPorts()
}

func (t *tree) render(b branch) (c chain, children []branch) {
	c = chain{name: b.name, disjoint: true}
	if b.isLeaf() {
		for _, e := range b.entries {
			c.rules = append(c.rules, e.rule)
		}
		return c, nil
	}
	digit := 0
	for first, last := b.entries[0].path, b.entries[len(b.entries)-1].path; first[digit] == last[digit]; {
		digit++
	}
	for rest := b.entries; len(rest) > 0; {
		first, digits := rest[0], rest[0].path[:digit+1]
		size, _ := slices.BinarySearchFunc(rest, digits+"\xff", comparePath)
		if size == 1 {
			c.rules = append(c.rules, first.rule)
		} else {
			child := branch{xtables.HashName(kindTree, t.root+digits), b.depth + 1, rest[:size]}
			children = append(children, child)
			c.rules = append(c.rules, newRule(matchDigits(first.key, len(digits)), "-g", child.name))
		}
		rest = rest[size:]
	}
	return c, children
}

// matchDigits matches the destinations whose paths begin as the key's does.
func matchDigits(key netutil.Key, digits int) string {
	beyondAddr := digits - key.Addr.BitLen()/4
	if beyondAddr <= 0 {
		return matchPrefix("-d", netip.PrefixFrom(key.Addr, 4*digits))
	}
	service := "-p " + key.Protocol.String()
	if beyondAddr > 1 {
		free := uint16(1)<<(4*(1+portDigits-beyondAddr)) - 1
		service = xtables.MatchPorts(key.Protocol, key.Port&^free, key.Port|free)
	}
	return string(newRule(matchAddr(key.Addr), service).text)
}

// listChainsTo returns the chains that a packet to a key passes.
func (t *tree) listChainsTo(key netutil.Key) (chains []chain) {
	path := encodePath(key)
	for b := t.getRoot(); ; {
		c, children := t.render(b)
		chains = append(chains, c)
		i := slices.IndexFunc(children, func(child branch) bool {
			_, found := slices.BinarySearchFunc(child.entries, path, comparePath)
			return found
		})
		if i < 0 {
			return chains
		}
		b = children[i]
	}
}
