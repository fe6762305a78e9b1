//go:build linux

package nftables

import (
	"context"
	"errors"
	"maps"
	"math/rand/v2"
	"slices"

	"sluice/internal/linux/nft"
	"sluice/internal/model"
	"sluice/internal/netutil"
)

// DetectDrift reports drift. The kernel announces other programs' changes, and in case a
// notification was missed, DetectDrift also reads the fixed chains and one sampled frontend.
func (d *DataPlane) DetectDrift(ctx context.Context) error {
	if d.watcher == nil {
		return errors.New("no plan has been written")
	}
	if err := d.watcher.Err(); err != nil {
		return err
	}
	for _, r := range d.rulesets {
		if err := d.checkSample(ctx, r); err != nil {
			return err
		}
	}
	return nil
}

// CollectGarbage renews any lease, clears the rollback flags and deletes the unused chains.
func (d *DataPlane) CollectGarbage(context.Context) error {
	var tx nft.Tx
	d.renewLeases(&tx)
	if err := d.conn.Commit(&tx); err != nil {
		return err
	}
	for _, r := range d.rulesets {
		if err := r.rollback.clear(&d.conn); err != nil {
			return err
		}
	}
	return d.pruneChains(0)
}

func (d *DataPlane) checkSample(ctx context.Context, r *ruleset) error {
	f := r.sample.selectRandom()
	if f == nil {
		var tx nft.Tx
		r.addBaseObjects(&tx)
		return d.conn.CheckPart(r.table, &tx)
	}
	return getFirstDifference(d.VerifyFrontend(ctx, f))
}

func getFirstDifference(differences []string, err error) error {
	if err == nil && len(differences) > 0 {
		return errors.New(differences[0])
	}
	return err
}

const (
	sampleSize = 16
	// maxSampledElements bounds the cost of reading a sampled frontend back.
	maxSampledElements = 128
)

// frontendSample holds the current version of a few frontends.
type frontendSample map[netutil.Key]*model.Frontend

func (s frontendSample) update(t model.FrontendChange) {
	delete(s, t.Key())
	if f := t.New; f != nil && len(s) < sampleSize &&
		countIndices(f.Actions[model.FromNode].Backends, f.Algorithm)+len(f.SourceRanges) <= maxSampledElements {
		s[f.Key] = f
	}
}

// selectRandom returns nil if the sample is empty.
func (s frontendSample) selectRandom() *model.Frontend {
	frontends := slices.Collect(maps.Values(s))
	if len(frontends) == 0 {
		return nil
	}
	return frontends[rand.IntN(len(frontends))]
}
