package userspace

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"sluice/internal/dataplane"
	"sluice/internal/model"
)

// ambientPollInterval bounds how long clients can skip Istio's policy after ambient mode has arrived.
const ambientPollInterval = time.Second

func newAmbientPrerequisite() dataplane.Prerequisite {
	return dataplane.Prerequisite{Description: "a node without Istio's ambient mode", Err: checkAmbient(), Remediation: "use --proxy-mode=nftables, or set no mode"}
}

// pollAmbient requests a drift check while ambient mode is on the node. The kernel sends no notification of a new ipset.
func pollAmbient(ctx context.Context, requestDriftCheck func()) {
	period := time.NewTicker(ambientPollInterval)
	defer period.Stop()
	for {
		select {
		case <-ctx.Done():
			return
		case <-period.C:
			if checkAmbient() != nil {
				requestDriftCheck()
			}
		}
	}
}

// bypassRelay gives the kernel the real backends, so that Istio sees the clients. It always
// returns an error, which fails the health checks and makes the agent repeat it with the latest plan.
func (r *redirect) bypassRelay(ctx context.Context, p *model.Plan, cause error) error {
	direct := *p
	direct.Frontends = slices.DeleteFunc(slices.Clone(p.Frontends), func(t model.FrontendChange) bool { return !isRedirected(t.New) })
	orphans, err := r.kernel.FullSync(ctx, &direct)
	r.isSynced = false
	if err == nil {
		r.cleaner.OnChange(&direct.Change)
		r.cleaner.MarkDirty(orphans)
		r.cleaner.OnSyncSuccess(nil)
	}
	return errors.Join(fmt.Errorf("not relaying: %w; use another --proxy-mode", cause), err)
}
