package api

import "time"

// Comparison is what a dry run has found.
type Comparison struct {
	Mode  string    `json:"mode"`  // the one that Sluice would run
	Since time.Time `json:"since"` // when the first connection could be compared

	Agreed int64 `json:"agreed"`
	// Inconclusive counts the connections that differ from a frontend which had changed within the sync period.
	Inconclusive int64            `json:"inconclusive"`
	Differences  []DifferenceKind `json:"differences"`
	// Sampled means that connections came too fast for all to be compared.
	Sampled bool   `json:"sampled"`
	Fault   string `json:"fault,omitempty"` // why no connections are being compared

	KnownDifferences []KnownDifference `json:"knownDifferences"`
}

// DifferenceKind is one way in which connections differ from the plan.
type DifferenceKind struct {
	Kind        string   `json:"kind"`
	Description string   `json:"description"`
	Count       int64    `json:"count"`
	Examples    []string `json:"examples"` // the first connection to each of a few frontends
}

// KnownDifference is a documented difference from kube-proxy that applies to this node.
type KnownDifference struct {
	Name        string   `json:"name"`
	Description string   `json:"description"`
	Affected    []string `json:"affected,omitempty"` // the Services or rules, sorted
}

// CountDifferent counts the connections that differ from the plan.
func (c *Comparison) CountDifferent() (count int64) {
	for _, kind := range c.Differences {
		count += kind.Count
	}
	return count
}
