//go:build linux

package nftables

import (
	"encoding/binary"
	"net/netip"
	"slices"

	"sluice/internal/linux/nft"
	"sluice/internal/model"
)

// elementWriter writes the elements whose keys begin with one frontend's or group's.
type elementWriter struct {
	tx           *nft.Tx
	key          []byte // spare capacity saves an allocation for each element
	affinityRefs elementRefs
}

func (w elementWriter) writeID(set *nft.Set, before, after uint32, comment string) {
	if before != 0 {
		w.tx.DeleteElement(set, w.key)
	}
	if after != 0 {
		w.tx.AddElement(set, nft.Element{Key: w.key, Value: nft.Number(after), Comment: comment})
	}
}

func (w elementWriter) writeSources(set *nft.Set, before, after []netip.Prefix) {
	isMissing := func(sorted []netip.Prefix, prefix netip.Prefix) bool {
		_, found := slices.BinarySearchFunc(sorted, prefix, netip.Prefix.Compare)
		return !found
	}
	for _, prefix := range before {
		if isMissing(after, prefix) {
			w.tx.DeleteElement(set, appendRange(w.key, prefix))
		}
	}
	for _, prefix := range after {
		if isMissing(before, prefix) {
			w.tx.AddElement(set, nft.Element{Key: appendRange(w.key, prefix)})
		}
	}
}

func (w elementWriter) writeByIndex(set *nft.Set, before, after []model.Backend) {
	getBackend := func(backends []model.Backend, i int) netip.AddrPort {
		if i < len(backends) {
			return backends[i].AddrPort
		}
		return netip.AddrPort{}
	}
	for i := range max(len(before), len(after)) {
		w.writeBackend(set, uint32(i), getBackend(before, i), getBackend(after, i), nil)
	}
}

func (w elementWriter) writeByHash(set *nft.Set, before, after map[uint32]netip.AddrPort) {
	for hash, backend := range before {
		w.writeBackend(set, hash, backend, after[hash], w.affinityRefs)
	}
	for hash, backend := range after {
		if _, done := before[hash]; !done {
			w.writeBackend(set, hash, netip.AddrPort{}, backend, w.affinityRefs)
		}
	}
}

// writeBackend changes one element of a list. A zero backend stands for no element.
func (w elementWriter) writeBackend(set *nft.Set, index uint32, before, after netip.AddrPort, refs elementRefs) {
	if before == after {
		return
	}
	key := binary.NativeEndian.AppendUint32(w.key, index)
	if before.IsValid() && refs.add(set, key, -1) {
		w.tx.DeleteElement(set, key)
	}
	if after.IsValid() && refs.add(set, key, +1) {
		value := nft.AppendAddr(key[len(key):], after.Addr())
		if after.Port() != 0 {
			value = nft.AppendPort(value, after.Port())
		}
		w.tx.AddElement(set, nft.Element{Key: key, Value: value})
	}
}
