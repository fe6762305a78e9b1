//go:build linux

package nftables

import (
	"maps"
	"math"
	"net/netip"
	"slices"

	"golang.org/x/sys/unix"

	"sluice/internal/linux/kernel"
	"sluice/internal/linux/nft"
	"sluice/internal/netutil"
)

// The priorities of NAT chains order them among the other NAT chains of their hook.
const (
	priorityTag       = -199          // the first that a NAT chain can have
	priorityTranslate = -99           // after iptables, whose rules ahead of KUBE-SERVICES come first under kube-proxy too
	priorityRefuse    = math.MaxInt32 // an address that looks unassigned may belong to another proxy
	priorityFinish    = -99           // a filter chain, directly after all NAT chains
	// priorityMasquerade is after iptables, where KUBE-POSTROUTING normally masquerades at kube-proxy's position.
	priorityMasquerade = 101
)

// The regular chains that every generation has.
const (
	chainTag           = "tag"
	chainForward       = "forward"
	chainRejectOrRetry = "reject-or-retry"
	chainReject        = "reject"
	chainUnassigned    = "unassigned"
	chainBypassed      = "bypassed"
	chainFinish        = "finish"        // one for each class that has counters
	chainRetryOrDrop   = "retry-or-drop" // likewise
)

type dnatHook struct {
	hook nft.Hook
	name string
}

var (
	dnatHooks = []dnatHook{{nft.Prerouting, "prerouting"}, {nft.Output, "output"}}
	localType = nft.Number(unix.RTN_LOCAL)
)

// addFixedObjects adds the sets and the chains that do not depend on the plan. No packet meets them before addHooks.
func (r *ruleset) addFixedObjects(tx *nft.Tx) {
	for _, set := range slices.Concat(r.listPersistentSets(), r.sets) {
		tx.AddSet(set)
	}
	for b := range 256 {
		tx.AddElement(r.equalBytes, nft.Element{Key: []byte{byte(b), 0, 0, 0, byte(b), 0, 0, 0}})
	}
	tx.AddChain(r.chain(chainReject), r.table.Family.Reject()...)
	tx.AddChain(r.chain(chainUnassigned))
	// iptables rules after KUBE-SERVICES see a frontend without endpoints, as under kube-proxy.
	tx.AddChain(r.chain(chainTag), nft.All(scratch.HasExactly(rejectingTemplateBit, 0),
		scratch.Set(nft.Constant(pending)), nft.Mark.ClearBits(r.masqueradeMark), nft.Mark.SetBits(r.serviceMark)))
	tx.AddChain(r.chain(chainForward), r.forwardingTemplates.Dispatch(scratchKey))
	// Forwarding gets a second try here. A packet whose lookups straddled a commit
	// may have missed in the first, and now sees the new state alone.
	tx.AddChain(r.chain(chainRejectOrRetry), nft.Mark.ClearBits(r.serviceMark),
		r.rejectingTemplates.Dispatch(scratchKey), r.forwardingTemplates.Dispatch(scratchKey))
	tx.AddChain(r.chain(chainBypassed), r.buildBypassedRules()...)
	r.addAffinityChains(tx)
	for _, maps := range r.listDirectMaps() {
		tx.AddChain(r.chain(maps.prefix+chainFinish), r.buildFinishRules(maps)...)
		tx.AddChain(r.chain(maps.prefix+chainRetryOrDrop),
			r.chain(chainRejectOrRetry).Jump().Rule(), nft.All(maps.loadRuleKey, maps.drops.DynsetCount(maps.drops.Key)), nft.Drop())
	}
}

// buildFinishRules are for a connection's first packet after DNAT, which now names its backend. Scratch has its value in maps.frontends.
func (r *ruleset) buildFinishRules(maps *frontendMaps) []nft.Rule {
	recordAffinity := r.chain(maps.prefix + chainRecordAffinity).Jump().Rule()
	if maps.templates == maps.frontends {
		recordAffinity = nft.All(scratch.Has(affinityTemplateBit), recordAffinity)
	}
	return append(forEachProtocol(maps.connections.DynsetCount(maps.backend.With(maps.originalRuleKey...))),
		nft.All(r.matchHairpin(), nft.Mark.SetBits(r.masqueradeMark)), recordAffinity, r.restorePriority())
}

