package query

import (
	"sluice/internal/admin/api"
	"sluice/internal/model"
	"sluice/internal/planner"
)

// Summarize reads every Service.
func (q *Querier) Summarize() (api.Summary, error) {
	var c api.Summary
	views, err := q.listViews(api.Filter{})
	for _, v := range views {
		if v.Skipped != model.Served {
			c.Skipped = append(c.Skipped, api.ServiceWarning{Service: v.Name.String(), Reason: v.Skipped.String()})
			continue
		}
		ready, all := v.CountEndpoints()
		c.Services, c.ReadyEndpoints, c.Endpoints = c.Services+1, c.ReadyEndpoints+ready, c.Endpoints+all
		for _, warning := range v.Warnings {
			c.Notices = append(c.Notices, api.ServiceWarning{Service: v.Name.String(), Reason: warning.Message})
		}
		for _, claim := range v.Claims {
			countClaim(&c, claim)
		}
	}
	return c, err
}

func countClaim(c *api.Summary, claim planner.Claim) {
	switch {
	case claim.Winner == claim.Frontend:
		c.Frontends++
		if claim.Actions[model.FromNode].Verdict == model.Reject {
			c.Rejecting++
		}
	case claim.Winner.Owner != claim.Owner:
		c.Conflicts = append(c.Conflicts, planner.Conflict{Key: claim.Key, Winner: claim.Winner.Owner, Loser: claim.Owner}.String())
	}
}
