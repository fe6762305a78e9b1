//go:build linux

package nftables

import (
	"errors"
	"net/netip"
	"syscall"
	"time"

	"sluice/internal/linux/nft"
	"sluice/internal/model"
	"sluice/internal/netutil"
)

// AffinityEntry binds a client of a Service port to a backend for the next Timeout.
type AffinityEntry struct {
	Client  netip.Addr
	Owner   model.PortName
	Backend netip.AddrPort
	Timeout time.Duration
}

// ImportAffinity adds entries, and then those of the affinity map in the table sourceTable, if that exists.
// A client's first entry is kept. It may be called before FullSync.
func (d *DataPlane) ImportAffinity(p *model.Plan, entries []AffinityEntry, sourceTable string) error {
	for _, family := range p.Families {
		getMap := func(table string) *nft.Set {
			return newRuleset(nft.TableOf(table, family), 0, p.LocalTraffic, d.options).affinity
		}
		var elements []nft.Element
		for _, e := range entries {
			if netutil.GetIPFamily(e.Client) == family {
				elements = append(elements, nft.Element{
					Key:   append(e.Client.AsSlice(), nft.Number(hashPortName(e.Owner))...),
					Value: nft.Number(nft.Hash(nft.AppendAddrPort(nil, e.Backend))), Timeout: e.Timeout,
				})
			}
		}
		err := d.conn.Entries(getMap(sourceTable), func(e nft.Entry) { elements = append(elements, e.Clone()) })
		if err != nil && !errors.Is(err, syscall.ENOENT) {
			return err
		}
		if err := d.addMissingElements(getMap(d.options.Table), elements); err != nil {
			return err
		}
	}
	return nil
}

func (d *DataPlane) addMissingElements(set *nft.Set, elements []nft.Element) error {
	if len(elements) == 0 {
		return nil
	}
	var tx nft.Tx
	tx.AddTable(set.Table)
	tx.AddSet(set)
	present := map[string]bool{}
	if err := errors.Join(d.conn.Commit(&tx), d.conn.Elements(set, func(key, _ []byte) { present[string(key)] = true })); err != nil {
		return err
	}
	err := writeInBatches(&d.conn, &tx, elements, func(tx *nft.Tx, e nft.Element) {
		// A timeout of 0 would be permanent.
		if !present[string(e.Key)] && e.Timeout >= time.Millisecond && len(present) < int(set.DynamicSize) {
			present[string(e.Key)] = true
			tx.AddElement(set, e)
		}
	})
	return errors.Join(err, d.conn.Commit(&tx))
}

// FindOrphans returns the UDP frontends that the table sourceTable has, if it exists, and p lacks.
func (d *DataPlane) FindOrphans(p *model.Plan, sourceTable string) ([]netutil.Key, error) {
	frontends := map[netutil.Key]struct{}{}
	for _, family := range p.Families {
		sets, err := d.conn.Sets(nft.TableOf(sourceTable, family))
		if err == nil {
			err = d.readUDPFrontends(sets, family, frontends)
		}
		if err != nil && !errors.Is(err, syscall.ENOENT) {
			return nil, err
		}
	}
	return p.FilterAbsent(frontends), nil
}
