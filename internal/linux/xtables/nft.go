//go:build linux

package xtables

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"golang.org/x/sys/unix"

	"sluice/internal/linux/nfnetlink"
)

// deleteBatchSize keeps a transaction within a default socket buffer, and lets others commit in between.
const deleteBatchSize = 1000

// Every nftables object names its table in attribute 1.
func (t Tool) nftRequest(command uint8, table Table) nfnetlink.Message {
	return nfnetlink.Message{
		Subsystem: unix.NFNL_SUBSYS_NFTABLES,
		Command:   command,
		Family:    [...]uint8{unix.NFPROTO_IPV4, unix.NFPROTO_IPV6}[t.Family],
		Attrs:     nfnetlink.Attrs{}.Text(unix.NFTA_TABLE_NAME, string(table)),
	}
}

func (t Tool) nftChainRequest(command uint8, table Table, attribute uint16, chain string) nfnetlink.Message {
	request := t.nftRequest(command, table)
	request.Attrs = request.Attrs.Text(attribute, chain)
	return request
}

// lacksNFTables reports whether an error is that of a kernel without nftables, or without netfilter's netlink.
func lacksNFTables(err error) bool {
	return errors.Is(err, unix.EINVAL) || errors.Is(err, unix.EOPNOTSUPP) ||
		errors.Is(err, unix.EPROTONOSUPPORT) || errors.Is(err, unix.EAFNOSUPPORT)
}

func ignoreNotFound(err error) error {
	if errors.Is(err, unix.ENOENT) || lacksNFTables(err) {
		return nil
	}
	return wrapPermissionError(err)
}

func (t Tool) nftGetTable(table Table) error {
	var conn nfnetlink.Conn
	defer conn.Close()
	_, err := conn.Fetch(t.nftRequest(unix.NFT_MSG_GETTABLE, table))
	return err
}

func (t Tool) nftHasTable(table Table) (bool, error) {
	err := t.nftGetTable(table)
	return err == nil, ignoreNotFound(err)
}

// nftGetUseCounts returns, for each named chain that exists, the number of its rules and of jumps to it.
func (t Tool) nftGetUseCounts(table Table, names []string) (map[string]uint64, error) {
	var conn nfnetlink.Conn
	defer conn.Close()
	uses := map[string]uint64{}
	for _, name := range names {
		chain, err := conn.Fetch(t.nftChainRequest(unix.NFT_MSG_GETCHAIN, table, unix.NFTA_CHAIN_NAME, name))
		if err == nil {
			uses[name] = chain.Get(unix.NFTA_CHAIN_USE).AsUint()
		} else if err = ignoreNotFound(err); err != nil {
			return nil, fmt.Errorf("%s: looking for chain %s: %w", t, name, err)
		}
	}
	return uses, nil
}

type nftChain struct {
	name   string
	isUsed bool // it has a rule, or a rule jumps to it
}

// nftListChains returns the user-defined chains that match, the oldest first.
//
// Any program's commit to any table interrupts a dump, so on a busy node a long one may never complete.
// It can then skip or repeat chains, so it is repeated until it is consistent or finds no further chain.
func (t Tool) nftListChains(conn *nfnetlink.Conn, table Table, match func(string) bool) (chains []nftChain, _ error) {
	const maxAttempts = 10
	seen := map[string]bool{}
	for attempt := 1; ; attempt++ {
		previousCount := len(chains)
		err := conn.Dump(t.nftRequest(unix.NFT_MSG_GETCHAIN, table), func(m nfnetlink.Message) {
			name := m.Attrs.Get(unix.NFTA_CHAIN_NAME).AsText()
			if m.Attrs.Get(unix.NFTA_CHAIN_TABLE).AsText() == string(table) && m.Attrs.Get(unix.NFTA_CHAIN_HOOK) == nil && match(name) && !seen[name] {
				seen[name], chains = true, append(chains, nftChain{name, m.Attrs.Get(unix.NFTA_CHAIN_USE).AsUint() > 0})
			}
		})
		switch {
		case !errors.Is(err, nfnetlink.ErrDumpInterrupted) || attempt == maxAttempts:
			return chains, ignoreNotFound(err)
		case attempt > 1 && len(chains) == previousCount:
			return chains, nil
		}
	}
}

// nftDeleteChains uses netlink, since the programs take minutes over tens of
// thousands of chains. The oldest chains go last: they are the ones with
// well-known names, by which an interrupted removal is found again.
func (t Tool) nftDeleteChains(ctx context.Context, table Table, match func(string) bool) error {
	var conn nfnetlink.Conn
	defer conn.Close()
	each := func(command uint8, attribute uint16, whenUsed bool) error {
		chains, err := t.nftListChains(&conn, table, match)
		if err != nil {
			return err
		}
		var names []string
		for _, chain := range chains {
			if chain.isUsed == whenUsed {
				names = append(names, chain.name)
			}
		}
		slices.Reverse(names)
		for chunk := range slices.Chunk(names, deleteBatchSize) {
			batch := make([]nfnetlink.Message, len(chunk))
			for i, name := range chunk {
				batch[i] = t.nftChainRequest(command, table, attribute, name)
			}
			if err := errors.Join(conn.Batch(batch), ctx.Err()); err != nil {
				return fmt.Errorf("%s: deleting chains of table %s: %w", t, table, err)
			}
		}
		return nil
	}
	if err := each(unix.NFT_MSG_DELRULE, unix.NFTA_RULE_CHAIN, true); err != nil {
		return err
	}
	return each(unix.NFT_MSG_DELCHAIN, unix.NFTA_CHAIN_NAME, false)
}
