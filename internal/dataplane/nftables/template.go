//go:build linux

package nftables

import (
	"fmt"
	"slices"

	"sluice/internal/linux/nft"
	"sluice/internal/model"
)

// The low bits of a template ID describe the template.
const (
	rejectingTemplateBit = 1
	affinityTemplateBit  = 2
	templateBitCount     = 2
)

// chainTemplate is all that a frontend's chains depend on. Its addresses are in elements.
type chainTemplate struct {
	class         frontendClass
	shard         uint8 // which maps have its backends
	rejects       bool
	hasAffinity   bool
	restricted    bool
	isHashed      bool
	hashKey       model.HashKey
	prefixLengths string // the distinct ones of its source ranges, a byte each
	branches      [model.NumTrafficSources]branchSpec
}

// branchSpec is a ForwardingAction without its addresses. With no backends it does not forward.
type branchSpec struct {
	backendCount uint32 // or that of its slots
	masquerade   bool
	outside      bool // its backends are in the outside list
}

func newTemplate(class frontendClass, rule *model.ForwardingRule) chainTemplate {
	template := chainTemplate{
		class: class, shard: selectShard(rule), rejects: rule.Actions[model.FromNode].Verdict == model.Reject,
		restricted: rule.HasSourceRanges, hasAffinity: rule.AffinityTimeout != 0,
		isHashed: rule.Algorithm == model.ConsistentHash, hashKey: rule.HashKey,
	}
	for client, action := range rule.Actions {
		template.branches[client] = branchSpec{backendCount: uint32(countIndices(action.Backends, rule.Algorithm)), masquerade: action.Masquerade}
	}
	_, outside := rule.GetBackendLists()
	template.branches[model.FromOutside].outside = len(outside) > 0
	var lengths []byte
	for _, prefix := range rule.SourceRanges {
		lengths = append(lengths, byte(prefix.Bits()))
	}
	slices.Sort(lengths)
	template.prefixLengths = string(slices.Compact(lengths))
	return template
}

// portlessShardBit is set in the number of a shard whose backends keep the destination port.
const portlessShardBit = 0x40

// selectShard spreads long lists over several maps. The kernel checks each new element
// against every rule that reads its map, and only long lists can have many lengths.
func selectShard(rule *model.ForwardingRule) (shard uint8) {
	const maxShortList, shardCount = 32, 32
	longest := rule.Actions[model.FromNode].Backends
	if outside := rule.Actions[model.FromOutside].Backends; len(outside) > len(longest) {
		longest = outside
	}
	if len(longest) > maxShortList {
		shard = uint8(1 + hashPortName(rule.Owner)%shardCount)
	}
	if len(longest) > 0 && longest[0].Port() == 0 {
		shard |= portlessShardBit
	}
	return shard
}

// templateWriter adds the chains of one template. A chain that ends without a
// translation leaves the packet to other proxies, and then to be dropped.
type templateWriter struct {
	ruleset *ruleset
	chainTemplate
	maps  *frontendMaps
	lists backendLists
	tx    *nft.Tx
	added *cachedChains
}

func (r *ruleset) addTemplate(tx *nft.Tx, template chainTemplate, sequence uint32) cachedChains {
	maps, added := r.listFrontendMaps()[template.class], cachedChains{id: sequence << templateBitCount, dispatch: r.forwardingTemplates}
	w := templateWriter{r, template, maps, r.ensureShard(tx, maps, template.shard), tx, &added}
	if template.hasAffinity {
		added.id |= affinityTemplateBit
	}
	var rules []nft.Rule
	if template.rejects {
		added.id, added.dispatch = added.id|rejectingTemplateBit, r.rejectingTemplates
		count := maps.rejections.DynsetCount(maps.rejections.Key)
		if template.class == rangeClass {
			count = nft.All(maps.loadRuleKey, count)
		}
		rules = []nft.Rule{count, r.chain(chainReject).Goto().Rule()}
	} else {
		rules = w.buildBranchRules()
	}
	if template.restricted {
		rules = w.buildSourceRangeRules(w.addChain("-allowed", rules...))
	}
	entry := w.addChain("", rules...)
	tx.AddElement(added.dispatch, nft.Element{Key: nft.Number(added.id), Verdict: entry.Jump()})
	return added
}

func (w templateWriter) addChain(suffix string, rules ...nft.Rule) nft.Chain {
	chain := w.ruleset.chain(fmt.Sprintf("template-%x%s", w.added.id, suffix))
	w.tx.AddChain(chain, rules...)
	w.added.chains = append(w.added.chains, chain)
	return chain
}

// buildSourceRangeRules look the client up once for each prefix length. A set of intervals
// would take one lookup, but the kernel copies it whole for every change.
func (w templateWriter) buildSourceRangeRules(allowed nft.Chain) (rules []nft.Rule) {
	source := w.ruleset.table.Family.Source()
	for _, length := range []byte(w.prefixLengths) {
		key := w.maps.ruleKey.With(source.First(int(length)), source.Last(int(length)))
		rules = append(rules, nft.All(w.maps.loadRuleKey, w.maps.sources.Lookup(key), allowed.Goto().Rule()))
	}
	return rules
}

// buildBranchRules send each class of client to its branch. They test only for classes that differ from the later ones.
func (w templateWriter) buildBranchRules() (rules []nft.Rule) {
	pod, node, outside := w.branches[model.FromPod], w.branches[model.FromNode], w.branches[model.FromOutside]
	insideSelector := w.addSelectorChain("-select", w.lists.inside, node.backendCount)
	outsideSelector := insideSelector
	if outside.outside {
		outsideSelector = w.addSelectorChain("-select-outside", w.lists.outside, outside.backendCount)
	}
	if w.ruleset.matchPod != nil && (pod != node || pod != outside) {
		rules = append(rules, nft.All(w.ruleset.matchPod, w.buildBranch(pod, insideSelector)))
	}
	if node != outside {
		rules = append(rules, nft.All(nft.SourceType.Is(localType), w.buildBranch(node, insideSelector)))
	}
	return append(rules, w.buildBranch(outside, outsideSelector))
}

func (w templateWriter) buildBranch(branch branchSpec, selector nft.Chain) nft.Rule {
	switch {
	case branch.backendCount == 0:
		return nft.Return()
	case branch.masquerade:
		return nft.All(nft.Mark.SetBits(w.ruleset.masqueradeMark), selector.Goto().Rule())
	}
	return selector.Goto().Rule()
}

// addSelectorChain adds the chain that translates to one of the backends in list.
func (w templateWriter) addSelectorChain(suffix string, list backendList, backendCount uint32) nft.Chain {
	if backendCount == 0 {
		return nft.Chain{}
	}
	var rules []nft.Rule
	if w.hasAffinity {
		rules = w.ruleset.buildAffinityRules(w.maps, list)
	}
	translate := nft.All(w.maps.loadRuleKey, list.byIndex.DNAT(w.maps.ruleKey.With(w.selectIndex(backendCount))))
	if w.class == sharedClass || w.class == rangeClass { // its key has no port, and then nft reads the translation back only after a protocol
		return w.addChain(suffix, append(rules, matchEachProtocol(nft.Protocol, translate)...)...)
	}
	return w.addChain(suffix, append(rules, translate)...)
}

// selectIndex returns a number below count for a new connection.
func (w templateWriter) selectIndex(count uint32) nft.Field {
	source := nft.Tuple{w.ruleset.table.Family.Source()}
	switch {
	case !w.isHashed:
		return nft.Random(count)
	case w.hashKey == model.HashFlow:
		return source.With(nft.SourcePort).HashedBelow(count)
	}
	return source.HashedBelow(count)
}
