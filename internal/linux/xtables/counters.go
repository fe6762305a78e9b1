//go:build linux

package xtables

import (
	"encoding/binary"
	"errors"
	"fmt"
	"unsafe"

	"golang.org/x/sys/unix"

	"sluice/internal/linux/nfnetlink"
)

// Counter is the number of packets that have matched a rule.
type Counter struct {
	Comment string // the rule's, if it has one
	Packets uint64
}

// Counters returns a counter for each rule of those named user-defined chains that exist. It starts no process.
func (t Tool) Counters(table Table, chains ...string) (counters []Counter, err error) {
	if len(chains) == 0 {
		return nil, nil
	}
	if t.Backend == NFT {
		counters, err = t.nftCounters(table, chains)
	} else {
		counters, err = t.legacyCounters(table, chains)
	}
	if err != nil {
		return nil, fmt.Errorf("%s: reading the counters of table %s: %w", t, table, err)
	}
	return counters, nil
}

// Names returns those of a table's user-defined chains that match. It starts no process.
func (t Tool) Names(table Table, match func(chain string) bool) (names []string, err error) {
	if t.Backend == Legacy {
		err = t.legacyWalk(table, func(chain string) {
			if match(chain) {
				names = append(names, chain)
			}
		}, func(legacyEntry) {})
		return names, err
	}
	var conn nfnetlink.Conn
	defer conn.Close()
	chains, err := t.nftListChains(&conn, table, match)
	for _, chain := range chains {
		names = append(names, chain.name)
	}
	return names, err
}

func (t Tool) nftCounters(table Table, chains []string) (counters []Counter, _ error) {
	var conn nfnetlink.Conn
	defer conn.Close()
	for _, chain := range chains {
		err := conn.Dump(t.nftChainRequest(unix.NFT_MSG_GETRULE, table, unix.NFTA_RULE_CHAIN, chain), func(m nfnetlink.Message) {
			counters = append(counters, parseNFTCounter(m.Attrs))
		})
		if err = ignoreNotFound(err); err != nil {
			return nil, err
		}
	}
	return counters, nil
}

func parseNFTCounter(rule nfnetlink.Attrs) (c Counter) {
	for _, expression := range rule.Get(unix.NFTA_RULE_EXPRESSIONS).All() {
		switch data := expression.Get(unix.NFTA_EXPR_DATA); expression.Get(unix.NFTA_EXPR_NAME).AsText() {
		case "counter":
			c.Packets = data.Get(unix.NFTA_COUNTER_PACKETS).AsUint()
		case "match":
			if data.Get(unix.NFTA_MATCH_NAME).AsText() == "comment" {
				c.Comment = data.Get(unix.NFTA_MATCH_INFO).AsText()
			}
		}
	}
	return c
}

func (t Tool) legacyCounters(table Table, chains []string) (counters []Counter, _ error) {
	requested, inRequested := make(map[string]bool, len(chains)), false
	for _, chain := range chains {
		requested[chain] = true
	}
	err := t.legacyWalk(table, func(chain string) {
		if inRequested {
			counters = counters[:len(counters)-1] // the return that ends every chain
		}
		inRequested = requested[chain]
	}, func(e legacyEntry) {
		if inRequested {
			counters = append(counters, Counter{e.comment(), e.packets})
		}
	})
	if inRequested {
		counters = counters[:len(counters)-1]
	}
	return counters, err
}

// The layout of the kernel's struct ipt_entry and ip6t_entry. Matches follow it, and then the target.
var entryLayouts = [...]struct{ offsets, counters, size int }{{88, 96, 112}, {140, 152, 168}}

const (
	extensionHeader = 32 // of a match or target: its size in 2 bytes, its name in 29, its revision
	entriesHeader   = 40 // struct ipt_get_entries
)

type legacyEntry struct {
	packets uint64
	matches []byte
}

func extensionName(extension []byte) string {
	return unix.ByteSliceToString(extension[2 : extensionHeader-1])
}

func (e legacyEntry) comment() string {
	for rest := e.matches; len(rest) > 0; rest = rest[binary.NativeEndian.Uint16(rest):] {
		if extensionName(rest) == "comment" {
			return unix.ByteSliceToString(rest[extensionHeader:])
		}
	}
	return ""
}

// legacyWalk visits a table's rules in order, and the start of each user-defined chain between them.
func (t Tool) legacyWalk(table Table, chain func(name string), rule func(legacyEntry)) error {
	entries, err := t.legacyGetEntries(table)
	for layout := entryLayouts[t.Family]; len(entries) > 0; {
		target, next := binary.NativeEndian.Uint16(entries[layout.offsets:]), binary.NativeEndian.Uint16(entries[layout.offsets+2:])
		switch {
		case extensionName(entries[target:]) != "ERROR":
			rule(legacyEntry{binary.NativeEndian.Uint64(entries[layout.counters:]), entries[layout.size:target]})
		case int(next) < len(entries): // the last one only ends the table
			chain(unix.ByteSliceToString(entries[target+extensionHeader:]))
		}
		entries = entries[next:]
	}
	return err
}

func (t Tool) legacyGetEntries(table Table) ([]byte, error) {
	for {
		info, err := t.legacyGetInfo(table)
		if info == nil {
			return nil, err
		}
		request := make([]byte, entriesHeader+info.size)
		binary.NativeEndian.PutUint32(request[copy(request, info.name[:]):], info.size)
		if err := t.legacyGetsockopt(soGetEntries, unsafe.Pointer(&request[0]), uintptr(len(request))); err == nil {
			return request[entriesHeader:], nil
		} else if !errors.Is(err, unix.EAGAIN) { // which says that the size has changed
			return nil, err
		}
	}
}
