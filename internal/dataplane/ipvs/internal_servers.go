//go:build linux

package ipvs

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"strings"

	"sluice/internal/linux/xtables"
	"sluice/internal/model"
	"sluice/internal/netutil"
)

// IPVS cannot tell clients apart. Where pods and the node are to get other backends than outside
// clients, one DNAT rule redirects them from the frontend's virtual server, the origin, to an internal
// one at a port of a reserved address. A change of backends touches no rule.
type internalServers struct {
	byOrigin map[netutil.Key]netutil.Key // each origin's internal server
	origins  map[netutil.Key]netutil.Key
	lastPort uint16 // the port that was given out last

	// needsRewrite says that a family's chain holds something else too, and must be written anew.
	needsRewrite [netutil.NumFamilies]bool
}

func isInternalServer(key netutil.Key) bool {
	return key.Addr == getReservedAddrs(key.Family()).internal
}

// isReservedServer reports whether a virtual server is Sluice's by its address.
func isReservedServer(key netutil.Key) bool {
	return isInternalServer(key) || isDedicatedAddr(key.Addr)
}

func (servers *internalServers) set(origin, internal netutil.Key) {
	servers.byOrigin[origin], servers.origins[internal] = internal, origin
}

func buildRedirectRule(origin, internal netutil.Key) xtables.Rule {
	return xtables.Rulef("-d %s -p %s -m %[2]s --dport %d -j DNAT --to-destination %s",
		toHostPrefix(origin.Addr), strings.ToLower(origin.Protocol.String()), origin.Port, netip.AddrPortFrom(internal.Addr, internal.Port))
}

func toHostPrefix(addr netip.Addr) netip.Prefix { return netip.PrefixFrom(addr, addr.BitLen()) }

func parseRedirectRule(rule xtables.Rule) (origin, internal netutil.Key, ok bool) {
	var from, protocol, to string
	_, err := fmt.Sscanf(string(rule), "-d %s -p %s -m %s --dport %d -j DNAT --to-destination %s", &from, &protocol, &protocol, &origin.Port, &to)
	prefix, fromErr := netip.ParsePrefix(from)
	target, toErr := netip.ParseAddrPort(to)
	origin.Addr = prefix.Addr()
	origin.Protocol = map[string]netutil.Protocol{"tcp": netutil.TCP, "udp": netutil.UDP, "sctp": netutil.SCTP}[protocol]
	internal = netutil.Key{Addr: target.Addr(), Port: target.Port(), Protocol: origin.Protocol}
	return origin, internal, errors.Join(err, fromErr, toErr) == nil && origin.Protocol != 0 && isInternalServer(internal) && rule == buildRedirectRule(origin, internal)
}

func (d *DataPlane) readInternalServers(ctx context.Context) (internalServers, error) {
	servers := internalServers{byOrigin: map[netutil.Key]netutil.Key{}, origins: map[netutil.Key]netutil.Key{}}
	for _, family := range d.desired.families {
		chains, err := d.getTool(family).Read(ctx, xtables.NAT, chainRedirects)
		if err != nil {
			return servers, err
		}
		for _, rule := range chains[chainRedirects].Rules {
			if origin, internal, ok := parseRedirectRule(rule); ok && !hasKey(servers.byOrigin, origin) && !hasKey(servers.origins, internal) {
				servers.set(origin, internal)
			} else {
				servers.needsRewrite[family] = true
			}
		}
	}
	return servers, nil
}

// needsInternalServer lets a frontend that has lost its endpoints keep its internal server, and with it its count of connections.
func (d *DataPlane) needsInternalServer(key netutil.Key) bool {
	f := d.desired.findPlainFrontend(key)
	if f == nil {
		return false
	}
	inside := f.Actions[model.FromNode]
	return !inside.Equal(f.Actions[model.FromOutside]) || inside.Verdict == model.Reject && hasKey(d.actual.internalServers.byOrigin, key)
}

// redirectEdits are the rules to add and to delete in each family.
type redirectEdits [netutil.NumFamilies]model.Delta[xtables.Rule]

// assignInternalServers gives the dirty servers their internal servers or takes them away, and marks those dirty too.
func (d *DataPlane) assignInternalServers(dirty keySet) (edits redirectEdits, err error) {
	servers := &d.actual.internalServers
	var affected []netutil.Key
	for key := range dirty {
		internal, exists := servers.byOrigin[key]
		rules := &edits[key.Family()]
		switch needed := key.Protocol != 0 && d.needsInternalServer(key); {
		case needed && !exists:
			internal, err = d.allocateInternalServer(key)
			if err != nil {
				return edits, err
			}
			servers.set(key, internal)
			rules.Added = append(rules.Added, buildRedirectRule(key, internal))
		case exists && !needed:
			delete(servers.byOrigin, key)
			delete(servers.origins, internal)
			rules.Removed = append(rules.Removed, buildRedirectRule(key, internal))
		case !exists:
			continue
		}
		affected = append(affected, internal)
	}
	for _, internal := range affected {
		dirty.add(internal)
	}
	return edits, nil
}

func (d *DataPlane) allocateInternalServer(origin netutil.Key) (netutil.Key, error) {
	servers := &d.actual.internalServers
	for range 1 << 16 {
		servers.lastPort++
		internal := netutil.Key{Addr: getReservedAddrs(origin.Family()).internal, Port: servers.lastPort, Protocol: origin.Protocol}
		if internal.Port != 0 && !hasKey(servers.origins, internal) && !hasKey(d.actual.servers, internal) {
			return internal, nil
		}
	}
	return netutil.Key{}, errors.New("more than 65,535 virtual servers of one family and protocol have a Local external traffic policy")
}

func (d *DataPlane) writeRedirects(ctx context.Context, edits redirectEdits) error {
	servers := &d.actual.internalServers
	var scripts [netutil.NumFamilies]xtables.Script
	for _, family := range d.desired.families {
		nat, rules := scripts[family].Table(xtables.NAT), edits[family]
		if servers.needsRewrite[family] {
			nat.Write(chainRedirects)
			servers.needsRewrite[family], rules = false, model.Delta[xtables.Rule]{Added: servers.buildRules(family)}
		}
		for _, rule := range rules.Added {
			nat.Append(chainRedirects, rule)
		}
		for _, rule := range rules.Removed {
			nat.Delete(chainRedirects, rule)
		}
	}
	return d.commitScripts(ctx, &scripts)
}

func (servers *internalServers) buildRules(family netutil.IPFamily) (buildRules []xtables.Rule) {
	for origin, internal := range servers.byOrigin {
		if origin.Family() == family {
			buildRules = append(buildRules, buildRedirectRule(origin, internal))
		}
	}
	return buildRules
}
