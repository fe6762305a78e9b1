//go:build linux

package nftables

import (
	"fmt"
	"net/netip"

	"golang.org/x/sys/unix"

	"sluice/internal/dataplane"
	"sluice/internal/linux/nft"
	"sluice/internal/model"
	"sluice/internal/netutil"
)

// These names are stored formats: later releases read the map `affinity`, and the keys
// of every map whose name ends in `frontends` and a generation.
const (
	affinityMapName = "affinity"
	frontendsName   = "frontends"
)

const (
	maxAffinityEntries = 1 << 20
	maxCounters        = 1 << 17 // in each set; one takes 16 bytes for each CPU
)

// ruleset is one generation of sets and chains in one family's table.
type ruleset struct {
	table          nft.Table
	generation     int
	isHooked       bool
	matchPod       nft.Rule     // nil without a local traffic detector
	loopback       netip.Prefix // valid if NodePorts answer there
	masqueradeMark uint32
	serviceMark    uint32
	sets           []*nft.Set // those of this generation

	addresses, shared, nodePorts, ranges frontendMaps

	clusterIPs, nodePortAddrs *nft.Set
	equalBytes                *nft.Set // for matchHairpin
	savedPriorities           *nft.Set // connection → its first packet's priority
	// These verdict maps lead from a template ID, or an affinity timeout, to its chain.
	forwardingTemplates, rejectingTemplates, timeoutChains *nft.Set

	// These outlive generations.
	affinity *nft.Set // client, Service port ID → hash of the backend
	rollback rollbackFlags

	lease             *nft.Set // nil without Options.Lease
	affinityOverflows *nft.Set // counts the connections for which affinity had no room

	templates         chainCache[chainTemplate]
	timeouts          chainCache[affinityTimeout]
	groups            groupIndex
	portIDs           servicePortIDs
	sample            frontendSample
	rangeCount        int
	looksUpRanges     bool // the lookup rules read the interval map
	rangeAffinityRefs elementRefs
	serviceRanges     map[netip.Prefix]struct{}
	nodePortRanges    map[netip.Prefix]struct{}
}

// frontendClass selects one of a ruleset's frontendMaps.
type frontendClass uint8

const (
	addressClass  frontendClass = iota
	sharedClass                 // external and load-balancer IPs, which store their backends once in a group
	nodePortClass               // has no address in its keys
	rangeClass
)

func getFrontendClass(f *model.Frontend) frontendClass {
	switch {
	case f.IsRange():
		return rangeClass
	case f.IsNodePort():
		return nodePortClass
	case f.Kind == model.ClusterIP || f.AffinityTimeout != 0: // an affinity lookup needs scratch for the backend's hash
		return addressClass
	}
	return sharedClass
}

// frontendMaps holds the frontends of one class.
type frontendMaps struct {
	prefix           string    // of its sets' names
	key, originalKey nft.Tuple // of the packet, and of its connection after DNAT
	frontends        *nft.Set  // key → template ID, group ID or range ID

	// ruleKey finds a forwarding rule's elements, after loadRuleKey in the same nftables rule.
	ruleKey, originalRuleKey         nft.Tuple
	loadRuleKey, loadOriginalRuleKey nft.Rule
	templates                        *nft.Set // ruleKey → template ID; this is frontends where ruleKey is key
	sources                          *nft.Set // ruleKey, first and last address of a source range
	shards                           map[uint8]backendLists

	// These are nil in sharedClass.
	portIDs, timeouts *nft.Set  // ruleKey → Service port ID and timeout, with affinity
	affinityKey       nft.Tuple // of backendList.byHash, with the hash in scratch
	affinityValue     nft.Tuple // what an affinity entry has the hash of, after DNAT and with the Service port ID in scratch
	backend           nft.Tuple // what identifies it after DNAT

	// The rules add a counter when it is first needed.
	connections       *nft.Set // backend, ruleKey: nft reads the original port back only after another port
	rejections, drops *nft.Set // ruleKey, or in sharedClass key
}

// backendLists hold the backends of one shard. Outside clients use the second where theirs differ.
type backendLists struct{ inside, outside backendList }

type backendList struct {
	byIndex *nft.Set // ruleKey, index → backend
	byHash  *nft.Set // affinityKey → backend, with affinity
}

