package planner

import (
	"cmp"
	"fmt"
	"hash/crc32"
	"net/netip"
	"slices"

	"sluice/internal/model"
	"sluice/internal/netutil"
)

const (
	defaultMaxPorts             = 20_000
	defaultMaxFrontends         = 100_000
	defaultMaxUnsharedFrontends = 20_000 // where a change of backends rewrites every frontend
	defaultMaxEntries           = 100_000

	tooLargeReason = "ServiceTooLarge"
)

// limiter reduces a Service to a subset that is within the limits, in one family.
// The subset depends only on the objects and the node's name, so it is the same after a restart.
type limiter struct {
	maxPorts, maxFrontends, maxEntries int
	sharesBackends, sharesSources      bool
	storesSlots                        bool
	slotCount                          int64 // of the ports so far, also those past the limit
	portRanges                         map[string]netutil.PortRange
	family                             netutil.IPFamily
	warnings                           *warningList
}

func newLimiter(c model.Capabilities, service *model.Service, family netutil.IPFamily, portRanges map[string]netutil.PortRange, warnings *warningList) limiter {
	canShare := service.AffinityTimeout == 0 || c.SharesAffinityBackends
	maxFrontends := defaultMaxUnsharedFrontends
	if canShare && c.SharesBackends {
		maxFrontends = defaultMaxFrontends
	}
	familyCount := len(service.ClusterIPs)
	return limiter{
		maxPorts:       cmp.Or(c.MaxPorts, defaultMaxPorts) / familyCount,
		maxFrontends:   cmp.Or(c.MaxFrontends, maxFrontends) / familyCount,
		maxEntries:     cmp.Or(c.MaxEntries, defaultMaxEntries) / familyCount,
		sharesBackends: canShare && c.SharesBackends,
		sharesSources:  canShare && c.SharesSources,
		storesSlots:    c.StoresSlots,
		portRanges:     portRanges,
		family:         family,
		warnings:       warnings,
	}
}

func (l *limiter) report(what string, count int64, limit int, consequence string) {
	l.warnings.addSummary(tooLargeReason, fmt.Sprint(l.family, what),
		fmt.Sprintf("%d %s %s exceed the limit of %d; %s", count, l.family, what, limit, consequence))
}

// limitFrontends drops external IPs first, then load-balancer IPs, then ports, each from the end of its list.
func (l *limiter) limitFrontends(in *familyInput) {
	if len(in.ports) > l.maxPorts {
		l.report("ports", int64(len(in.ports)), l.maxPorts, "only the first ones are served")
		in.ports = in.ports[:l.maxPorts]
	}
	baseCount, portCount := 0, 0 // ClusterIP and NodePort frontends, and the ports for which those fit
	for _, port := range in.ports {
		baseCount += 1 + boolToInt(port.NodePort != 0)
		if baseCount <= l.maxFrontends {
			portCount++
		}
	}
	total := int64(baseCount) + int64(len(in.ports))*int64(len(in.loadBalancerIPs)+len(in.externalIPs))
	if total <= int64(l.maxFrontends) {
		return
	}
	addrCount := max(l.maxFrontends-baseCount, 0) / len(in.ports)
	l.report("frontends (ports times addresses)", total, l.maxFrontends,
		fmt.Sprintf("only the first %d ports and %d load-balancer or external IPs are served", portCount, addrCount))
	in.ports, in.loadBalancerIPs = in.ports[:portCount], truncate(in.loadBalancerIPs, addrCount)
	in.externalIPs = truncate(in.externalIPs, addrCount-len(in.loadBalancerIPs))
}

// limitSources drops source ranges from the end, which admits fewer clients and never more.
func (l *limiter) limitSources(in *familyInput, sources []netip.Prefix) []netip.Prefix {
	copyCount := len(in.ports) * countCopies(l.sharesSources, len(in.loadBalancerIPs))
	copyCount += min(len(l.portRanges)*len(in.loadBalancerIPs), maxRangeFrontends)
	total := int64(copyCount) * int64(len(sources))
	if total <= int64(l.maxEntries) {
		return sources
	}
	sources = truncate(sources, l.maxEntries/copyCount)
	l.report("source range entries", total, l.maxEntries, fmt.Sprintf("only clients in the first %d ranges are admitted", len(sources)))
	return sources
}

