//go:build linux

package ebpf

import (
	"fmt"
	"net/netip"
	"slices"

	"github.com/cilium/ebpf"

	"sluice/internal/dataplane/ebpf/bpf"
	"sluice/internal/linux/kernel"
	"sluice/internal/model"
	"sluice/internal/netutil"
)

type (
	serviceKey   = bpf.BPFServiceKey
	serviceValue = bpf.BPFServiceValue
)

const (
	// batchSize bounds the memory that a large change takes.
	batchSize = 2048
	// nodeAddrReserve is the number of entries that frontends leave free for the node's addresses.
	nodeAddrReserve = 4096
)

// serviceTable holds the frontends that the socket layer may translate. nftables
// serves whatever a lookup misses. A nil table stands for a layer that is off.
type serviceTable struct {
	entries    *ebpf.Map
	entryCount int
	omitted    map[netutil.Key]struct{} // frontends that did not fit

	// The pending batch. Updates are written first, in order.
	updatedKeys   []serviceKey
	updatedValues []serviceValue
	deletedKeys   []serviceKey
}

func encodeKey(addr netip.Addr, port uint16, index int) serviceKey {
	return serviceKey{Addr: bpf.EncodeAddr(addr), Port: kernel.SwapPort(port), Index: uint32(index)}
}

// encodeFrontend returns the values of f's entries by index, or nil if the socket layer must not translate f.
func encodeFrontend(f *model.Frontend) []serviceValue {
	// A pod may have its own route to any address other than a ClusterIP. Affinity needs a source address,
	// which a socket lacks before it connects. Failover moves connection attempts that are in progress.
	if f == nil || f.Protocol != netutil.TCP || f.Kind != model.ClusterIP || f.AffinityTimeout != 0 || f.Failover || f.HasSourceRanges {
		return nil
	}
	backends := f.Actions[model.FromNode].Backends
	if f.IsRange() || backends.NeedsSlots(f.Algorithm) { // the programs select equally and at random, by exact port
		return nil
	}
	header := serviceValue{BackendCount: uint32(len(backends))}
	// An unbound socket of the node selects the source address that masquerading would have given it.
	if f.Actions[model.FromNode].Masquerade {
		header.Flags |= bpf.BPFFrontendFlagFRONTEND_FROM_NODE
	}
	if !f.Actions[model.FromPod].Masquerade {
		header.Flags |= bpf.BPFFrontendFlagFRONTEND_FROM_POD
	}
	if outside := f.Actions[model.FromOutside]; !outside.Masquerade && slices.Equal(outside.Backends, backends) {
		header.Flags |= bpf.BPFFrontendFlagFRONTEND_FROM_OUTSIDE
	}
	if len(backends) == 0 {
		return nil
	}
	values := append(make([]serviceValue, 0, 1+len(backends)), header)
	for _, backend := range backends {
		values = append(values, serviceValue{Addr: bpf.EncodeAddr(backend.Addr()), Port: kernel.SwapPort(backend.Port())})
	}
	return values
}

// getStoredValues returns the values that the table has for f, which may be nil.
func (t *serviceTable) getStoredValues(f *model.Frontend) []serviceValue {
	if f != nil {
		if _, omitted := t.omitted[f.Key]; omitted {
			return nil
		}
	}
	return encodeFrontend(f)
}

func (t *serviceTable) clear() error {
	err := bpf.ReadMap(t.entries, func(key *serviceKey, _ *serviceValue) { t.deletedKeys = append(t.deletedKeys, *key) })
	if err != nil {
		return err
	}
	return t.flush()
}

