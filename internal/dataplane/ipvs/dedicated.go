//go:build linux

package ipvs

import (
	"context"
	"log/slog"
	"maps"
	"net/netip"
	"slices"

	"sluice/internal/linux/xtables"
	"sluice/internal/model"
	"sluice/internal/netutil"
)

// A dedicated frontend has chains of its own in place of a virtual server at its address and entries in the ipsets.
// They translate to a backend, or to a dedicated server, which IPVS schedules. Conntrack then translates
// the later packets directly to the backend, so a dedicated server can be deleted at any time. It serves three cases:
//
//   - A port range, which neither an ipset nor a virtual server can hold.
//   - Consistent hashing. The table of mh depends on the order in which backends came and on those that
//     drain, so each change gets a new dedicated server.
//   - A virtual server while its scheduler is replaced, since it refuses connections for an RCU grace period.
type dedicatedState struct {
	frontends   map[netutil.Key]struct{}
	frontendsAt map[netip.Addr]int
	servers     map[netutil.Key]dedicatedServer
	lastAddrs   [netutil.NumFamilies]netip.Addr // those that were allocated last

	// The chains in the kernel. A chain or jump is unused from a full sync's read until a frontend claims it, and after its release.
	chains       map[chainRef][]xtables.Rule
	unusedChains map[chainRef]struct{}
	unusedJumps  map[jumpRule]int // how many copies
}

type dedicatedServer struct {
	origin   netutil.Key
	backends model.BackendSet
}

// getDedicatedPrefix returns the addresses of dedicated servers. Only those in use have a local route.
func getDedicatedPrefix(family netutil.IPFamily) netip.Prefix { return dedicatedPrefixes[family] }

var dedicatedPrefixes = [...]netip.Prefix{netip.MustParsePrefix("169.254.96.0/20"), netip.MustParsePrefix("fd51:1ce:85::1:0/116")}

func isDedicatedAddr(addr netip.Addr) bool {
	return getDedicatedPrefix(netutil.GetIPFamily(addr)).Contains(addr)
}

func isAlwaysDedicated(f *model.Frontend) bool {
	return f.IsRange() || f.Algorithm == model.ConsistentHash
}

// needsDedicatedServer is false where rules select a backend at random. A server for all ports would keep each client on one.
func needsDedicatedServer(f *model.Frontend) bool {
	return isAlwaysDedicated(f) && (f.Algorithm != model.Random || f.AffinityTimeout > 0)
}

// isSchedulerChanging excludes session affinity: its clients need no scheduler, and rules would send them to other backends.
func (d *DataPlane) isSchedulerChanging(key netutil.Key, f *model.Frontend) bool {
	servers := []*server{d.actual.servers[key], d.actual.servers[d.actual.internalServers.byOrigin[key]]}
	return f.AffinityTimeout == 0 && slices.ContainsFunc(servers, func(s *server) bool {
		return s != nil && len(s.active) > 0 && s.config.Scheduler != d.selectScheduler(f)
	})
}

// readDedicatedState returns the chains and jumps in the kernel, all as unused.
func (d *DataPlane) readDedicatedState(ctx context.Context) (dedicatedState, error) {
	s := dedicatedState{
		frontends: map[netutil.Key]struct{}{}, frontendsAt: map[netip.Addr]int{}, servers: map[netutil.Key]dedicatedServer{},
		chains: map[chainRef][]xtables.Rule{}, unusedChains: map[chainRef]struct{}{}, unusedJumps: map[jumpRule]int{},
	}
	for _, family := range d.desired.families {
		names, err := d.getTool(family).Names(xtables.NAT, isDedicatedChain)
		if err != nil {
			return s, err
		}
		found, err := d.getTool(family).Read(ctx, xtables.NAT, append(names, chainPorts, chainRanges)...)
		if err != nil {
			return s, err
		}
		for name, chain := range found {
			ref := chainRef{family, name}
			if isDedicatedChain(name) {
				s.chains[ref], s.unusedChains[ref] = chain.Rules, struct{}{}
				continue
			}
			for _, rule := range chain.Rules {
				s.unusedJumps[jumpRule{ref, rule}]++
			}
		}
	}
	return s, nil
}

