//go:build linux

package nftables

import (
	"fmt"
	"time"

	"sluice/internal/linux/nft"
	"sluice/internal/model"
)

const (
	chainRecordAffinity = "record-affinity" // one for each class that has affinity
	chainLoadPortID     = "load-affinity-port"
)

// affinityTimeout has a chain of its own, since an nftables rule can only have a constant timeout.
type affinityTimeout struct {
	duration  time.Duration
	hasRanges bool
}

func getAffinityTimeout(rule *model.ForwardingRule) affinityTimeout {
	return affinityTimeout{rule.AffinityTimeout, rule.HasRanges}
}

// id is the timeout's key in timeoutChains, or 0 without affinity.
func (t affinityTimeout) id() uint32 {
	const rangeBit = 1 << 30 // above the longest timeout, which is a day
	if t.hasRanges && t.duration != 0 {
		return uint32(t.duration.Milliseconds()) | rangeBit
	}
	return uint32(t.duration.Milliseconds())
}

func (r *ruleset) addAffinityChains(tx *nft.Tx) {
	for _, maps := range r.listDirectMaps() {
		tx.AddChain(r.chain(maps.prefix+chainRecordAffinity),
			forEachProtocol(nft.All(scratch.SetFrom(maps.timeouts, maps.originalRuleKey), r.timeoutChains.Dispatch(scratchKey)))...)
	}
	loadPortID := func(maps *frontendMaps) nft.Rule {
		return nft.All(maps.loadOriginalRuleKey, scratch.SetFrom(maps.portIDs, maps.originalRuleKey))
	}
	// The last hit counts, and an address precedes a NodePort.
	tx.AddChain(r.chain(chainLoadPortID), forEachProtocol(loadPortID(&r.nodePorts), loadPortID(&r.addresses))...)
	tx.AddChain(r.chain(r.ranges.prefix+chainLoadPortID), forEachProtocol(loadPortID(&r.ranges))...)
}

// addTimeoutChain adds the chain that records affinity entries with a timeout. It shares chainLoadPortID
// with the other timeouts, since the kernel checks each new element against every rule that reads its map.
func (r *ruleset) addTimeoutChain(tx *nft.Tx, timeout affinityTimeout, _ uint32) cachedChains {
	chain, maps := r.chain(fmt.Sprint("affinity-timeout-", timeout.id())), &r.addresses
	if timeout.hasRanges {
		maps = &r.ranges
	}
	tx.AddChain(chain,
		r.chain(maps.prefix+chainLoadPortID).Jump().Rule(),
		nft.All(r.affinity.DynsetUpdateValue(r.affinity.Key, maps.affinityValue.Hashed(), timeout.duration), nft.Return()),
		r.affinityOverflows.DynsetCount(flagKey))
	tx.AddElement(r.timeoutChains, nft.Element{Key: nft.Number(timeout.id()), Verdict: chain.Jump()})
	return cachedChains{id: timeout.id(), dispatch: r.timeoutChains, chains: []nft.Chain{chain}}
}

// buildAffinityRules send a client to the backend of its affinity entry, if that is in list.
func (r *ruleset) buildAffinityRules(maps *frontendMaps, list backendList) []nft.Rule {
	loadPortID := nft.All(maps.loadRuleKey, scratch.SetFrom(maps.portIDs, maps.ruleKey))
	return []nft.Rule{
		nft.All(loadPortID, scratch.SetFrom(r.affinity, r.affinity.Key), list.byHash.DNAT(list.byHash.Key)),
		nft.All(loadPortID, r.affinity.DynsetDelete(r.affinity.Key), clearScratch),
	}
}