func newRuleset(table nft.Table, generation int, pods model.LocalTrafficDetector, options Options) *ruleset {
	family := table.Family
	r := &ruleset{
		table: table, generation: generation, matchPod: matchPod(family, pods),
		masqueradeMark: 1 << options.MasqueradeBit, serviceMark: dataplane.GetServiceMark(options.MasqueradeBit),
		affinity: &nft.Set{
			Table: table, Name: affinityMapName, Key: nft.Tuple{family.Source(), scratch}, Value: scratchKey, DynamicSize: maxAffinityEntries,
		},
		rollback: newRollbackFlags(table),
		portIDs:  newServicePortIDs(),
		sample:   frontendSample{}, rangeAffinityRefs: elementRefs{},
		serviceRanges: map[netip.Prefix]struct{}{}, nodePortRanges: map[netip.Prefix]struct{}{},
	}
	if ipFamily := getIPFamily(family); options.LocalhostNodePorts[ipFamily] {
		r.loopback = ipFamily.Loopback()
	}
	r.templates.addChains, r.timeouts.addChains = r.addTemplate, r.addTimeoutChain
	if options.Lease != 0 {
		r.lease = r.newSet("lease", nft.Set{Key: flagKey, DynamicSize: maxLeaseElements})
	}
	r.clusterIPs = r.newSet("cluster-ips", nft.Set{Key: nft.Tuple{family.Dest()}})
	r.nodePortAddrs = r.newSet("nodeport-addresses", nft.Set{Key: nft.Tuple{family.Dest()}})
	r.equalBytes = r.newSet("equal-bytes", nft.Set{Key: family.AddressBytes()[0]})
	r.savedPriorities = r.newSet("saved-priorities", nft.Set{Key: nft.Tuple{nft.Connection}, Value: scratchKey, DynamicSize: maxSavedPriorities})
	r.forwardingTemplates = r.newSet("forwarding-templates", nft.Set{Key: scratchKey, Verdicts: true})
	r.rejectingTemplates = r.newSet("rejecting-templates", nft.Set{Key: scratchKey, Verdicts: true})
	r.timeoutChains = r.newSet("affinity-timeout-chains", nft.Set{Key: scratchKey, Verdicts: true})
	r.affinityOverflows = r.newSet("affinity-overflows", nft.Set{Key: flagKey, DynamicSize: 1, NoTimeout: true})

	key := nft.Tuple{family.Dest(), nft.Protocol, nft.DestPort}
	originalKey := nft.Tuple{family.OriginalDest(), nft.Protocol, nft.OriginalDestPort}
	r.addresses = r.newDirectMaps("", key, originalKey)
	r.nodePorts = r.newDirectMaps("nodeport-", key[1:], originalKey[1:])
	r.shared = r.newFrontendMaps("shared-", key, originalKey, scratchKey)
	r.shared.templates = r.newSet("group-templates", nft.Set{Key: scratchKey, Value: scratchKey})
	r.shared.loadRuleKey = scratch.SetFrom(r.shared.frontends, key)
	r.shared.connections, r.shared.rejections = r.addresses.connections, r.addresses.rejections
	r.ranges = r.newRangeMaps(key, originalKey)
	for _, maps := range r.listFrontendMaps() {
		maps.shards[0] = r.newBackendLists(maps, "", r.destination())
	}
	return r
}

func (r *ruleset) newFrontendMaps(prefix string, key, originalKey, ruleKey nft.Tuple) frontendMaps {
	source := r.table.Family.Source()
	return frontendMaps{
		prefix: prefix, key: key, originalKey: originalKey, ruleKey: ruleKey, shards: map[uint8]backendLists{},
		frontends: r.newSet(prefix+frontendsName, nft.Set{Key: key, Value: scratchKey}),
		sources:   r.newSet(prefix+"sources", nft.Set{Key: ruleKey.With(source, source)}),
	}
}

// newDirectMaps is for frontends that store their forwarding rule under their own key.
func (r *ruleset) newDirectMaps(prefix string, key, originalKey nft.Tuple) frontendMaps {
	maps := r.newFrontendMaps(prefix, key, originalKey, key)
	maps.templates, maps.originalRuleKey, maps.affinityKey = maps.frontends, originalKey, key.With(scratch)
	maps.backend, maps.affinityValue = r.destination(), r.destination()
	r.addAffinityAndCounters(&maps)
	return maps
}