// addDedicatedFrontends writes the servers, chains and jumps that the dirty keys need. It adds the servers that they no longer use to released.
func (d *DataPlane) addDedicatedFrontends(ctx context.Context, dirty, released keySet, isPartialSync bool) error {
	var scripts [netutil.NumFamilies]xtables.Script
	servers, addrs := keySet{}, keySet{}
	for key := range dirty {
		f := d.desired.findFrontend(key)
		if f == nil || !isAlwaysDedicated(f) && (!isPartialSync || !d.isSchedulerChanging(key, f)) {
			continue
		}
		selections := d.assignSelections(key, f, d.actual.dedicated.releaseServers(key, released))
		for _, s := range selections {
			if s.hasServer() {
				servers.add(s.server)
			}
		}
		chains := d.newRuleset(key.Family()).buildDedicatedChains(key, f, selections)
		d.actual.dedicated.setFrontend(key, chains, scripts[key.Family()].Table(xtables.NAT))
		if isAlwaysDedicated(f) {
			d.owners.delete(key)
			d.owners.setChain(getChainName(kindEntry, key), chainOwner{d.getTool(key.Family()), f.Key})
		}
		addrs.add(netutil.Key{Addr: key.Addr})
	}
	if len(addrs) == 0 {
		return nil
	}
	if err := d.syncServers(ctx, servers, isPartialSync); err != nil {
		return err
	}
	if err := d.commitScripts(ctx, &scripts); err != nil {
		return err
	}
	return d.addEntries(slices.Collect(maps.Keys(addrs)), dedicatedAddrs, dedicatedAddrs, false)
}

// removeDedicatedFrontends deletes the jumps and chains that the dirty keys no longer need, and adds their servers to released.
func (d *DataPlane) removeDedicatedFrontends(ctx context.Context, dirty, released keySet) error {
	state := &d.actual.dedicated
	var addrs []netutil.Key
	for key := range dirty {
		if key.Protocol == 0 { // a full sync has one for each entry in the kernel
			addrs = append(addrs, key)
		}
		if !hasKey(state.frontends, key) {
			continue
		}
		if f := d.desired.findFrontend(key); f == nil || !isAlwaysDedicated(f) {
			state.releaseServers(key, released)
			d.owners.deleteChain(getChainName(kindEntry, key))
			state.deleteFrontend(key)
			addrs = append(addrs, netutil.Key{Addr: key.Addr})
		}
	}
	var scripts [netutil.NumFamilies]xtables.Script
	for jump, count := range state.unusedJumps {
		for range count {
			scripts[jump.from.family].Table(xtables.NAT).Delete(jump.from.name, jump.rule)
		}
	}
	for ref := range state.unusedChains {
		scripts[ref.family].Table(xtables.NAT).DeleteChain(ref.name)
		delete(state.chains, ref)
	}
	clear(state.unusedJumps)
	clear(state.unusedChains)
	if err := d.commitScripts(ctx, &scripts); err != nil {
		return err
	}
	return d.deleteEntries(addrs, dedicatedAddrs, dedicatedAddrs)
}

// setFrontend adds to nat the commands that give key its chains and its jump.
func (s *dedicatedState) setFrontend(key netutil.Key, chains []xtables.OwnChain, nat *xtables.Section) {
	s.markChainsUnused(key)
	for _, chain := range chains {
		ref := chainRef{key.Family(), chain.Name}
		delete(s.unusedChains, ref)
		if rules, exists := s.chains[ref]; !exists || !slices.Equal(rules, chain.Rules) {
			s.chains[ref] = chain.Rules
			nat.Write(chain.Name, chain.Rules...)
		}
	}
	if hasKey(s.frontends, key) {
		return
	}
	s.frontends[key] = struct{}{}
	addCount(s.frontendsAt, key.Addr, +1)
	if jump := buildJumpRule(key); s.unusedJumps[jump] > 0 {
		s.unusedJumps[jump]--
	} else {
		nat.Append(jump.from.name, jump.rule)
	}
}

func (s *dedicatedState) deleteFrontend(key netutil.Key) {
	delete(s.frontends, key)
	addCount(s.frontendsAt, key.Addr, -1)
	s.markChainsUnused(key)
	s.unusedJumps[buildJumpRule(key)]++
}

func (s *dedicatedState) markChainsUnused(key netutil.Key) {
	for _, kind := range chainKinds {
		if ref := (chainRef{key.Family(), getChainName(kind, key)}); hasKey(s.chains, ref) {
			s.unusedChains[ref] = struct{}{}
		}
	}
}