func (t *serviceTable) apply(c *model.Change) error {
	if t == nil {
		return nil
	}
	for _, addr := range c.NodeAddrs.Added {
		t.updatedKeys, t.updatedValues = append(t.updatedKeys, encodeKey(addr, 0, 0)), append(t.updatedValues, serviceValue{})
	}
	for _, addr := range c.NodeAddrs.Removed {
		t.deletedKeys = append(t.deletedKeys, encodeKey(addr, 0, 0))
	}
	t.entryCount += len(c.NodeAddrs.Added) - len(c.NodeAddrs.Removed)
	for _, change := range c.Frontends {
		// Entries that are counted as free must be deleted before many others take their place.
		t.queueFrontend(change)
		if len(t.updatedKeys)+len(t.deletedKeys) >= batchSize {
			if err := t.flush(); err != nil {
				return err
			}
		}
	}
	return t.flush()
}

// queueFrontend queues the entries that differ. Index 0 is written after the backends that it counts, and deleted before them.
func (t *serviceTable) queueFrontend(change model.FrontendChange) {
	key, before, after := change.Key(), t.getStoredValues(change.Old), encodeFrontend(change.New)
	delete(t.omitted, key)
	if len(after) > len(before) && t.entryCount+len(after)-len(before) > int(t.entries.MaxEntries())-nodeAddrReserve {
		t.omitted[key], after = struct{}{}, nil
	}
	t.entryCount += len(after) - len(before)
	for index, value := range slices.Backward(after) {
		if index >= len(before) || before[index] != value {
			t.updatedKeys, t.updatedValues = append(t.updatedKeys, encodeKey(key.Addr, key.Port, index)), append(t.updatedValues, value)
		}
	}
	for index := len(after); index < len(before); index++ {
		t.deletedKeys = append(t.deletedKeys, encodeKey(key.Addr, key.Port, index))
	}
}

func (t *serviceTable) flush() (err error) {
	if len(t.updatedKeys) > 0 {
		_, err = t.entries.BatchUpdate(t.updatedKeys, t.updatedValues, nil)
	}
	if len(t.deletedKeys) > 0 && err == nil {
		_, err = t.entries.BatchDelete(t.deletedKeys, nil)
	}
	t.updatedKeys, t.updatedValues, t.deletedKeys = t.updatedKeys[:0], t.updatedValues[:0], nil
	if err != nil {
		return fmt.Errorf("writing the socket layer's table: %w", err)
	}
	return nil
}

func (t *serviceTable) verify(p *model.Plan) (differences []string, err error) {
	if t == nil {
		return nil, nil
	}
	actual := make(map[serviceKey]serviceValue, t.entryCount)
	if err := bpf.ReadMap(t.entries, func(key *serviceKey, value *serviceValue) { actual[*key] = *value }); err != nil {
		return nil, err
	}
	take := func(key serviceKey) (serviceValue, bool) {
		value, found := actual[key]
		delete(actual, key)
		return value, found
	}
	for _, change := range p.Frontends {
		differences = append(differences, t.compareFrontend(change.New, take)...)
	}
	for _, addr := range p.NodeAddrs.Added {
		if _, found := take(encodeKey(addr, 0, 0)); !found {
			differences = append(differences, fmt.Sprintf("node address %s is missing from the socket layer's table", addr))
		}
	}
	for key := range actual {
		differences = append(differences, fmt.Sprintf("the socket layer's table has an unexpected entry %d for %s",
			key.Index, bpf.DecodeAddrPort(key.Addr.Bytes, key.Port)))
	}
	return differences, nil
}

func (t *serviceTable) verifyFrontend(f *model.Frontend) []string {
	if t == nil {
		return nil
	}
	return t.compareFrontend(f, func(key serviceKey) (value serviceValue, found bool) {
		found = t.entries.Lookup(&key, &value) == nil
		return value, found
	})
}

func (t *serviceTable) compareFrontend(f *model.Frontend, lookup func(serviceKey) (serviceValue, bool)) (differences []string) {
	for index, expected := range t.getStoredValues(f) {
		if actual, found := lookup(encodeKey(f.Addr, f.Port, index)); !found || actual != expected {
			differences = append(differences, fmt.Sprintf("%s of %s: entry %d of the socket layer's table is missing or differs", f.Key, f.Owner, index))
		}
	}
	return differences
}
