//go:build linux

package ipvs

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"slices"

	"github.com/cloudflare/ipvs"

	"sluice/internal/linux/ipset"
	"sluice/internal/linux/lvs"
	"sluice/internal/linux/xtables"
	"sluice/internal/model"
	"sluice/internal/netutil"
)

// Verify compares every virtual server, set, route and rule.
func (d *DataPlane) Verify(ctx context.Context, _ *model.Plan) (differences []string, _ error) {
	found, err := d.readState(slices.Collect(maps.Keys(d.actual.servers)))
	if err != nil {
		return nil, err
	}
	all := keySet{}
	d.actual.addKeys(all)
	found.addKeys(all)
	for _, key := range slices.SortedFunc(maps.Keys(all), netutil.Key.Compare) {
		differences = append(differences, slices.Concat(compareServers(key, d.getExpectedServer(key), found.servers[key]),
			compareEntries(key, d.getDesiredEntries(key), found.entries[key]), d.compareRoute(key, found.routes))...)
	}
	for _, err := range []error{d.checkLink(), d.checkVersions()} {
		if err != nil {
			differences = append(differences, err.Error())
		}
	}
	rules, err := d.verifyRules(ctx)
	return append(differences, rules...), err
}

// VerifyFrontend compares a frontend's virtual servers, its entries and its route.
func (d *DataPlane) VerifyFrontend(ctx context.Context, f *model.Frontend) (differences []string, _ error) {
	keys := d.desired.ListDestinations(f.Key)
	for _, key := range keys {
		if internal, exists := d.actual.internalServers.byOrigin[key]; exists {
			keys = append(keys, internal)
		}
		keys = append(keys, d.actual.dedicated.listServers(key)...)
	}
	for _, key := range slices.DeleteFunc(keys, netutil.Key.IsRange) {
		server, serverErr := d.fetchServer(key)
		entries, entriesErr := d.fetchEntries(key)
		if err := errors.Join(serverErr, entriesErr); err != nil {
			return nil, err
		}
		differences = slices.Concat(differences, compareServers(key, d.getExpectedServer(key), server), compareEntries(key, d.getDesiredEntries(key), entries))
		if d.needsRoute(netutil.Key{Addr: key.Addr}) && !lvs.IsLocal(key.Addr) {
			differences = append(differences, fmt.Sprintf("the local route to %s is missing", key.Addr))
		}
	}
	if err := d.checkRules(ctx); err != nil {
		differences = append(differences, err.Error())
	}
	return differences, nil
}

// getExpectedServer returns the server that the plan calls for, with the backends that are known to drain.
func (d *DataPlane) getExpectedServer(key netutil.Key) *server {
	f, backends := d.getDesiredServer(key)
	actual := d.actual.servers[key]
	if f == nil || actual == nil {
		return actual
	}
	return &server{config: d.buildServerConfig(key, f), active: backends, draining: actual.draining}
}

func compareServers(key netutil.Key, expected, found *server) (differences []string) {
	addDifference := func(format string, args ...any) {
		differences = append(differences, fmt.Sprintf("virtual server %s ", key)+fmt.Sprintf(format, args...))
	}
	switch {
	case expected == nil && found == nil:
		return nil
	case expected == nil:
		addDifference("should not exist")
	case found == nil:
		addDifference("is missing")
	default:
		if expected.config != found.config {
			addDifference("has %s, not %s", formatConfig(found.config), formatConfig(expected.config))
		}
		for _, backend := range subtract(expected.active, found.active) {
			addDifference("does not forward to %s with weight %d", backend.AddrPort, backend.Weight)
		}
		for _, backend := range subtract(slices.Concat(found.active.ListAddrs(), found.stale), expected.active.ListAddrs()) {
			addDifference("should not forward to %s", backend)
		}
	}
	return differences
}

func formatConfig(config ipvs.Service) string {
	return fmt.Sprintf("scheduler %q, flags %#x, persistence %d s and mask %s", config.Scheduler, uint32(config.Flags), config.Timeout, config.Netmask)
}

