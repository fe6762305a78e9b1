//go:build linux

// Package nftobserver watches TCP for failover with an nftables table of its own. Every mode's
// packets pass netfilter, so one set of rules serves all. The kernel does the bookkeeping,
// and what is read from it is in proportion to the failures, not to the connections.
package nftobserver

import (
	"errors"
	"fmt"
	"net/netip"
	"time"

	"sluice/internal/failover"
	"sluice/internal/linux/nft"
	"sluice/internal/netutil"
)

const (
	tableName          = "sluice-failover"
	driftCheckInterval = 5 * time.Second
)

// Observer is a failover.TrafficObserver.
type Observer struct {
	bypassesConntrack bool
	tableSuffix       string
	conn              nft.Conn
	tables            map[netutil.IPFamily]*table
	installed         bool
	nextDriftCheck    time.Time
}

var _ failover.TrafficObserver = (*Observer)(nil)

// New does not modify the kernel. bypassesConntrack says that the data plane translates before conntrack
// sees a connection, so that conntrack has the backend but not the frontend. tableSuffix follows the name of its table.
func New(families []netutil.IPFamily, bypassesConntrack bool, tableSuffix string) *Observer {
	o := &Observer{bypassesConntrack: bypassesConntrack, tableSuffix: tableSuffix, tables: map[netutil.IPFamily]*table{}}
	for _, family := range families {
		o.tables[family] = newTable(tableName+tableSuffix, family)
	}
	return o
}

// ListUnanswered reads the unanswered SYNs.
func (o *Observer) ListUnanswered() (failover.LastSeen, error) {
	return o.readSet(func(t *table) *nft.Set { return t.unanswered }, failover.UnansweredRetention)
}

// ListAnswered reads the recent SYN-ACKs.
func (o *Observer) ListAnswered() (failover.LastSeen, error) {
	return o.readSet(func(t *table) *nft.Set { return t.answered }, failover.AnsweredRetention)
}

func (o *Observer) readSet(set func(*table) *nft.Set, timeout time.Duration) (seen failover.LastSeen, err error) {
	seen = failover.LastSeen{}
	for _, t := range o.tables {
		err = errors.Join(err, o.conn.Entries(set(t), func(e nft.Entry) {
			backend, rest := t.Family.CutAddrPort(e.Key())
			client, _ := netip.AddrFromSlice(rest)
			seen[failover.ClientBackendPair{Backend: backend, Client: client}] = time.Now().Add(e.Remaining() - timeout)
		}))
	}
	return seen, err
}

// SetRemoved queues the start or end of a removal for the next Sync.
func (o *Observer) SetRemoved(removed failover.RemovedBackend, isRemoved bool) {
	t, backend := o.tables[removed.Key.Family()], nft.AppendAddrPort(nil, removed.Backend)
	t.watched.updateRef(backend, isRemoved)
	t.removed.updateRef(nft.AppendAddrPort(backend, netip.AddrPortFrom(removed.Key.Addr, removed.Key.Port)), isRemoved)
	if o.bypassesConntrack {
		t.removed.updateRef(nft.AppendAddrPort(backend, removed.Backend), isRemoved)
	}
}

// SetEjected queues the start or end of an ejection for the next Sync.
func (o *Observer) SetEjected(backend netip.AddrPort, isEjected bool) {
	o.tables[netutil.GetIPFamily(backend.Addr())].watched.updateRef(nft.AppendAddrPort(nil, backend), isEjected)
}

// Sync writes the queued changes. It runs a full sync if the tables are missing or have drifted.
func (o *Observer) Sync() error {
	if now := time.Now(); o.installed && now.After(o.nextDriftCheck) {
		o.installed, o.nextDriftCheck = o.isFreeOfDrift(), now.Add(driftCheckInterval)
	}
	var tx nft.Tx
	for _, t := range o.tables {
		if !o.installed {
			tx.AddTable(t.Table)
			tx.DeleteTable(t.Table)
			t.addRuleset(&tx)
		}
		t.watched.writeElements(&tx, !o.installed)
		t.removed.writeElements(&tx, !o.installed)
	}
	err := o.conn.Commit(&tx)
	o.installed = err == nil
	if err != nil {
		return fmt.Errorf("it needs nftables (Linux 5.13 or later) and the NET_ADMIN capability: %w", err)
	}
	return nil
}

func (o *Observer) isFreeOfDrift() bool {
	for _, t := range o.tables {
		var tx nft.Tx
		t.addRuleset(&tx)
		if differences, err := o.conn.ComparePart(t.Table, &tx); err != nil || differences != nil {
			return false
		}
	}
	return true
}

// Stop deletes the tables, also an earlier process's.
func (o *Observer) Stop() error {
	o.installed = false
	return errors.Join(Remove(o.tableSuffix), o.conn.Close())
}

// Remove deletes the tables.
func Remove(tableSuffix string) error {
	name := tableName + tableSuffix
	var conn nft.Conn
	return errors.Join(conn.DeleteTables(nft.TableOf(name, netutil.IPv4), nft.TableOf(name, netutil.IPv6)), conn.Close())
}
