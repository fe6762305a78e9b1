package api

import (
	"cmp"
	"slices"
)

// Finding is one conclusion about a target.
type Finding struct {
	Cause   Cause    `json:"cause"`
	Summary string   `json:"summary"`          // one line
	Fields  []string `json:"fields,omitempty"` // of the Service, to check or edit
	Reasons []string `json:"reasons,omitempty"`
}

// Cause classifies a Finding.
type Cause string

// The causes.
const (
	CauseNoFrontend       Cause = "NoFrontend"
	CauseDrift            Cause = "Drift"
	CauseConflict         Cause = "Conflict"
	CauseSourceRanges     Cause = "SourceRanges"
	CauseNoEndpoints      Cause = "NoEndpoints"
	CausePortNotOffered   Cause = "PortNotOffered" // a named targetPort or a port name does not match
	CauseNoReadyEndpoints Cause = "NoReadyEndpoints"
	CauseAllRefuse        Cause = "AllBackendsRefuse" // a wrong numeric targetPort, or no backend listens
	CauseSomeRefuse       Cause = "BackendNotListening"
	CauseUnanswered       Cause = "Unanswered" // a drop on the way, or a dead backend
	CauseFrontendFails    Cause = "FrontendProbeFailed"
	CauseNoLocalEndpoints Cause = "NoLocalEndpoints"
	CauseEjected          Cause = "BackendEjected"
	CauseNoVerdict        Cause = "NoVerdict" // the node could not be queried
	CauseNoUDPReply       Cause = "NoUDPReply"
	CauseNotTested        Cause = "NotTested"
	CauseNone             Cause = "None"
)

// causesBySeverity lists the most severe first.
var causesBySeverity = []Cause{
	CauseNoFrontend, CauseDrift, CauseConflict, CauseSourceRanges, CauseNoEndpoints, CausePortNotOffered, CauseNoReadyEndpoints,
	CauseAllRefuse, CauseSomeRefuse, CauseUnanswered, CauseFrontendFails, CauseNoLocalEndpoints, CauseEjected, CauseNoVerdict,
	CauseNoUDPReply, CauseNotTested, CauseNone,
}

// Compare orders causes, the most severe first.
func (c Cause) Compare(other Cause) int {
	return cmp.Compare(slices.Index(causesBySeverity, c), slices.Index(causesBySeverity, other))
}

// IsFault reports whether some connections are known to fail. A UDP backend need not reply.
func (c Cause) IsFault() bool { return c.Compare(CauseNoUDPReply) < 0 }