func compareEntries(key netutil.Key, expected, found []entry) (differences []string) {
	addDifference := func(e entry, verb string) {
		subject := key.String()
		switch e.role {
		case allowedSources:
			subject += " from " + e.net.String()
		case healthPorts:
			subject = fmt.Sprint(key.Port)
		case serviceRanges:
			subject = e.net.String()
		case localAddrs, clusterIPs, dedicatedAddrs:
			subject = key.Addr.String()
		}
		differences = append(differences, fmt.Sprintf("ipset %s %s %s", e.role.set(key.Family()).Name, verb, subject))
	}
	for _, e := range subtract(expected, found) {
		addDifference(e, "lacks")
	}
	for _, e := range subtract(found, expected) {
		addDifference(e, "should not hold")
	}
	return differences
}

// fetchEntries asks each set about a server. Of source ranges it can find only those that are expected.
func (d *DataPlane) fetchEntries(key netutil.Key) (found []entry, _ error) {
	candidates := slices.DeleteFunc(d.getDesiredEntries(key), func(e entry) bool { return e.role != allowedSources })
	for r := range redirected + 1 {
		if r != allowedSources {
			candidates = append(candidates, entry{role: r})
		}
	}
	for _, e := range candidates {
		if present, err := d.sets.Has(e.role.set(key.Family()), ipset.Entry{Key: key, Net: e.net}); err != nil {
			return nil, err
		} else if present {
			found = append(found, e)
		}
	}
	return found, nil
}

func (d *DataPlane) compareRoute(key netutil.Key, found map[netip.Addr]netip.Addr) []string {
	source, exists := found[key.Addr]
	var difference string
	switch isNeeded := d.needsRoute(key); {
	case key != netutil.Key{Addr: key.Addr} || !isNeeded && !exists:
		return nil
	case !isNeeded:
		difference = "should not exist"
	case !exists:
		difference = "is missing"
	case source != d.sources[key.Family()]:
		difference = fmt.Sprintf("has the source %s, not %s", source, d.sources[key.Family()])
	default:
		return nil
	}
	return []string{fmt.Sprintf("the local route to %s %s", key.Addr, difference)}
}

func (d *DataPlane) verifyRules(ctx context.Context) (differences []string, _ error) {
	for _, family := range d.desired.families {
		tool := d.getTool(family)
		for _, layout := range d.buildExpectedLayouts(family) {
			found, err := tool.Read(ctx, layout.Table, layout.Names()...)
			if err != nil {
				return nil, err
			}
			faults := layout.Ensure(found, new(xtables.Script))
			if layout.Table == xtables.NAT {
				faults = append(faults, d.compareUnorderedChains(family, found)...)
			}
			for _, difference := range faults {
				differences = append(differences, fmt.Sprintf("%s, table %s: %s", tool, layout.Table, difference))
			}
		}
	}
	return differences, nil
}

// compareUnorderedChains compares the chains that have one rule for each of some frontends.
func (d *DataPlane) compareUnorderedChains(family netutil.IPFamily, found xtables.Chains) (differences []string) {
	expected := map[string][]xtables.Rule{chainRedirects: d.actual.internalServers.buildRules(family)}
	for key := range d.actual.dedicated.frontends {
		if key.Family() == family {
			jump := buildJumpRule(key)
			expected[jump.from.name] = append(expected[jump.from.name], jump.rule)
		}
	}
	for _, chain := range []string{chainRedirects, chainPorts, chainRanges} {
		for _, rule := range subtract(expected[chain], found[chain].Rules) {
			differences = append(differences, fmt.Sprintf("chain %s lacks the rule %q", chain, rule))
		}
		for _, rule := range subtract(found[chain].Rules, expected[chain]) {
			differences = append(differences, fmt.Sprintf("chain %s should not have the rule %q", chain, rule))
		}
	}
	return differences
}
