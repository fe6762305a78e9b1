//go:build linux

// Package nft writes nftables rules over netlink. It keeps to what the nft
// program can print and read back, so that `nft list ruleset` stays usable.
package nft

import (
	"errors"
	"fmt"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"sluice/internal/linux/nfnetlink"
	"sluice/internal/netutil"
)

// Family is the family of a table.
type Family uint8

// The families that Sluice uses.
const (
	IP  Family = unix.NFPROTO_IPV4
	IP6 Family = unix.NFPROTO_IPV6
)

// Table names a table.
type Table struct {
	Family Family
	Name   string
}

// TableOf names the table of an IP family.
func TableOf(name string, family netutil.IPFamily) Table {
	return Table{Family: [...]Family{netutil.IPv4: IP, netutil.IPv6: IP6}[family], Name: name}
}

func (t Table) String() string {
	if t.Family == IP6 {
		return "ip6 " + t.Name
	}
	return "ip " + t.Name
}

// attrTable is the table's name in messages about every kind of object.
const attrTable = unix.NFTA_TABLE_NAME

func (t Table) attrs() nfnetlink.Attrs { return nfnetlink.Attrs{}.Text(attrTable, t.Name) }

func (t Table) message(command uint8, attrs nfnetlink.Attrs) nfnetlink.Message {
	return nfnetlink.Message{Subsystem: unix.NFNL_SUBSYS_NFTABLES, Command: command, Family: uint8(t.Family), Attrs: attrs}
}

func (t Table) owns(m nfnetlink.Message) bool {
	return m.Family == uint8(t.Family) && m.Attrs.Get(attrTable).AsText() == t.Name
}

// Conn is a connection to nftables, for one goroutine. The zero Conn is ready.
type Conn struct {
	socket      nfnetlink.Conn
	commitCount uint32
}

// Close closes the connection. It can be used again.
func (c *Conn) Close() error { return c.socket.Close() }

// Commit applies a transaction, all of it or none, and empties it.
func (c *Conn) Commit(tx *Tx) error {
	messages := tx.takeMessages()
	if err := c.socket.Batch(messages); err != nil {
		return fmt.Errorf("nftables transaction: %w", err)
	}
	if len(messages) > 0 {
		c.commitCount++
	}
	return nil
}

// CountForeignCommits returns a number that changes when another socket commits to any table.
// It also changes after a transaction of this Conn that had no effect.
func (c *Conn) CountForeignCommits() (uint32, error) {
	reply, err := c.socket.Fetch(nfnetlink.Message{Subsystem: unix.NFNL_SUBSYS_NFTABLES, Command: unix.NFT_MSG_GETGEN})
	if err != nil {
		return 0, fmt.Errorf("reading the nftables generation: %w", err)
	}
	return uint32(reply.Get(unix.NFTA_GEN_ID).AsUint()) - c.commitCount, nil
}

// DryRun has the kernel check a transaction and undo it. It empties the transaction.
func (c *Conn) DryRun(tx *Tx) error { return c.socket.DryRun(tx.takeMessages()) }

// dump visits the replies that are about a table. A missing table has none.
func (c *Conn) dump(t Table, command uint8, attrs nfnetlink.Attrs, visit func(nfnetlink.Attrs)) error {
	err := c.socket.Dump(t.message(command, attrs), func(m nfnetlink.Message) {
		if t.owns(m) {
			visit(m.Attrs)
		}
	})
	if err != nil && !errors.Is(err, syscall.ENOENT) {
		return fmt.Errorf("reading nftables table %s: %w", t, err)
	}
	return nil
}

// HasTable reports whether a table exists. On a kernel without nftables none does.
func (c *Conn) HasTable(t Table) (bool, error) {
	found := false
	err := c.dump(t, unix.NFT_MSG_GETTABLE, nil, func(nfnetlink.Attrs) { found = true })
	if lacksNFTables(err) {
		return false, nil
	}
	return found, err
}

