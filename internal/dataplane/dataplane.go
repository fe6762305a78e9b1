// Package dataplane defines the interface between the plan and the modes that implement it.
// A data plane holds no Service logic and imports no Kubernetes package.
package dataplane

import (
	"context"
	"errors"
	"fmt"

	"sluice/internal/model"
	"sluice/internal/netutil"
)

// DataPlane makes packets follow a plan. Creating one touches nothing, and its
// methods are called one at a time.
//
// Whenever a call changes a frontend, a new connection meets the old backends or
// the new ones, never none, and established connections go on.
type DataPlane interface {
	// GetFeatures returns the data plane's capabilities and optional parts. Any goroutine may call it.
	GetFeatures() Features

	// CheckPrerequisites probes the machine for what the data plane depends on. It leaves no trace.
	CheckPrerequisites(ctx context.Context) []Prerequisite

	// FullSync writes the complete plan. It trusts nothing that an earlier
	// process or a failed call left, but keeps affinity and live flows. It returns
	// the UDP frontends that it found in place and the plan lacks, so that their flows can be ended.
	FullSync(ctx context.Context, p *model.Plan) (orphans []netutil.Key, err error)

	// PartialSync makes a change, at a cost in proportion to it. After an error from any
	// method, no change comes until FullSync has succeeded.
	PartialSync(ctx context.Context, c *model.Change) error

	// DetectDrift returns an error if another program has modified what the data plane wrote.
	// It changes nothing. It is called every sync period, and its cost must not grow with the plan.
	DetectDrift(ctx context.Context) error

	// CollectGarbage deletes unused state and retries the operations whose failure did not
	// fail a sync. It is called after each DetectDrift that returned nil.
	CollectGarbage(ctx context.Context) error

	// Remove deletes all that any process stored for this data plane, and nothing
	// else. Where there is nothing, or the machine lacks the facility, it succeeds quickly.
	Remove(ctx context.Context) error

	// Close releases the process's own resources. The kernel goes on serving.
	Close() error
}

// Features declares what a data plane supports. An optional part is nil if the data plane lacks it.
type Features struct {
	Capabilities model.Capabilities
	// UsesConntrack means that flows to backends have conntrack entries, which the agent must delete once they are stale.
	UsesConntrack bool
	// TranslatesSockets means that some clients' packets are addressed to the backend, and so have no frontend in conntrack.
	TranslatesSockets bool
	// HasDelayedCounters means that a connection may appear in ReadCounters seconds after it began.
	HasDelayedCounters bool

	Inspector   Inspector // required of the data plane of a mode
	Drainer     Drainer
	Releaser    Releaser
	Tables      TableReporter
	FlowCache   FlowCache
	Connections ConnectionLister

	// The sources of kube-proxy's iptables metrics.
	Rules          RuleReporter
	ResetGuard     ResetGuard
	LocalhostFlows ConnectionCounter
}

// Drainer is a data plane whose Remove would cut established connections.
type Drainer interface {
	// Drain leaves new connections to the mode that serves now, and returns when
	// the old ones have ended, which may take hours. Remove follows it.
	Drain(ctx context.Context) error
}

// Releaser is a data plane whose Close waits for connections that the process itself carries.
type Releaser interface {
	// Release makes the last write to the kernel and frees all ports, so that a successor can start. Close follows it.
	Release() error
}

// Prerequisite is one thing that a data plane depends on.
type Prerequisite struct {
	Description string // such as "nftables in the kernel"
	Err         error  // why it is missing; nil if it is there
	Remediation string // what the operator can do about it
	// IPv6Only says that without it the data plane still serves IPv4.
	IPv6Only bool
	// Optional says that without it the data plane still serves everything.
	Optional bool
}

// JoinUnmet returns an error that names each unmet prerequisite of family, with its remediation, or nil.
func JoinUnmet(prerequisites []Prerequisite, family netutil.IPFamily) error {
	var missing []error
	for _, prerequisite := range prerequisites {
		if prerequisite.Err != nil && !prerequisite.Optional && (!prerequisite.IPv6Only || family == netutil.IPv6) {
			missing = append(missing, fmt.Errorf("needs %s: %w; %s", prerequisite.Description, prerequisite.Err, prerequisite.Remediation))
		}
	}
	return errors.Join(missing...)
}
