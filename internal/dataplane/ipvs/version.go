//go:build linux

package ipvs

import (
	"errors"
	"math/rand/v2"
	"net/netip"

	"sluice/internal/linux/ipset"
	"sluice/internal/netutil"
)

// versionSet has one random entry, which changes whenever another set does.
var versionSet = ipset.Set{Name: "SLUICE-VERSION", Type: ipset.AddrPorts}

var errOutdatedSets = errors.New("the ipsets were flushed or restored from an outdated snapshot: " + versionSet.Name + " differs")

// setVersion detects at constant cost that the ipsets were restored from a snapshot, even one with sets of the same sizes.
// The entry is absent while the other sets change, so no snapshot of an unfinished change has a valid one.
type setVersion struct{ entry *ipset.Entry }

// reset empties the set. A full sync calls it before it reads the other sets.
func (v *setVersion) reset(sets *ipset.Conn) error {
	v.entry = nil
	var found []ipset.Entry
	if err := sets.List(versionSet, func(e ipset.Entry, _ uint64) { found = append(found, e) }); err != nil {
		return err
	}
	return sets.Delete(versionSet, found)
}

// beginChange deletes the entry. It fails if that is gone already, so that a change cannot hide a restored snapshot.
func (v *setVersion) beginChange(sets *ipset.Conn) error {
	if v.entry == nil {
		return nil
	}
	if err := v.check(sets); err != nil {
		return err
	}
	entry := *v.entry
	v.entry = nil
	return sets.Delete(versionSet, []ipset.Entry{entry})
}

// endChange adds a new entry, unless the previous one is still valid.
func (v *setVersion) endChange(sets *ipset.Conn) error {
	if v.entry != nil {
		return nil
	}
	random := rand.Uint64()
	addr := netip.AddrFrom4([4]byte{240 | byte(random), byte(random >> 8), byte(random >> 16), byte(random >> 24)})
	v.entry = &ipset.Entry{Key: netutil.Key{Addr: addr, Port: uint16(random >> 32), Protocol: netutil.TCP}}
	return sets.Add(versionSet, []ipset.Entry{*v.entry})
}

func (v *setVersion) check(sets *ipset.Conn) error {
	if v.entry == nil {
		return errOutdatedSets
	}
	isPresent, presenceErr := sets.Has(versionSet, *v.entry)
	size, isKnown, sizeErr := sets.Len(versionSet)
	if err := errors.Join(presenceErr, sizeErr); err != nil || isPresent && (!isKnown || size == 1) {
		return err
	}
	return errOutdatedSets
}