// HasChain reports whether a chain exists.
func (c *Conn) HasChain(chain Chain) (bool, error) {
	_, err := c.socket.Fetch(chain.Table.message(unix.NFT_MSG_GETCHAIN, chain.attrs()))
	if errors.Is(err, syscall.ENOENT) {
		return false, nil
	}
	return err == nil, err
}

// DeleteTables deletes those of the tables that exist, together.
func (c *Conn) DeleteTables(tables ...Table) error {
	var tx Tx
	for _, t := range tables {
		found, err := c.HasTable(t)
		if err != nil {
			return err
		}
		if found {
			tx.DeleteTable(t)
		}
	}
	return c.Commit(&tx)
}

// ChainInfo describes a chain in the kernel.
type ChainInfo struct {
	Chain
	Hooked bool
}

// Chains lists a table's chains.
func (c *Conn) Chains(t Table) (chains []ChainInfo, err error) {
	err = c.dump(t, unix.NFT_MSG_GETCHAIN, t.attrs(), func(a nfnetlink.Attrs) {
		chains = append(chains, ChainInfo{Chain: Chain{t, a.Get(unix.NFTA_CHAIN_NAME).AsText()}, Hooked: a.Get(unix.NFTA_CHAIN_HOOK) != nil})
	})
	return chains, err
}

// Sets lists a table's named sets and maps. Of their types it knows only which hold verdicts.
func (c *Conn) Sets(t Table) (sets []*Set, err error) {
	err = c.dump(t, unix.NFT_MSG_GETSET, t.attrs(), func(a nfnetlink.Attrs) {
		if a.Get(unix.NFTA_SET_FLAGS).AsUint()&unix.NFT_SET_ANONYMOUS == 0 {
			sets = append(sets, &Set{
				Table:    t,
				Name:     a.Get(unix.NFTA_SET_NAME).AsText(),
				Verdicts: a.Get(unix.NFTA_SET_DATA_TYPE).AsUint() == unix.NFT_DATA_VERDICT,
			})
		}
	})
	return sets, err
}

// Elements visits each element of a set. The value is nil unless the set maps to data.
func (c *Conn) Elements(s *Set, visit func(key, value []byte)) error {
	return c.Entries(s, func(e Entry) { visit(e.Key(), e.value().Get(unix.NFTA_DATA_VALUE)) })
}

// Entries visits each element of a set. One that is added or deleted meanwhile may make it repeat or miss others.
func (c *Conn) Entries(s *Set, visit func(Entry)) error {
	return c.dump(s.Table, unix.NFT_MSG_GETSETELEM, s.attrs(), func(a nfnetlink.Attrs) { visitEntries(a, visit) })
}

func visitEntries(message nfnetlink.Attrs, visit func(Entry)) {
	for _, element := range message.Get(unix.NFTA_SET_ELEM_LIST_ELEMENTS).All() {
		visit(Entry{element})
	}
}

// Entry is an element as the kernel has it. It is valid only during its visit.
type Entry struct{ attrs nfnetlink.Attrs }

// Key is the element's key.
func (e Entry) Key() []byte { return e.attrs.Get(unix.NFTA_SET_ELEM_KEY).Get(unix.NFTA_DATA_VALUE) }

// KeyEnd is the end of the element's interval, or nil.
func (e Entry) KeyEnd() []byte { return e.attrs.Get(attrKeyEnd).Get(unix.NFTA_DATA_VALUE) }

func (e Entry) value() nfnetlink.Attrs { return e.attrs.Get(unix.NFTA_SET_ELEM_DATA) }

// Packets is the counter that Set.DynsetCount increments.
func (e Entry) Packets() uint64 {
	return e.attrs.Get(unix.NFTA_SET_ELEM_EXPR).Get(unix.NFTA_EXPR_DATA).Get(unix.NFTA_COUNTER_PACKETS).AsUint()
}

// Remaining is what is left of the element's timeout.
func (e Entry) Remaining() time.Duration {
	return time.Duration(e.attrs.Get(unix.NFTA_SET_ELEM_EXPIRATION).AsUint()) * time.Millisecond
}
