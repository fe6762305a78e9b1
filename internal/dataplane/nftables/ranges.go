//go:build linux

package nftables

import (
	"encoding/binary"
	"slices"

	"sluice/internal/linux/nft"
	"sluice/internal/model"
	"sluice/internal/netutil"
)

// Port ranges are in one interval map, which yields a range ID. The kernel copies such a map whole for
// every change, so all else is in hashed maps under the address, the protocol and that ID.

func (r *ruleset) newRangeMaps(key, originalKey nft.Tuple) frontendMaps {
	ruleKey := nft.Tuple{key[0], key[1], scratch}
	// nft 1.0.6 cannot compile a lookup of the packet's protocol in an interval map, but of the connection's it can.
	key, originalKey = nft.Tuple{key[0], nft.OriginalProtocol, key[2]}, nft.Tuple{originalKey[0], nft.OriginalProtocol, originalKey[2]}
	maps := r.newFrontendMaps("range-", key, originalKey, ruleKey)
	maps.frontends.HasIntervals = true
	maps.templates = r.newSet("range-templates", nft.Set{Key: maps.ruleKey, Value: scratchKey})
	maps.loadRuleKey, maps.loadOriginalRuleKey = scratch.SetFrom(maps.frontends, key), scratch.SetFrom(maps.frontends, originalKey)
	maps.originalRuleKey, maps.affinityKey = nft.Tuple{originalKey[0], ruleKey[1], scratch}, maps.ruleKey
	maps.backend, maps.affinityValue = nft.Tuple{key[0]}, nft.Tuple{key[0], scratch}
	r.addAffinityAndCounters(&maps)
	return maps
}

// encodeRangeID stores the length and not the last port, so that no ID equals pending.
func encodeRangeID(key netutil.Key) uint32 {
	return uint32(key.Port)<<16 | uint32(key.LastPort-key.Port)
}

// appendRuleKey appends the key under which a frontend's own elements are stored.
func appendRuleKey(b []byte, key netutil.Key) []byte {
	if b = appendKey(b, key); key.IsRange() {
		binary.NativeEndian.PutUint32(b[len(b)-4:], encodeRangeID(key))
	}
	return b
}

// parseRangeRuleKey undoes appendRuleKey for a range.
func parseRangeRuleKey(b []byte, family netutil.IPFamily) netutil.Key {
	key, _ := parseKey(b, family)
	id := binary.NativeEndian.Uint32(b[len(b)-4:])
	key.Port, key.LastPort = uint16(id>>16), uint16(id>>16)+uint16(id)
	return key
}

func newIntervalElement(key netutil.Key) nft.Element {
	last := netutil.Key{Addr: key.Addr, Port: key.LastPort, Protocol: key.Protocol}
	return nft.Element{Key: appendKey(nil, key), KeyEnd: appendKey(nil, last), Value: nft.Number(encodeRangeID(key))}
}

// writeInterval adds or deletes a range in the interval map.
func (r *ruleset) writeInterval(tx *nft.Tx, t model.FrontendChange) {
	switch element := newIntervalElement(t.Key()); {
	case t.Old == nil:
		tx.AddElement(r.ranges.frontends, element)
		r.rangeCount++
	case t.New == nil:
		tx.DeleteInterval(r.ranges.frontends, element.Key, element.KeyEnd)
		r.rangeCount--
	}
}

// orderRangeRemovalsFirst keeps intervals from overlapping between the transactions of a large change.
func orderRangeRemovalsFirst(changes []model.FrontendChange) []model.FrontendChange {
	isRangeRemoval := func(t model.FrontendChange) bool { return t.New == nil && t.Old.IsRange() }
	if !slices.ContainsFunc(changes, isRangeRemoval) {
		return changes
	}
	removals := slices.DeleteFunc(slices.Clone(changes), func(t model.FrontendChange) bool { return !isRangeRemoval(t) })
	return append(removals, slices.DeleteFunc(slices.Clone(changes), isRangeRemoval)...)
}

// elementRefs counts the users of the affinity elements that the parts of one range have in common. nil counts nothing.
type elementRefs map[elementRef]int

type elementRef struct {
	set *nft.Set
	key string
}

// add changes an element's count by delta, and reports whether that has added its first user or removed its last.
func (refs elementRefs) add(set *nft.Set, key []byte, delta int) bool {
	if refs == nil {
		return true
	}
	ref := elementRef{set, string(key)}
	refs[ref] += delta
	if refs[ref] == 0 {
		delete(refs, ref)
		return true
	}
	return refs[ref] == delta
}
