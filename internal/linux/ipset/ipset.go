//go:build linux

// Package ipset manages the kernel's IP sets, over netlink.
package ipset

import (
	"errors"
	"fmt"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"sluice/internal/linux/nfnetlink"
	"sluice/internal/netutil"
)

// From the kernel's ip_set.h.
const (
	protocolVersion = 6

	commandCreate  = 2
	commandDestroy = 3
	commandList    = 7
	commandAdd     = 9
	commandDelete  = 10
	commandTest    = 11
	commandType    = 13

	attrProtocol = 1
	attrName     = 2
	attrType     = 3
	attrRevision = 4
	attrFamily   = 5
	attrFlags    = 6 | unix.NLA_F_NET_BYTEORDER
	attrData     = 7
	attrEntries  = 8
	attrLine     = 9

	dataFlags    = 8 | unix.NLA_F_NET_BYTEORDER
	dataLimit    = 19 | unix.NLA_F_NET_BYTEORDER
	dataElements = 24

	listNames    = 1 << 1
	listHeader   = 1 << 2
	withCounters = 1 << 3

	errAbsentEntry = unix.Errno(4103)
)

const (
	// MaxName is the length of the longest name.
	MaxName = 31
	// ErrInUse is the error for a set that a rule refers to.
	ErrInUse = unix.Errno(4100)

	maxEntries = 1 << 24 // a limit only: the kernel grows a table as it fills
	chunkSize  = 500     // entries in a message, which must stay under 64 KiB
)

// Type says which parts an entry has.
type Type string

// The types.
const (
	Addrs        Type = "hash:ip"
	Nets         Type = "hash:net"
	Ports        Type = "bitmap:port"
	AddrPorts    Type = "hash:ip,port"
	AddrPortNets Type = "hash:ip,port,net"
)

// revisions are those of Linux 3.18, which every later kernel and ipset program knows.
var revisions = map[Type]uint8{Addrs: 4, Nets: 6, Ports: 3, AddrPorts: 5, AddrPortNets: 7}

// Set describes a set.
type Set struct {
	Name     string
	Type     Type
	Family   netutil.IPFamily
	Counters bool // each entry counts the packets that match it
}

// Conn is a persistent socket, for one goroutine. The zero Conn is ready.
type Conn struct{ conn nfnetlink.Conn }

// Close closes the socket.
func (c *Conn) Close() error { return c.conn.Close() }

func newRequest(command uint8, attrs nfnetlink.Attrs) nfnetlink.Message {
	return nfnetlink.Message{Subsystem: unix.NFNL_SUBSYS_IPSET, Command: command, Attrs: attrs.Uint8(attrProtocol, protocolVersion)}
}

func (s Set) encodeName() nfnetlink.Attrs { return nfnetlink.Attrs{}.Text(attrName, s.Name) }

func (s Set) appendType(attrs nfnetlink.Attrs) nfnetlink.Attrs {
	return attrs.Text(attrType, string(s.Type)).Uint8(attrFamily, [...]uint8{unix.NFPROTO_IPV4, unix.NFPROTO_IPV6}[s.Family])
}

func (s Set) wrapError(verb string, err error) error {
	if err != nil {
		return fmt.Errorf("%s ipset %s: %w", verb, s.Name, err)
	}
	return nil
}

// Supports returns an error unless the kernel has the set's type. It creates nothing.
func (c *Conn) Supports(s Set) error {
	if _, err := c.conn.Fetch(newRequest(commandType, s.appendType(nil))); err != nil {
		return fmt.Errorf("ipset type %s: %w", s.Type, err)
	}
	return nil
}

// Names lists all sets. A kernel without ipsets has none.
func (c *Conn) Names() (names []string, _ error) {
	err := c.conn.Dump(newRequest(commandList, nfnetlink.Attrs{}.Uint32(attrFlags, listNames)), func(m nfnetlink.Message) {
		names = append(names, m.Attrs.Get(attrName).AsText())
	})
	if errors.Is(err, unix.EINVAL) || errors.Is(err, unix.EPROTONOSUPPORT) {
		return nil, nil
	}
	return names, err
}

// Create makes a set, unless an equal one exists.
func (c *Conn) Create(s Set) error {
	data := nfnetlink.Attrs{}.Uint32(dataLimit, maxEntries)
	if s.Type == Ports {
		data = appendPort(appendPort(nil, entryPort, 0), entryLastPort, 1<<16-1)
	}
	if s.Counters {
		data = data.Uint32(dataFlags, withCounters)
	}
	return s.wrapError("creating", c.conn.Do(newRequest(commandCreate, s.appendType(s.encodeName()).Uint8(attrRevision, revisions[s.Type]).Nested(attrData, data))))
}

// Destroy removes a set, if it exists. It retries for a second, since nftables releases a deleted rule's sets in the background.
func (c *Conn) Destroy(s Set) (err error) {
	for range 20 {
		if err = c.conn.Do(newRequest(commandDestroy, s.encodeName())); !errors.Is(err, ErrInUse) {
			break
		}
		time.Sleep(50 * time.Millisecond)
	}
	if errors.Is(err, unix.ENOENT) {
		return nil
	}
	return s.wrapError("destroying", err)
}

// Add adds those of the entries that the set lacks.
func (c *Conn) Add(s Set, entries []Entry) error {
	return s.wrapError("adding to", c.editEntries(commandAdd, s, entries))
}

// Delete removes those of the entries that the set has.
func (c *Conn) Delete(s Set, entries []Entry) error {
	return s.wrapError("deleting from", c.editEntries(commandDelete, s, entries))
}

func (c *Conn) editEntries(command uint8, s Set, entries []Entry) error {
	for chunk := range slices.Chunk(entries, chunkSize) {
		attrs, start := s.encodeName().Uint32(attrLine, 0).Open(attrEntries)
		for _, e := range chunk {
			attrs = e.append(attrs, s.Type)
		}
		if err := c.conn.Do(newRequest(command, attrs.Close(start))); err != nil {
			return err
		}
	}
	return nil
}

// Has reports whether the set holds an entry.
func (c *Conn) Has(s Set, e Entry) (bool, error) {
	err := c.conn.Do(newRequest(commandTest, e.append(s.encodeName(), s.Type)))
	if errors.Is(err, errAbsentEntry) {
		return false, nil
	}
	return err == nil, s.wrapError("searching", err)
}

// Len returns the number of entries without reading them. Kernels before 4.14 do not tell it.
func (c *Conn) Len(s Set) (n int, known bool, _ error) {
	err := c.conn.Dump(newRequest(commandList, s.encodeName().Uint32(attrFlags, listHeader)), func(m nfnetlink.Message) {
		if count := m.Attrs.Get(attrData).Get(dataElements); count != nil {
			n, known = int(count.AsUint()), true
		}
	})
	return n, known, s.wrapError("reading", err)
}

// List calls visit with each entry, and with its count of packets if the set has counters.
func (c *Conn) List(s Set, visit func(e Entry, packets uint64)) error {
	return s.wrapError("reading", c.conn.Dump(newRequest(commandList, s.encodeName()), func(m nfnetlink.Message) {
		for _, data := range m.Attrs.Get(attrEntries).All() {
			visit(parseEntry(data, s))
		}
	}))
}
