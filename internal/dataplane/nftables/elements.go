//go:build linux

package nftables

import (
	"encoding/binary"
	"net/netip"
	"slices"

	"sluice/internal/linux/nft"
	"sluice/internal/model"
)

// ruleElements is what the kernel holds for one forwarding rule. It is zero for none.
type ruleElements struct {
	templateID        uint32
	portID, timeoutID uint32 // 0 without affinity
	shard             uint8
	owner             model.PortName
	sources           []netip.Prefix
	inside, outside   model.BackendSet
	algorithm         model.Algorithm
}

// ensureChains adds the chains that a frontend needs, unless they exist.
func (r *ruleset) ensureChains(tx *nft.Tx, f *model.Frontend) {
	r.templates.ensure(tx, newTemplate(getFrontendClass(f), f.ForwardingRule))
	if f.AffinityTimeout != 0 {
		r.timeouts.ensure(tx, getAffinityTimeout(f.ForwardingRule))
	}
}

// getRuleElements needs the rule to have a user.
func (r *ruleset) getRuleElements(class frontendClass, rule *model.ForwardingRule) ruleElements {
	template := newTemplate(class, rule)
	inside, outside := rule.GetBackendLists()
	return ruleElements{
		templateID: r.templates.entries[template].id, shard: template.shard,
		portID: r.portIDs.getID(rule), timeoutID: getAffinityTimeout(rule).id(),
		owner: rule.Owner, sources: rule.SourceRanges,
		inside: inside, outside: outside, algorithm: rule.Algorithm,
	}
}

// swapRule moves a user from one rule to another, and returns the elements of both. Either may be nil.
func (r *ruleset) swapRule(class frontendClass, oldRule, newRule *model.ForwardingRule) (before, after ruleElements) {
	if newRule != nil {
		r.addRuleUsers(class, newRule, +1)
		after = r.getRuleElements(class, newRule)
	}
	if oldRule != nil {
		before = r.getRuleElements(class, oldRule)
		r.addRuleUsers(class, oldRule, -1)
	}
	return before, after
}

func (r *ruleset) addRuleUsers(class frontendClass, rule *model.ForwardingRule, delta int) {
	r.templates.addUsers(newTemplate(class, rule), delta)
	if rule.AffinityTimeout != 0 {
		r.timeouts.addUsers(getAffinityTimeout(rule), delta)
		r.portIDs.addUsers(getAffinityOwner(rule), delta)
	}
}

// writeFrontend writes the elements that differ. The new frontend's chains exist.
func (d *DataPlane) writeFrontend(tx *nft.Tx, t model.FrontendChange) {
	key := t.Key()
	r, w := d.getRuleset(key.Addr), elementWriter{tx: tx, key: appendRuleKey(d.keyBuffer[:0], key)}
	oldRule, oldShared := splitRule(t.Old)
	newRule, newShared := splitRule(t.New)
	if oldRule != nil || newRule != nil {
		class := addressClass
		if key.IsNodePort() {
			class = nodePortClass
		} else if key.IsRange() {
			class, w.affinityRefs = rangeClass, r.rangeAffinityRefs
			r.writeInterval(tx, t)
		}
		before, after := r.swapRule(class, oldRule, newRule)
		r.writeRuleElements(w, class, before, after)
	}
	var oldID, newID uint32
	var comment string
	if newShared != nil {
		newID, comment = r.joinGroup(tx, newShared).id, newShared.Owner.String()
	}
	if oldShared != nil {
		g := r.groups.find(oldShared)
		oldID = g.id
		r.leaveGroup(tx, g)
	}
	if oldID != newID {
		w.writeID(r.shared.frontends, oldID, newID, comment)
	}
}

// splitRule returns a frontend's rule as one of its two results. Both are nil for no frontend.
func splitRule(f *model.Frontend) (direct, shared *model.ForwardingRule) {
	switch {
	case f == nil:
		return nil, nil
	case isShared(f):
		return nil, f.ForwardingRule
	}
	return f.ForwardingRule, nil
}

func (r *ruleset) writeRuleElements(w elementWriter, class frontendClass, before, after ruleElements) {
	maps := r.listFrontendMaps()[class]
	if before.templateID != after.templateID || before.owner != after.owner {
		w.writeID(maps.templates, before.templateID, after.templateID, after.owner.String())
	}
	if before.portID != after.portID {
		w.writeID(maps.portIDs, before.portID, after.portID, "")
	}
	if before.timeoutID != after.timeoutID {
		w.writeID(maps.timeouts, before.timeoutID, after.timeoutID, "")
	}
	w.writeSources(maps.sources, before.sources, after.sources)
	if before.shard != after.shard {
		w.writeBackendLists(class, maps.shards[before.shard], before, ruleElements{})
		before = ruleElements{}
	}
	w.writeBackendLists(class, maps.shards[after.shard], before, after)
}

func (w elementWriter) writeBackendLists(class frontendClass, lists backendLists, before, after ruleElements) {
	byHash := w
	if class == rangeClass { // the hash takes the position of the range ID
		byHash.key = slices.Clip(w.key[:len(w.key)-4])
	}
	write := func(list backendList, oldBackends, newBackends model.BackendSet) {
		if before.algorithm != after.algorithm || !slices.Equal(oldBackends, newBackends) {
			w.writeByIndex(list.byIndex, listByIndex(oldBackends, before.algorithm), listByIndex(newBackends, after.algorithm))
		}
		byHash.writeByHash(list.byHash, before.indexByHash(oldBackends), after.indexByHash(newBackends))
	}
	write(lists.inside, before.inside, after.inside)
	write(lists.outside, before.outside, after.outside)
}

// listByIndex returns what a random or hashed index selects from.
func listByIndex(backends model.BackendSet, algorithm model.Algorithm) []model.Backend {
	if backends.NeedsSlots(algorithm) {
		return backends.BuildSlots()
	}
	return backends
}

// countIndices returns the length of listByIndex.
func countIndices(backends model.BackendSet, algorithm model.Algorithm) int {
	if backends.NeedsSlots(algorithm) {
		return backends.CountSlots()
	}
	return len(backends)
}

// indexByHash indexes backends as affinity entries name them. Of two with one hash, clients end up on one.
// In a range the Service port ID replaces the port, so that the hash also tells the ranges of an address apart.
func (e ruleElements) indexByHash(backends model.BackendSet) map[uint32]netip.AddrPort {
	if e.portID == 0 {
		return nil
	}
	index := make(map[uint32]netip.AddrPort, len(backends))
	var buffer [20]byte
	for _, backend := range backends {
		value := nft.AppendAddrPort(buffer[:0], backend.AddrPort)
		if backend.Port() == 0 {
			binary.NativeEndian.PutUint32(value[len(value)-4:], e.portID)
		}
		index[nft.Hash(value)] = backend.AddrPort
	}
	return index
}
