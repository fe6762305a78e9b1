//go:build linux

package ipvs

import (
	"fmt"
	"net/netip"
	"slices"

	"sluice/internal/linux/ipset"
	"sluice/internal/model"
	"sluice/internal/netutil"
)

// setRole is what membership of a set means. Entries are added in this order and
// deleted in the reverse, so that no packet meets one without those that it depends on.
type setRole uint8

const (
	// Of virtual servers.
	closed       setRole = iota // it has no frontend, or is not complete yet
	owned                       // it is Sluice's; this record also counts rejections
	dropCounters                // it may drop; no verdict depends on this set
	allowedSources
	restricted
	masqueradePod
	masqueradeNode
	masqueradeOutside
	rejecting
	droppingInside
	droppingOutside
	redirected

	healthPorts
	serviceRanges
	localAddrs // an address that is local only so that IPVS sees its packets
	clusterIPs
	dedicatedAddrs // an address that has a dedicated frontend

	numRoles = iota
)

var roles = [numRoles]struct {
	name string
	kind ipset.Type
}{
	closed:            {"CLOSED", ipset.AddrPorts},
	owned:             {"SERVERS", ipset.AddrPorts},
	dropCounters:      {"DROP-COUNTERS", ipset.AddrPorts},
	allowedSources:    {"SOURCES", ipset.AddrPortNets},
	restricted:        {"RESTRICTED", ipset.AddrPorts},
	masqueradePod:     {"MASQ-POD", ipset.AddrPorts},
	masqueradeNode:    {"MASQ-NODE", ipset.AddrPorts},
	masqueradeOutside: {"MASQ-OUTSIDE", ipset.AddrPorts},
	rejecting:         {"REJECT", ipset.AddrPorts},
	droppingInside:    {"DROP-INSIDE", ipset.AddrPorts},
	droppingOutside:   {"DROP-OUTSIDE", ipset.AddrPorts},
	redirected:        {"DETOURED", ipset.AddrPorts},
	healthPorts:       {"HEALTH-PORTS", ipset.Ports},
	serviceRanges:     {"RANGES", ipset.Nets},
	localAddrs:        {"ADDRESSES", ipset.Addrs},
	clusterIPs:        {"CLUSTER-IPS", ipset.Addrs},
	dedicatedAddrs:    {"DEDICATED", ipset.Addrs},
}

func (r setRole) set(family netutil.IPFamily) ipset.Set {
	name := [...]string{"SLUICE-", "SLUICE-6-"}[family] + roles[r].name
	return ipset.Set{Name: name, Type: roles[r].kind, Family: family, Counters: r == owned || r == dropCounters}
}

func (d *DataPlane) createSets() error {
	for _, family := range d.desired.families {
		for r := range setRole(numRoles) {
			if err := d.sets.Create(r.set(family)); err != nil {
				return err
			}
		}
	}
	return d.sets.Create(versionSet)
}

// entry is a key's membership of a set.
type entry struct {
	role setRole
	net  netip.Prefix
}

// getDesiredEntries returns the entries that a key should have.
func (d *DataPlane) getDesiredEntries(key netutil.Key) (entries []entry) {
	add := func(r setRole, isNeeded bool) {
		if isNeeded {
			entries = append(entries, entry{role: r})
		}
	}
	switch {
	case isReservedServer(key): // its address says whose it is
	case key.Protocol != 0:
		f := d.desired.findPlainFrontend(key)
		add(closed, f == nil && hasKey(d.actual.servers, key))
		add(owned, f != nil || hasKey(d.actual.servers, key))
		add(redirected, hasKey(d.actual.internalServers.byOrigin, key))
		if f != nil {
			entries = appendActionEntries(entries, f)
		}
	case key.Port != 0:
		add(healthPorts, hasKey(d.desired.healthPorts, key.Port))
	case key.Addr.IsUnspecified():
		for prefix := range d.desired.serviceRanges {
			if netutil.GetIPFamily(prefix.Addr()) == key.Family() {
				entries = appendNet(entries, serviceRanges, prefix)
			}
		}
	default:
		isLocal := d.needsLocalRoute(key.Addr)
		add(localAddrs, isLocal)
		add(clusterIPs, isLocal && hasKey(d.desired.clusterIPs, key.Addr))
		add(dedicatedAddrs, hasKey(d.actual.dedicated.frontendsAt, key.Addr))
	}
	return entries
}

