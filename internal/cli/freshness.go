package cli

import (
	"fmt"
	"time"

	"sluice/internal/admin/api"
	"sluice/internal/cli/terminal"
)

// getFreshness returns the zero value for a query of manifests, which were just read.
func (q *queryCommand) getFreshness() (api.Freshness, error) {
	if q.readsManifests() {
		return api.Freshness{}, nil
	}
	return q.newClient().GetFreshness(q.cmd.Context())
}

// reportFreshness writes to standard error, for a command whose output is a bare list.
// With JSON and YAML it does so only if the source is failing.
func (q *queryCommand) reportFreshness() {
	freshness, err := q.getFreshness()
	if err == nil && (q.isTextOutput() || len(freshness.SourceFaults) > 0) {
		page := terminal.NewPage(q.cmd.ErrOrStderr())
		printFreshness(page, freshness)
		_, _ = q.cmd.ErrOrStderr().Write(page.Bytes()) // there is nowhere to report a failure
	}
}

func printFreshness(page *terminal.Page, freshness api.Freshness) {
	if faults := freshness.SourceFaults; len(faults) > 0 {
		page.Line(terminal.Caution, fmt.Sprintf("The data is %s old, and the source is failing: %s", formatAge(freshness), faults[0].Message))
	} else if freshness.DataAgeSeconds > 0 {
		page.Line(terminal.Faint, fmt.Sprintf("The data is %s old.", formatAge(freshness)))
	}
}

func formatAge(freshness api.Freshness) string {
	return (time.Duration(freshness.DataAgeSeconds) * time.Second).String()
}
