//go:build linux

// Package localhostnodeport makes connections from loopback addresses to NodePorts routable, so that the main
// data plane can translate them. The kernel routes such packets only with route_localnet, which exposes
// the node's loopback services to its neighbours. So these rules hide the loopback address from
// each route lookup and restore it afterwards. Conntrack and filters see the real addresses.
package localhostnodeport

import (
	"context"
	"errors"
	"net/netip"
	"slices"

	"sluice/internal/dataplane"
	"sluice/internal/linux/nft"
	"sluice/internal/model"
	"sluice/internal/netutil"
)

const tableName = "sluice-localhost"

// Options configures the data plane.
type Options struct {
	Families      [netutil.NumFamilies]bool
	MasqueradeBit uint8
	TableSuffix   string // follows the name of its table
}

func (o Options) getTable(family netutil.IPFamily) nft.Table {
	return nft.TableOf(tableName+o.TableSuffix, family)
}

// DataPlane keeps one nftables table for each family, or on a kernel without nftables turns route_localnet on.
type DataPlane struct {
	options   Options
	conn      nft.Conn
	rulesets  map[netutil.IPFamily]*ruleset
	fallback  *routeLocalnet // nil with nftables
	nodeAddrs map[netip.Addr]struct{}
}

// GetFeatures implements dataplane.DataPlane.
func (d *DataPlane) GetFeatures() dataplane.Features {
	return dataplane.Features{LocalhostFlows: d}
}

// CollectGarbage has nothing to do: each sync deletes what it makes obsolete.
func (d *DataPlane) CollectGarbage(context.Context) error { return nil }

// New returns the data plane.
func New(options Options) *DataPlane { return &DataPlane{options: options} }

// CheckPrerequisites is empty, since one of the two methods works wherever a main data plane does.
func (d *DataPlane) CheckPrerequisites(context.Context) []dataplane.Prerequisite { return nil }

// FullSync rewrites each table in one transaction. Established connections depend on no state of theirs.
func (d *DataPlane) FullSync(ctx context.Context, p *model.Plan) ([]netutil.Key, error) {
	d.rulesets, d.fallback, d.nodeAddrs = map[netutil.IPFamily]*ruleset{}, nil, map[netip.Addr]struct{}{}
	if !d.hasNFTables() {
		d.fallback = &routeLocalnet{}
		return nil, d.fallback.enable(ctx)
	}
	var tx nft.Tx
	for family := range netutil.IPFamily(netutil.NumFamilies) {
		if !d.options.Families[family] || !slices.Contains(p.Families, family) {
			if err := d.conn.DeleteTables(d.options.getTable(family)); err != nil {
				return nil, err
			}
			continue
		}
		r := newRuleset(family, d.options)
		d.rulesets[family] = r
		tx.ResetTable(r.table)
		r.addObjects(&tx)
	}
	return nil, d.commitChange(&tx, &p.Change)
}

func (d *DataPlane) hasNFTables() bool {
	var tx nft.Tx
	r := newRuleset(netutil.IPv4, d.options)
	tx.ResetTable(r.table)
	r.addObjects(&tx)
	return d.conn.DryRun(&tx) == nil
}

// PartialSync follows the NodePorts and the node's addresses.
func (d *DataPlane) PartialSync(_ context.Context, c *model.Change) error {
	return d.commitChange(new(nft.Tx), c)
}

func (d *DataPlane) commitChange(tx *nft.Tx, c *model.Change) error {
	for _, t := range c.Frontends {
		if r := d.rulesets[t.Key().Family()]; r != nil && t.Key().IsNodePort() {
			r.writeNodePort(tx, t)
		}
	}
	c.NodeAddrs.ApplyTo(d.nodeAddrs)
	for family, r := range d.rulesets {
		if _, isCurrent := d.nodeAddrs[r.substitute]; !isCurrent {
			r.setSubstitute(tx, d.selectNodeAddr(family))
		}
	}
	return d.conn.Commit(tx)
}

// selectNodeAddr returns the zero address if the node has none, and then no backend is reachable either.
func (d *DataPlane) selectNodeAddr(family netutil.IPFamily) (lowest netip.Addr) {
	for addr := range d.nodeAddrs {
		if netutil.GetIPFamily(addr) == family && addr.IsGlobalUnicast() && (!lowest.IsValid() || addr.Less(lowest)) {
			lowest = addr
		}
	}
	return lowest
}

// DetectDrift reads the chains back.
func (d *DataPlane) DetectDrift(ctx context.Context) error {
	if d.fallback != nil {
		return d.fallback.check(ctx)
	}
	for _, r := range d.rulesets {
		var tx nft.Tx
		r.addObjects(&tx)
		if err := d.conn.CheckPart(r.table, &tx); err != nil {
			return err
		}
	}
	return nil
}

// CountConnections returns how many connections have come to localhost NodePorts. Any goroutine may call it.
func (d *DataPlane) CountConnections() (count uint64) {
	var conn nft.Conn
	defer conn.Close()
	for family := range netutil.IPFamily(netutil.NumFamilies) {
		// A table that cannot be read has counted nothing.
		_ = conn.Entries(newRuleset(family, d.options).connections, func(e nft.Entry) { count += e.Packets() })
	}
	return count
}

// Remove deletes the state of both methods.
func (d *DataPlane) Remove(ctx context.Context) error {
	return errors.Join(d.conn.DeleteTables(d.options.getTable(netutil.IPv4), d.options.getTable(netutil.IPv6)), disableRouteLocalnet(ctx))
}

// Close closes the socket.
func (d *DataPlane) Close() error { return d.conn.Close() }