// addHooks puts the generation in the packets' path. Only the filter chains see more than a connection's first packet.
func (r *ruleset) addHooks(tx *nft.Tx) {
	for _, h := range dnatHooks {
		if r.lease == nil {
			tx.AddNATChain(r.hookChain("tag", h), h.hook, priorityTag)
			tx.AddNATChain(r.hookChain("dnat", h), h.hook, priorityTranslate)
			tx.AddNATChain(r.hookChain("refuse", h), h.hook, priorityRefuse)
		} else {
			tx.AddNATChain(r.hookChain("dnat", h), h.hook, priorityLeasedTranslate)
			tx.AddNATChain(r.hookChain("refuse", h), h.hook, priorityLeasedRefuse)
		}
		tx.AddFilterChain(r.hookChain("post-dnat", h), h.hook, priorityFinish)
		r.writeLookupRules(h, tx.AddRules)
	}
	// Left on, the mark would have the outer packet of a tunnel masqueraded too.
	tx.AddNATChain(r.chain("masquerade-postrouting"), nft.Postrouting, priorityMasquerade,
		nft.All(nft.Mark.Has(r.masqueradeMark), nft.Mark.ClearBits(r.masqueradeMark), nft.Masquerade()))
}

func (r *ruleset) hookChain(name string, h dnatHook) nft.Chain { return r.chain(name + "-" + h.name) }

// rewriteLookupRules follows a change of nodePortRanges or looksUpRanges.
func (r *ruleset) rewriteLookupRules(tx *nft.Tx) {
	for _, h := range dnatHooks {
		r.writeLookupRules(h, func(chain nft.Chain, rules ...nft.Rule) {
			tx.FlushChain(chain)
			tx.AddRules(chain, rules...)
		})
	}
}

// writeLookupRules passes write the rules of each chain that looks a frontend up.
func (r *ruleset) writeLookupRules(h dnatHook, write func(nft.Chain, ...nft.Rule)) {
	if r.lease != nil {
		r.writeCoexistingRules(h, write)
		return
	}
	// Two generations overlap at a start, so the packet may be pending already.
	skipPending := nft.All(matchPending, nft.Return())
	write(r.hookChain("tag", h), slices.Concat(
		[]nft.Rule{r.returnIfSuperseded(), skipPending, r.savePriority()}, r.buildLookupRules(h, chainTag, false))...)
	write(r.hookChain("dnat", h), slices.Concat(
		[]nft.Rule{nft.All(scratch.IsNot(pending), nft.Return())}, r.buildMarkerRules(), r.buildLookupRules(h, chainForward, false))...)
	write(r.hookChain("refuse", h), slices.Concat(
		[]nft.Rule{r.returnIfSuperseded(), nft.All(matchPending, nft.Mark.HasExactly(r.serviceMark, 0), nft.Return())},
		r.buildLookupRules(h, chainRetryOrDrop, true),
		[]nft.Rule{r.rejectOtherPorts(), r.chain(chainUnassigned).Goto().Rule()})...)
	write(r.hookChain("post-dnat", h), append([]nft.Rule{
		nft.All(nft.Status.Has(kernel.StatusConfirmed), nft.Return()),
		nft.All(matchPending, r.chain(chainBypassed).Goto().Rule()),
		nft.All(nft.Status.HasExactly(kernel.StatusDNAT, 0), nft.Return()),
		r.returnIfSuperseded(),
	}, r.buildOriginalLookupRules(h)...)...)
}

// rejectOtherPorts is for a packet that matches no frontend.
func (r *ruleset) rejectOtherPorts() nft.Rule {
	return nft.All(r.clusterIPs.Lookup(r.clusterIPs.Key), r.chain(chainReject).Goto().Rule())
}