// listServers returns the dedicated servers to which the rules of key lead, in their order.
func (s *dedicatedState) listServers(key netutil.Key) (servers []netutil.Key) {
	for _, rule := range s.chains[chainRef{key.Family(), getChainName(kindBackends, key)}] {
		if target := xtables.ParseDNAT(rule); target.IsValid() && isDedicatedAddr(target.Addr()) {
			servers = append(servers, netutil.Key{Addr: target.Addr(), Port: target.Port(), Protocol: key.Protocol})
		}
	}
	return slices.Compact(servers)
}

// releaseServers adds the servers of key to released, and returns them. Those that are not assigned again will be deleted.
func (s *dedicatedState) releaseServers(key netutil.Key, released keySet) []netutil.Key {
	servers := slices.DeleteFunc(s.listServers(key), func(server netutil.Key) bool {
		assigned, isAssigned := s.servers[server]
		return isAssigned && assigned.origin != key // after drift, a rule may name a server that was allocated again
	})
	for _, server := range servers {
		delete(s.servers, server)
		released.add(server)
	}
	return servers
}

// assignSelections returns a selection for each backend list of f, inside first. It reuses those of the previous servers that it can.
func (d *DataPlane) assignSelections(key netutil.Key, f *model.Frontend, previous []netutil.Key) (selections []selection) {
	inside, outside := f.GetBackendLists()
	for _, backends := range []model.BackendSet{outside, inside} {
		if len(backends) == 0 {
			continue
		}
		s := selection{backends: backends}
		if needsDedicatedServer(f) {
			var candidate netutil.Key
			if last := len(previous) - 1; last >= 0 {
				candidate, previous = previous[last], previous[:last]
			}
			s.server = d.assignDedicatedServer(key, f, backends, candidate)
		}
		selections = slices.Insert(selections, 0, s)
	}
	return selections
}

// assignDedicatedServer returns candidate if that can serve backends, and otherwise a new server, or the zero key if no address is free.
func (d *DataPlane) assignDedicatedServer(origin netutil.Key, f *model.Frontend, backends model.BackendSet, candidate netutil.Key) netutil.Key {
	backends, port := normalizeBackends(reduceWeights(backends, d.selectScheduler(f)))
	server := candidate
	if server.Port != port || !d.canReuseServer(server, f, backends) {
		server = d.allocateDedicatedServer(netutil.Key{Addr: origin.Addr, Port: port, Protocol: origin.Protocol})
	}
	if server.Addr.IsValid() {
		d.actual.dedicated.servers[server] = dedicatedServer{origin, backends}
	}
	return server
}

// canReuseServer lets a hashing server change only with session affinity, whose entries a new server would lack.
func (d *DataPlane) canReuseServer(key netutil.Key, f *model.Frontend, backends model.BackendSet) bool {
	s := d.actual.servers[key]
	switch {
	case s == nil || s.config.Scheduler != d.selectScheduler(f):
		return false
	case f.Algorithm != model.ConsistentHash || f.AffinityTimeout > 0:
		return true
	}
	return s.config == d.buildServerConfig(key, f) && slices.Equal(s.active, backends) && len(s.draining)+len(s.stale) == 0
}

// allocateDedicatedServer replaces the address of key with a free one of its family. It uses
// them in rotation, since IPVS keeps the connections of a deleted server until they expire.
func (d *DataPlane) allocateDedicatedServer(key netutil.Key) netutil.Key {
	prefix, last := getDedicatedPrefix(key.Family()), &d.actual.dedicated.lastAddrs[key.Family()]
	for range 1 << (key.Addr.BitLen() - prefix.Bits()) {
		if *last = last.Next(); !prefix.Contains(*last) {
			*last = prefix.Addr()
		}
		key.Addr = *last
		if !hasKey(d.actual.servers, key) && !hasKey(d.actual.dedicated.servers, key) {
			return key
		}
	}
	slog.Warn("No address is free for a dedicated virtual server; selecting backends at random", "prefix", prefix, "port", key.Port)
	return netutil.Key{}
}

// listDedicatedOrphans returns the UDP frontends of the unused jumps that the plan lacks.
func (d *DataPlane) listDedicatedOrphans() (orphans []netutil.Key) {
	for jump := range d.actual.dedicated.unusedJumps {
		if key, ok := parseUDPJumpRule(jump.rule); ok && d.desired.findFrontend(key) == nil {
			orphans = append(orphans, key)
		}
	}
	return orphans
}
