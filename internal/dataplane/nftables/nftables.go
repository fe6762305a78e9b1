//go:build linux

// Package nftables is the default data plane. Services are elements of a few
// hash tables, and rules exist only for each distinct chain template, so a
// change edits elements and nothing else. docs/modes/nftables.md has the layout.
package nftables

import (
	"context"
	"errors"
	"net/netip"
	"sync/atomic"
	"time"

	"sluice/internal/dataplane"
	"sluice/internal/linux/nft"
	"sluice/internal/model"
	"sluice/internal/netutil"
)

// maxTransactionSize bounds the memory that a large change takes, here and in the
// kernel, and fits the socket buffer that a user namespace gets.
const maxTransactionSize = 128 << 10

// TableName is the name of the default data plane's table in each family.
const TableName = "sluice"

// Options configures the data plane.
type Options struct {
	Table         string // the name of its table in each family
	MasqueradeBit uint8
	// LocalhostNodePorts translates NodePorts on loopback addresses. Package localhostnodeport makes those connections routable.
	LocalhostNodePorts [netutil.NumFamilies]bool
	OnDrift            func() // called from another goroutine when DetectDrift has begun to fail
	// Lease, unless 0, runs the data plane beside the node's own proxy. Its rules come first for that long after each CollectGarbage.
	Lease time.Duration
}

// DataPlane keeps one nftables table for each family.
type DataPlane struct {
	options   Options
	conn      nft.Conn
	watcher   *nft.Watcher
	rulesets  map[netutil.IPFamily]*ruleset
	keyBuffer [64]byte // for encoding an element
	counters  atomic.Pointer[counterReader]
}

// GetFeatures implements dataplane.DataPlane.
func (d *DataPlane) GetFeatures() dataplane.Features {
	return dataplane.Features{Capabilities: dataplane.NFTablesCapabilities, UsesConntrack: true, Inspector: d, Tables: d}
}

// New returns the data plane.
func New(options Options) *DataPlane { return &DataPlane{options: options} }

func (d *DataPlane) getRuleset(addr netip.Addr) *ruleset {
	return d.rulesets[netutil.GetIPFamily(addr)]
}

// PartialSync edits elements. Each frontend changes in one transaction.
func (d *DataPlane) PartialSync(_ context.Context, c *model.Change) error {
	// A packet keeps the generation of rules that it began with, in which a new
	// chain is empty. So chains come one transaction before the elements that lead to them.
	if err := d.commitChains(c.Frontends); err != nil {
		return err
	}
	var tx nft.Tx
	groupUpdates, frontendChanges := d.splitGroupUpdates(c.Frontends)
	// A ClusterIP is known only while its frontends are: a reset would end a client's retries.
	if err := writeInBatches(&d.conn, &tx, c.ClusterIPs.Removed, d.removeClusterIP); err != nil {
		return err
	}
	if err := writeInBatches(&d.conn, &tx, groupUpdates, writeGroupUpdate); err != nil {
		return err
	}
	if err := writeInBatches(&d.conn, &tx, orderRangeRemovalsFirst(frontendChanges), d.writeFrontend); err != nil {
		return err
	}
	if err := writeInBatches(&d.conn, &tx, c.ClusterIPs.Added, d.addClusterIP); err != nil {
		return err
	}
	d.writeNodeAddresses(&tx, c)
	if err := d.conn.Commit(&tx); err != nil {
		return err
	}
	for _, t := range c.Frontends {
		d.getRuleset(t.Key().Addr).sample.update(t)
	}
	d.counters.Load().trackDeletions(c.Frontends)
	return d.pruneChains(maxIdleEntries)
}

func (d *DataPlane) commitChains(frontendChanges []model.FrontendChange) error {
	var tx nft.Tx
	sharedRules := map[*model.ForwardingRule]bool{}
	for _, t := range frontendChanges {
		if t.New == nil {
			continue
		}
		if isShared(t.New) {
			if sharedRules[t.New.ForwardingRule] {
				continue
			}
			sharedRules[t.New.ForwardingRule] = true
		}
		d.getRuleset(t.New.Addr).ensureChains(&tx, t.New)
	}
	return d.conn.Commit(&tx)
}

func (d *DataPlane) pruneChains(maxIdle int) error {
	for _, r := range d.rulesets {
		if err := errors.Join(r.templates.prune(&d.conn, maxIdle), r.timeouts.prune(&d.conn, maxIdle)); err != nil {
			return err
		}
	}
	return nil
}

// writeInBatches writes items, and commits between two of them whenever the transaction has grown large.
func writeInBatches[T any](conn *nft.Conn, tx *nft.Tx, items []T, write func(*nft.Tx, T)) error {
	for _, item := range items {
		write(tx, item)
		if tx.Size() < maxTransactionSize {
			continue
		}
		if err := conn.Commit(tx); err != nil {
			return err
		}
	}
	return nil
}

// Remove deletes the tables.
func (d *DataPlane) Remove(context.Context) error {
	return d.conn.DeleteTables(nft.TableOf(d.options.Table, netutil.IPv4), nft.TableOf(d.options.Table, netutil.IPv6))
}

// Close closes the sockets.
func (d *DataPlane) Close() error { return errors.Join(d.stopWatching(), d.conn.Close()) }

func (d *DataPlane) stopWatching() error {
	watcher := d.watcher
	d.watcher = nil
	if watcher == nil {
		return nil
	}
	return watcher.Close()
}
