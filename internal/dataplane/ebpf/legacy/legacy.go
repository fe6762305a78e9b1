//go:build linux

// Package legacy takes over from the tc NAT that the ebpf mode of the first release left in the kernel (stored
// format 1). UDP flows and affinity entries move to conntrack and nftables. TCP connections end on the old programs.
package legacy

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"time"

	"sluice/internal/async"
	"sluice/internal/dataplane/ebpf/attach"
	"sluice/internal/dataplane/nftables"
	"sluice/internal/linux/conntrack"
	"sluice/internal/linux/nft"
	"sluice/internal/model"
	"sluice/internal/netutil"
)

const (
	tableName    = "sluice-ebpf"
	pinDirectory = "/sys/fs/bpf/sluice"

	maxPollInterval = 10 * time.Second
)

// Migrate calls rules.FullSync, and moves any legacy state to it. Drain must follow.
func Migrate(ctx context.Context, rules *nftables.DataPlane, p *model.Plan) (orphans []netutil.Key, err error) {
	s, err := openState()
	if err != nil {
		return nil, fmt.Errorf("reading the legacy tc NAT: %w", err)
	}
	defer s.close()
	importAffinity := func() error {
		entries, err := s.readAffinity(p)
		if err != nil {
			return err
		}
		return rules.ImportAffinity(p, entries, tableName)
	}
	// The first import precedes the new rules, and the second adds what the old programs recorded meanwhile.
	if err := importAffinity(); err != nil {
		return nil, err
	}
	orphans, err = rules.FullSync(ctx, p)
	if err != nil {
		return orphans, err
	}
	if err := errors.Join(migrateUDPFlows(s, p), importAffinity()); err != nil {
		return orphans, err
	}
	legacyOrphans, err := rules.FindOrphans(p, tableName)
	if err != nil {
		return orphans, err
	}
	return append(orphans, legacyOrphans...), errors.Join(s.expireLease(), deleteTables())
}

func migrateUDPFlows(s *state, p *model.Plan) error {
	originals, err := s.readUDPFlows()
	if len(originals) == 0 {
		return err
	}
	var editor conntrack.Editor
	defer editor.Close()
	for _, family := range p.Families {
		err = errors.Join(err, editor.AdoptUDPFlows(family, originals))
	}
	return err
}

// StopNewFlows makes the legacy programs leave new connections and all UDP to netfilter.
func StopNewFlows() error {
	s, err := openState()
	defer s.close()
	return errors.Join(err, s.expireLease())
}

// Drain stops new flows, waits until the legacy programs' TCP connections have ended, and removes the programs.
func Drain(ctx context.Context) error {
	s, err := openState()
	defer s.close()
	if err := errors.Join(err, s.expireLease(), deleteTables()); err != nil {
		return err
	}
	if s != nil {
		slog.Info("Keeping the previous release's tc programs until their connections have ended")
	}
	// The first interval also lets the replies to the last datagrams arrive.
	for backoff := async.NewPollBackoff(time.Second, maxPollInterval); s != nil; {
		if err := async.Sleep(ctx, backoff.NextDelay()); err != nil {
			return err
		}
		if connectionCount, err := s.countConnections(); err != nil {
			return err
		} else if connectionCount == 0 {
			break
		}
	}
	return Remove()
}

// Remove detaches the legacy programs, and deletes their pins and nftables tables.
func Remove() error {
	attached, err := attach.LegacyNAT.FindAttached()
	err = errors.Join(err, attach.DetachAll(attached), deleteTables())
	if _, statErr := os.Stat(pinDirectory); statErr == nil {
		err = errors.Join(err, os.RemoveAll(pinDirectory))
	}
	return err
}

func deleteTables() error {
	var conn nft.Conn
	return errors.Join(conn.DeleteTables(nft.TableOf(tableName, netutil.IPv4), nft.TableOf(tableName, netutil.IPv6)), conn.Close())
}