// appendActionEntries adds the entries for a frontend's verdicts, masquerading and source ranges.
func appendActionEntries(entries []entry, f *model.Frontend) []entry {
	pod, node, outside := f.Actions[model.FromPod], f.Actions[model.FromNode], f.Actions[model.FromOutside]
	for r, isNeeded := range [numRoles]bool{
		dropCounters:  f.HasSourceRanges || node.Verdict == model.Drop || outside.Verdict == model.Drop,
		restricted:    f.HasSourceRanges,
		masqueradePod: pod.Masquerade, masqueradeNode: node.Masquerade, masqueradeOutside: outside.Masquerade,
		rejecting: outside.Verdict == model.Reject, droppingInside: node.Verdict == model.Drop, droppingOutside: outside.Verdict == model.Drop,
	} {
		if isNeeded {
			entries = append(entries, entry{role: setRole(r)})
		}
	}
	for _, source := range f.SourceRanges {
		entries = appendNet(entries, allowedSources, source)
	}
	return entries
}

// appendNet writes a prefix of length 0, which no set can hold, as its halves.
func appendNet(entries []entry, r setRole, net netip.Prefix) []entry {
	if net.Bits() > 0 {
		return append(entries, entry{r, net.Masked()})
	}
	lower, upper := net.Masked().Addr(), net.Masked().Addr().AsSlice()
	upper[0] = 0x80
	addr, _ := netip.AddrFromSlice(upper)
	return append(entries, entry{r, netip.PrefixFrom(lower, 1)}, entry{r, netip.PrefixFrom(addr, 1)})
}

// subtract returns those of some entries that are not among the others.
func subtract[T comparable](some, others []T) (rest []T) {
	contains := func(member T) bool { return slices.Contains(others, member) }
	if len(others) > 16 {
		index := make(map[T]bool, len(others))
		for _, member := range others {
			index[member] = true
		}
		contains = func(member T) bool { return index[member] }
	}
	for _, member := range some {
		if !contains(member) {
			rest = append(rest, member)
		}
	}
	return rest
}

// setEdits are entries to add or to delete, by set.
type setEdits [numRoles][netutil.NumFamilies][]ipset.Entry

// record stores those of a key's entries whose roles are from first to last, and returns them.
func (e *setEdits) record(key netutil.Key, entries []entry, first, last setRole) []entry {
	entries = slices.DeleteFunc(entries, func(e entry) bool { return e.role < first || e.role > last })
	for _, entry := range entries {
		list := &e[entry.role][key.Family()]
		*list = append(*list, ipset.Entry{Key: key, Net: entry.net})
	}
	return entries
}

// addEntries adds what the keys lack in the sets from first to last.
func (d *DataPlane) addEntries(keys []netutil.Key, first, last setRole, closeNewServers bool) error {
	var additions setEdits
	for _, key := range keys {
		expected := d.getDesiredEntries(key)
		// At an address that is local already, the node's own daemons would answer until the server is there.
		if key.Protocol != 0 && len(expected) > 0 && !hasKey(d.actual.servers, key) && (closeNewServers || hasKey(d.actual.routes, key.Addr)) {
			expected = append(expected, entry{role: closed})
		}
		if added := additions.record(key, subtract(expected, d.actual.entries[key]), first, last); len(added) > 0 {
			d.actual.entries[key] = append(d.actual.entries[key], added...)
		}
	}
	for r, families := range additions {
		if err := d.writeEntries(setRole(r), families, d.sets.Add, +1); err != nil {
			return err
		}
	}
	return nil
}

// deleteEntries deletes what the keys should not have in the sets from first to last.
func (d *DataPlane) deleteEntries(keys []netutil.Key, first, last setRole) error {
	var deletions setEdits
	for _, key := range keys {
		actual := d.actual.entries[key]
		deleted := deletions.record(key, subtract(actual, d.getDesiredEntries(key)), first, last)
		if len(deleted) == len(actual) {
			delete(d.actual.entries, key)
		} else if len(deleted) > 0 {
			d.actual.entries[key] = subtract(actual, deleted)
		}
	}
	for r, families := range slices.Backward(deletions[:]) {
		if err := d.writeEntries(setRole(r), families, d.sets.Delete, -1); err != nil {
			return err
		}
	}
	return nil
}

func (d *DataPlane) writeEntries(r setRole, families [netutil.NumFamilies][]ipset.Entry, write func(ipset.Set, []ipset.Entry) error, sign int) error {
	for family, entries := range families {
		if len(entries) == 0 {
			continue
		}
		if err := d.setVersion.beginChange(&d.sets); err != nil {
			return err
		}
		d.actual.sizes[family][r] += sign * len(entries)
		if err := write(r.set(netutil.IPFamily(family)), entries); err != nil {
			return err
		}
	}
	return nil
}

func (d *DataPlane) checkSets() error {
	for _, family := range d.desired.families {
		for r, expected := range d.actual.sizes[family] {
			set := setRole(r).set(family)
			if size, known, err := d.sets.Len(set); err != nil {
				return err
			} else if known && size != expected {
				return fmt.Errorf("ipset %s has %d entries, not %d", set.Name, size, expected)
			}
		}
	}
	return nil
}