// buildLookupRules go to a chain with the ID of the frontend's template in scratch.
// If isPerClass, each class that has counters has its own chain of that name.
func (r *ruleset) buildLookupRules(h dnatHook, chain string, isPerClass bool) []nft.Rule {
	next := func(counted *frontendMaps) nft.Rule {
		if isPerClass {
			return r.chain(counted.prefix + chain).Goto().Rule()
		}
		return r.chain(chain).Goto().Rule()
	}
	rules := []nft.Rule{
		nft.All(scratch.SetFrom(r.addresses.frontends, r.addresses.key), next(&r.addresses)),
		nft.All(r.shared.loadRuleKey, scratch.SetFrom(r.shared.templates, r.shared.ruleKey), next(&r.addresses)),
	}
	for _, match := range r.matchNodePortAddress(h, r.table.Family.Dest()) {
		rules = append(rules, nft.All(match, scratch.SetFrom(r.nodePorts.frontends, r.nodePorts.key), next(&r.nodePorts)))
	}
	if r.looksUpRanges {
		rules = append(rules, nft.All(r.ranges.loadRuleKey, scratch.SetFrom(r.ranges.templates, r.ranges.ruleKey), next(&r.ranges)))
	}
	return rules
}

// buildOriginalLookupRules go to chainFinish if a translated connection was for a frontend.
// They write scratch because, before Linux 6.5, a rule that looks into a map must take the value.
func (r *ruleset) buildOriginalLookupRules(h dnatHook) []nft.Rule {
	lookUp := func(maps, counted *frontendMaps) nft.Rule {
		return nft.All(scratch.SetFrom(maps.frontends, maps.originalKey), r.chain(counted.prefix+chainFinish).Goto().Rule())
	}
	rules := []nft.Rule{lookUp(&r.addresses, &r.addresses), lookUp(&r.shared, &r.addresses)}
	for _, match := range r.matchNodePortAddress(h, r.table.Family.OriginalDest()) {
		rules = append(rules, nft.All(match, lookUp(&r.nodePorts, &r.nodePorts)))
	}
	if r.looksUpRanges {
		rules = append(rules, lookUp(&r.ranges, &r.ranges))
	}
	return forEachProtocol(rules...)
}

// matchNodePortAddress returns alternatives that match if NodePorts answer on address.
func (r *ruleset) matchNodePortAddress(h dnatHook, address nft.Field) []nft.Rule {
	matches := []nft.Rule{r.nodePortAddrs.Lookup(nft.Tuple{address})}
	for _, prefix := range sortPrefixes(r.nodePortRanges) {
		matches = append(matches, address.Within(prefix))
	}
	if h.hook == nft.Output && r.loopback.IsValid() {
		matches = append(matches, address.Within(r.loopback))
	}
	return matches
}

// forEachProtocol is for rules with the original port, which nft reads back only after a protocol.
func forEachProtocol(rules ...nft.Rule) []nft.Rule {
	return matchEachProtocol(nft.OriginalProtocol, rules...)
}

func matchEachProtocol(field nft.Field, rules ...nft.Rule) (all []nft.Rule) {
	for _, protocol := range []netutil.Protocol{netutil.TCP, netutil.UDP, netutil.SCTP} {
		for _, rule := range rules {
			all = append(all, nft.All(field.Is([]byte{byte(protocol)}), rule))
		}
	}
	return all
}

// matchHairpin matches a packet whose two addresses are the same. nftables cannot
// compare fields, so it asks a fixed set byte by byte, the likeliest to differ first.
func (r *ruleset) matchHairpin() (rule nft.Rule) {
	for _, pair := range slices.Backward(r.table.Family.AddressBytes()) {
		rule = nft.All(rule, r.equalBytes.Lookup(pair))
	}
	return rule
}

func (r *ruleset) writeUnassignedChain(tx *nft.Tx) {
	chain := r.chain(chainUnassigned)
	tx.FlushChain(chain)
	for _, prefix := range sortPrefixes(r.serviceRanges) {
		// A proxy on IPVS binds its addresses to the node, and gets its turn only after NAT.
		tx.AddRules(chain, nft.All(r.table.Family.Dest().Within(prefix), nft.DestType.IsNot(localType), nft.Drop()))
	}
}

func sortPrefixes(prefixes map[netip.Prefix]struct{}) []netip.Prefix {
	return slices.SortedFunc(maps.Keys(prefixes), netip.Prefix.Compare)
}