// limitBackends returns how many backends each port may have, or 0 if all fit.
func (l *limiter) limitBackends(service *model.Service, in *familyInput) (maxBackends int) {
	var total, listCount int64
	for _, port := range in.ports {
		var endpointCount int64
		for _, ref := range in.index[portKey{port.Name, port.Protocol}] {
			endpointCount += int64(len(ref.slice.Endpoints))
		}
		if endpointCount == 0 {
			continue
		}
		copies := l.countLists(service, in, port, false)
		if _, hasRange := l.portRanges[port.Name]; hasRange {
			copies += l.countLists(service, in, port, true)
		}
		listCount += copies
		total += copies * endpointCount
	}
	if total <= int64(l.maxEntries) {
		return 0
	}
	maxBackends = int(max(int64(l.maxEntries)/listCount, 1))
	l.report("backend entries", total, l.maxEntries, fmt.Sprintf("each node uses its own subset of at most %d endpoints for each port", maxBackends))
	return maxBackends
}

// countLists returns how often the data plane stores the backends of a Service port, or of its range.
func (l *limiter) countLists(service *model.Service, in *familyInput, port model.ServicePort, isRange bool) int64 {
	isShared := l.sharesBackends && !isRange
	externalCopies := boolToInt(port.NodePort != 0 && !isRange) + countCopies(isShared, len(in.externalIPs)+len(in.loadBalancerIPs))
	if isShared && service.HasSourceRanges {
		externalCopies++ // the load-balancer IPs have their own rule
	}
	if service.ExternalLocal {
		externalCopies *= 2 // outside clients have their own list
	}
	return int64(1 + externalCopies)
}

// limitSlots gives the backends of p equal weights and the default algorithm, if its slot tables would exceed the limit.
func (l *limiter) limitSlots(p *backendPool, listCount int64) {
	if !l.storesSlots {
		return
	}
	slotCount, wasWithinLimit := 0, l.slotCount <= int64(l.maxEntries)
	for _, backends := range [...]model.BackendSet{p.cluster, p.local} {
		if backends.NeedsSlots(p.algorithm) {
			slotCount = max(slotCount, backends.CountSlots())
		}
	}
	l.slotCount += listCount * int64(slotCount)
	if slotCount == 0 || l.slotCount <= int64(l.maxEntries) {
		return
	}
	if wasWithinLimit {
		l.report("slots for weights and hashing", l.slotCount, l.maxEntries,
			fmt.Sprintf("port %q and the later ones select among their endpoints equally and at random", p.id.Owner.Port))
	}
	p.algorithm, p.cluster, p.local = model.Random, model.NewBackendSet(p.cluster.ListAddrs()...), model.NewBackendSet(p.local.ListAddrs()...)
}

// countCopies returns how often the data plane stores a list that frontendCount frontends of one rule use.
func countCopies(isShared bool, frontendCount int) int {
	if isShared {
		return min(frontendCount, 1)
	}
	return frontendCount
}

func truncate[T any](list []T, maxLength int) []T { return list[:min(len(list), maxLength)] }

// rankEndpoints returns copies of the slices, in which the endpoints to keep come first, as do the slices that have them.
// Ties are ordered by a hash that is seeded with nodeName, so that the nodes' subsets together cover all endpoints.
func rankEndpoints(from []*model.EndpointSlice, preferLocal bool, nodeName string) []*model.EndpointSlice {
	seed := uint64(crc32.ChecksumIEEE([]byte(nodeName)))<<32 | 0x9e3779b1 // odd, for multiplicative hashing
	getRank := func(e model.Endpoint) uint64 {
		addr := e.Addr.As16()
		rank := uint64(crc32.ChecksumIEEE(addr[:])) * seed >> 32
		usable := e.Ready || e.IsDraining()
		return rank | uint64(boolToInt(!e.Ready))<<32 | uint64(boolToInt(!preferLocal || !e.Local))<<33 | uint64(boolToInt(!usable))<<34
	}
	var ranked []*model.EndpointSlice
	for _, slice := range from {
		if len(slice.Endpoints) > 0 {
			clone := *slice
			clone.Endpoints = sortByRank(slice.Endpoints, getRank)
			ranked = append(ranked, &clone)
		}
	}
	return sortByRank(ranked, func(s *model.EndpointSlice) uint64 { return getRank(s.Endpoints[0]) })
}

// sortByRank returns a sorted copy, and calls getRank once for each item.
func sortByRank[T any](items []T, getRank func(T) uint64) []T {
	type rankedIndex struct {
		rank  uint64
		index int
	}
	order := make([]rankedIndex, len(items))
	for i, item := range items {
		order[i] = rankedIndex{getRank(item), i}
	}
	slices.SortFunc(order, func(a, b rankedIndex) int { return cmp.Or(cmp.Compare(a.rank, b.rank), a.index-b.index) })
	sorted := make([]T, len(items))
	for i, ranked := range order {
		sorted[i] = items[ranked.index]
	}
	return sorted
}
