//go:build linux

package nftables

import (
	"net/netip"
	"testing"

	"sluice/internal/linux/nft"
	"sluice/internal/model"
	"sluice/internal/netutil"
	"sluice/test/framework/sandbox"
)

// buildSharedPlan has one rule with frontendCount external IPs.
func buildSharedPlan(frontendCount, backendCount int) *model.Plan {
	p, first := &model.Plan{Families: []netutil.IPFamily{netutil.IPv4}}, newFrontend("198.51.0.1", backendCount)
	first.Kind = model.ExternalIP
	for addr := first.Addr; len(p.Frontends) < frontendCount; addr = addr.Next() {
		f := *first
		f.Addr = addr
		p.Frontends = append(p.Frontends, model.FrontendChange{New: &f})
	}
	return p
}

func TestAFlushDuringAFullSyncIsNeverMissed(t *testing.T) {
	sandbox.Isolated(t, func(t *testing.T) {
		d := New(Options{Table: TableName, OnDrift: func() {}})
		p := buildSharedPlan(20_000, 1)
		for range 10 {
			flushed := make(chan error)
			go func() {
				flushed <- flushWhenChainExists(nft.Chain{Table: nft.TableOf(TableName, netutil.IPv4), Name: chainForward + ".1"})
			}()
			_, err := d.FullSync(t.Context(), p)
			sandbox.RequireNoError(t, <-flushed)
			if err == nil && d.DetectDrift(t.Context()) == nil {
				t.Fatal("neither FullSync nor DetectDrift reported the flush")
			}
			sandbox.RequireNoError(t, d.Remove(t.Context()))
		}
	})
}

func flushWhenChainExists(chain nft.Chain) error {
	var conn nft.Conn
	defer conn.Close()
	for range 1_000_000 {
		if exists, err := conn.HasChain(chain); exists || err != nil {
			break
		}
	}
	var tx nft.Tx
	tx.FlushChain(chain)
	return conn.Commit(&tx)
}

func TestDetectDriftReadsTheKernel(t *testing.T) {
	sandbox.Isolated(t, func(t *testing.T) {
		d, p := New(Options{Table: TableName, OnDrift: func() {}}), buildSharedPlan(1, 2)
		for name, corrupt := range map[string]func(*nft.Tx, *ruleset){
			"chain":    func(tx *nft.Tx, r *ruleset) { tx.FlushChain(r.chain(chainTag)) },
			"elements": func(tx *nft.Tx, r *ruleset) { tx.FlushSet(r.shared.shards[0].inside.byIndex) },
		} {
			sandbox.Must(d.FullSync(t.Context(), p))
			sandbox.RequireNoError(t, d.DetectDrift(t.Context()))
			var tx nft.Tx
			corrupt(&tx, d.rulesets[netutil.IPv4])
			sandbox.RequireNoError(t, d.conn.Commit(&tx)) // the watcher ignores this socket
			if d.DetectDrift(t.Context()) == nil {
				t.Errorf("DetectDrift missed the flushed %s", name)
			}
		}
	})
}

func TestFrontendsOfOneRuleStoreItsBackendsOnce(t *testing.T) {
	sandbox.Isolated(t, func(t *testing.T) {
		const frontendCount = 50
		d, before, after := New(Options{Table: TableName}), buildSharedPlan(frontendCount, 3), buildSharedPlan(frontendCount, 4)
		sandbox.Must(d.FullSync(t.Context(), before))
		r := d.getRuleset(netip.IPv4Unspecified())
		// The first frontend changes alone, as in userspace mode, and then all others follow together.
		var change model.Change
		for i, frontendChange := range after.Frontends {
			change.Frontends = append(change.Frontends, model.FrontendChange{Old: before.Frontends[i].New, New: frontendChange.New})
		}
		for _, part := range [][]model.FrontendChange{change.Frontends[:1], change.Frontends[1:]} {
			sandbox.RequireNoError(t, d.PartialSync(t.Context(), &model.Change{Frontends: part}))
		}
		// All change together, which keeps their group.
		for i := range change.Frontends {
			change.Frontends[i] = model.FrontendChange{Old: after.Frontends[i].New, New: before.Frontends[i].New}
		}
		lastID := r.groups.lastID
		sandbox.RequireNoError(t, d.PartialSync(t.Context(), &change))
		backendCount := 0
		sandbox.RequireNoError(t, d.conn.Entries(r.shared.shards[0].inside.byIndex, func(nft.Entry) { backendCount++ }))
		if backendCount != 3 || r.groups.lastID != lastID {
			t.Errorf("got %d backends and %d new groups, expected 3 and 0", backendCount, r.groups.lastID-lastID)
		}
		if differences := sandbox.Must(d.Verify(t.Context(), before)); differences != nil {
			t.Error(differences)
		}
	})
}

func TestReadingAMissingTableCausesNoDrift(t *testing.T) {
	sandbox.Isolated(t, func(t *testing.T) {
		d, p := New(Options{Table: TableName, OnDrift: func() {}}), buildSharedPlan(1, 1)
		sandbox.Must(d.FullSync(t.Context(), p))
		before := sandbox.Must(d.conn.GetPortID())
		sandbox.Must(d.FindOrphans(p, "absent"))
		if after := sandbox.Must(d.conn.GetPortID()); after != before {
			t.Errorf("the port ID changed from %d to %d, so the watcher would report the data plane's own commits", before, after)
		}
	})
}