func (r *ruleset) addAffinityAndCounters(maps *frontendMaps) {
	prefix, key := maps.prefix, maps.ruleKey
	maps.portIDs = r.newSet(prefix+"affinity-ports", nft.Set{Key: key, Value: scratchKey})
	maps.timeouts = r.newSet(prefix+"affinity-timeouts", nft.Set{Key: key, Value: scratchKey})
	maps.connections = r.newSet(prefix+"connections", nft.Set{Key: maps.backend.With(key...), DynamicSize: maxCounters, NoTimeout: true})
	maps.rejections = r.newSet(prefix+"rejections", nft.Set{Key: key, DynamicSize: maxCounters, NoTimeout: true})
	maps.drops = r.newSet(prefix+"drops", nft.Set{Key: key, DynamicSize: maxCounters, NoTimeout: true})
}

func (r *ruleset) newBackendLists(maps *frontendMaps, suffix string, backend nft.Tuple) backendLists {
	newList := func(prefix string) (list backendList) {
		list.byIndex = r.newSet(prefix+"backends"+suffix, nft.Set{Key: maps.ruleKey.With(nft.Random(1)), Value: backend})
		if maps.portIDs != nil {
			list.byHash = r.newSet(prefix+"affinity-backends"+suffix, nft.Set{Key: maps.affinityKey, Value: backend})
		}
		return list
	}
	return backendLists{inside: newList(maps.prefix), outside: newList(maps.prefix + "outside-")}
}

// ensureShard adds a further shard's maps with its first template. They stay as long as the generation.
func (r *ruleset) ensureShard(tx *nft.Tx, maps *frontendMaps, shard uint8) backendLists {
	if _, exists := maps.shards[shard]; !exists {
		setCount, backend := len(r.sets), r.destination()
		if shard&portlessShardBit != 0 {
			backend = backend[:1]
		}
		maps.shards[shard] = r.newBackendLists(maps, fmt.Sprint("-", shard), backend)
		for _, set := range r.sets[setCount:] {
			tx.AddSet(set)
		}
	}
	return maps.shards[shard]
}

func (r *ruleset) destination() nft.Tuple { return nft.Tuple{r.table.Family.Dest(), nft.DestPort} }

// listFrontendMaps is indexed by frontendClass, which is also the order of lookups.
func (r *ruleset) listFrontendMaps() [4]*frontendMaps {
	return [...]*frontendMaps{&r.addresses, &r.shared, &r.nodePorts, &r.ranges}
}

// listDirectMaps returns the classes in which each frontend has its own elements.
func (r *ruleset) listDirectMaps() []*frontendMaps {
	return []*frontendMaps{&r.addresses, &r.nodePorts, &r.ranges}
}

// listPersistentSets returns the sets whose names have no generation.
func (r *ruleset) listPersistentSets() []*nft.Set {
	return append(r.rollback.listSets(), r.affinity)
}

func (r *ruleset) formatName(base string) string {
	return fmt.Sprintf("%s%s%d", base, generationSeparator, r.generation)
}

func (r *ruleset) newSet(name string, set nft.Set) *nft.Set {
	set.Table, set.Name = r.table, r.formatName(name)
	r.sets = append(r.sets, &set)
	return &set
}

func (r *ruleset) chain(name string) nft.Chain {
	return nft.Chain{Table: r.table, Name: r.formatName(name)}
}

func getIPFamily(family nft.Family) netutil.IPFamily {
	if family == nft.IP6 {
		return netutil.IPv6
	}
	return netutil.IPv4
}

func matchPod(family nft.Family, pods model.LocalTrafficDetector) nft.Rule {
	switch cidr := pods.CIDRs[getIPFamily(family)]; {
	case cidr.IsValid():
		return family.Source().Within(cidr)
	case pods.Interface != "":
		name := make([]byte, unix.IFNAMSIZ)
		copy(name, pods.Interface)
		return nft.InputInterface.Is(name)
	case pods.InterfacePrefix != "":
		return nft.InputInterface.Is([]byte(pods.InterfacePrefix))
	}
	return nil
}
