package api

import (
	"maps"
	"net/netip"
	"slices"
	"strings"
	"time"

	"sluice/internal/dataplane"
)

// Status is the state of a running agent.
type Status struct {
	Version    string    `json:"version"`
	Node       string    `json:"node"`
	Started    time.Time `json:"started"`
	Mode       string    `json:"mode"`
	Reason     string    `json:"reason"`               // for the mode
	FasterMode string    `json:"fasterMode,omitempty"` // advice, if the node could run one
	Families   []string  `json:"families"`

	Source string `json:"source"`
	Ready  bool   `json:"ready"` // the source has delivered its first lists
	Freshness

	Progress
	Flows     Flows                      `json:"flows,omitzero"`
	FlowCache *dataplane.FlowCacheStatus `json:"flowCache,omitempty"`
	Tables    []Table                    `json:"tables,omitempty"`
	Summary
	FailoverFault string     `json:"failoverFault,omitempty"`
	Ejections     []Ejection `json:"ejections,omitempty"`
}

// IsHealthy reports whether the agent follows its source, and the kernel has its plan.
func (s *Status) IsHealthy() bool { return s.DescribeProblem() == "" }

// DescribeProblem returns the first reason why the agent is unhealthy, or "".
func (s *Status) DescribeProblem() string {
	switch {
	case len(s.SourceFaults) > 0:
		return "the source is failing: " + s.SourceFaults[0].Message
	case len(s.Failures) > 0:
		return "a write failed in " + describeFirstFailure(s.Failures)
	case !s.Ready && len(s.WaitingFor) > 0:
		return "waiting for " + strings.Join(s.WaitingFor, ", ")
	case !s.Ready:
		return "not yet synced"
	case len(s.CleanupFailures) > 0:
		return "cleanup failed for " + describeFirstFailure(s.CleanupFailures)
	case s.FailoverFault != "":
		return "failover does not work: " + s.FailoverFault
	}
	return ""
}

func describeFirstFailure(failures map[string]ErrorStatus) string {
	name := slices.Min(slices.Collect(maps.Keys(failures)))
	return name + ": " + failures[name].Message
}

// Freshness says how old the objects behind a response are.
type Freshness struct {
	DataAgeSeconds float64       `json:"dataAgeSeconds"` // since the source last knew them to be current
	SourceFaults   []ErrorStatus `json:"sourceFaults,omitempty"`
}

// Table is the usage of one of a data plane's bounded tables.
type Table struct {
	DataPlane string `json:"dataplane"`
	Name      string `json:"name"`
	Used      int    `json:"used"`
	Limit     int    `json:"limit"`
	Full      bool   `json:"full"`   // now, or within the last sync period
	Effect    string `json:"effect"` // of being full
}

// Progress is the sync status of the data planes.
type Progress struct {
	LastChange Change                 `json:"lastChange,omitzero"`
	Failures   map[string]ErrorStatus `json:"failures,omitempty"` // by the data plane that lacks the plan now
	LastRepair ErrorStatus            `json:"lastRepair,omitzero"`

	WaitingFor      []string               `json:"waitingFor,omitempty"`      // live proxies, which keep this process from changing anything
	CleanupFailures map[string]ErrorStatus `json:"cleanupFailures,omitempty"` // by the proxy or mode whose rules remain
}

// Change is one write to the kernel.
type Change struct {
	Time           time.Time `json:"time"`
	LatencySeconds float64   `json:"latencySeconds"` // since the source received the update
	Frontends      int       `json:"frontends"`
}

// ErrorStatus is an error with its time.
type ErrorStatus struct {
	Time    time.Time `json:"time"`
	Message string    `json:"what"`
}

// Flows is the use of the table that holds connections.
type Flows struct {
	Table string `json:"table"`
	Used  int    `json:"used"`
	Limit int    `json:"limit"`
}

// Ejection is a backend that this node has taken out of some Services.
type Ejection struct {
	Backend  netip.AddrPort `json:"backend"`
	Services []string       `json:"services"`
	Since    time.Time      `json:"since"`
	Trial    time.Time      `json:"trial"` // when it gets real traffic again, at the latest
	Evidence string         `json:"evidence"`
}

// Summary counts the plan, and names what it does not serve.
type Summary struct {
	Services       int              `json:"services"` // without those that are skipped
	Frontends      int              `json:"frontends"`
	Rejecting      int              `json:"rejectingFrontends"`
	Endpoints      int              `json:"endpoints"`
	ReadyEndpoints int              `json:"readyEndpoints"`
	Conflicts      []string         `json:"conflicts,omitempty"`
	Skipped        []ServiceWarning `json:"skipped,omitempty"`
	Notices        []ServiceWarning `json:"notices,omitempty"`
}

// ServiceWarning is a warning about one Service.
type ServiceWarning struct {
	Service string `json:"service"`
	Reason  string `json:"reason"`
}

// Verification is the comparison of the whole kernel state with the plan.
type Verification struct {
	Mode        string   `json:"mode"`
	Frontends   int      `json:"frontends"`
	Differences []string `json:"differences"`
	// LastRepair describes the latest drift. Most drift is repaired before a verification can see it.
	LastRepair ErrorStatus `json:"lastRepair,omitzero"`
}
