package dataplane

import (
	"context"
	"net/netip"

	"sluice/internal/model"
	"sluice/internal/netutil"
)

// Inspector is what operators can ask of a mode's data plane.
type Inspector interface {
	// Verify reads the kernel back, and describes in a line each how it differs from
	// the plan, which is the one that the data plane has. It changes nothing.
	// Like VerifyFrontend it is called between the data plane's other methods.
	Verify(ctx context.Context, p *model.Plan) (differences []string, err error)

	// VerifyFrontend is Verify for one of the plan's frontends, at a cost that does not grow with the plan.
	VerifyFrontend(ctx context.Context, f *model.Frontend) (differences []string, err error)

	// ReadCounters reads the counters. Calls come one at a time, but from another
	// goroutine than the data plane's other methods, and must not delay those.
	ReadCounters(ctx context.Context) (Counters, error)
}

// Counters is one reading of a data plane's counters.
type Counters struct {
	Counts []Count
	// Flows and FlowLimit describe the data plane's own flow table. Both are 0 if it relies on conntrack.
	Flows, FlowLimit int
}

// Count is a running total for a frontend, or for one of its backends. Each
// connection is in one Count only. A total may be left out while it is 0, and may
// start again from 0, but a change of backends must not lose what was counted.
type Count struct {
	Key         netutil.Key
	Backend     netip.AddrPort // zero where the data plane does not count by backend, and for rejections and drops
	Connections uint64         // new connections and UDP flows that were forwarded
	Rejections  uint64         // those that met the verdict Reject
	Drops       uint64         // first packets that met the verdict Drop, or were outside the source ranges; each retransmission counts
}
