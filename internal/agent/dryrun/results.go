package dryrun

import (
	"context"
	"fmt"
	"log/slog"
	"slices"
	"time"

	"sluice/internal/admin/api"
	"sluice/internal/linux/conntrack"
	"sluice/internal/model"
	"sluice/internal/netutil"
	"sluice/internal/planner"
)

// maxExamples is how many frontends each kind of difference names.
const maxExamples = 10

// results accumulates the outcomes since the first sync.
type results struct {
	since       time.Time
	counts      [numOutcomes]int64
	examples    [numOutcomes][]string
	exampleKeys [numOutcomes][]netutil.Key
	isSampled   bool
	fault       error
}

func (r *results) recordOutcome(result outcome, e *conntrack.Entry, f *model.Frontend) {
	r.counts[result]++
	key := getDestination(e)
	if result < firstDifference || len(r.examples[result]) == maxExamples || slices.Contains(r.exampleKeys[result], key) {
		return
	}
	example := describeEntry(e, f)
	r.examples[result], r.exampleKeys[result] = append(r.examples[result], example), append(r.exampleKeys[result], key)
	slog.Warn("A connection differs from the plan", "kind", outcomeTexts[result].name, "connection", example)
}

func describeEntry(e *conntrack.Entry, f *model.Frontend) string {
	text := fmt.Sprintf("%s from %s to %s", e.Protocol, e.Client.Addr(), e.Destination)
	if f != nil {
		text += fmt.Sprintf(" (%s)", f.Owner)
	}
	if isTranslated(e) {
		text += fmt.Sprint(", translated to ", e.ReplySource)
	}
	if isMasqueraded(e) {
		text += fmt.Sprint(", masqueraded as ", e.ReplyDestination.Addr())
	}
	return text
}

// CountConnections returns the number of connections with each outcome, by its name. Any goroutine may call it.
func (d *DataPlane) CountConnections() map[string]int64 {
	d.mu.Lock()
	defer d.mu.Unlock()
	counts := map[string]int64{}
	for result := agreed; result < numOutcomes; result++ {
		counts[outcomeTexts[result].name] = d.results.counts[result]
	}
	return counts
}

// BuildReport returns the results so far, with the documented differences that apply now. Any goroutine may call it.
func (d *DataPlane) BuildReport(ctx context.Context, readPlanner planner.Reader) (*api.Comparison, error) {
	known, err := d.listKnownDifferences(ctx, readPlanner)
	if err != nil {
		return nil, err
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	r := &d.results
	report := &api.Comparison{
		Mode: string(d.mode), Since: r.since, Agreed: r.counts[agreed], Inconclusive: r.counts[inconclusive], Sampled: r.isSampled,
		Differences: []api.DifferenceKind{}, KnownDifferences: known,
	}
	if r.fault != nil {
		report.Fault = r.fault.Error()
	}
	for result := firstDifference; result < numOutcomes; result++ {
		if text := outcomeTexts[result]; r.counts[result] > 0 {
			report.Differences = append(report.Differences, api.DifferenceKind{
				Kind: text.name, Description: text.description, Count: r.counts[result], Examples: slices.Clone(r.examples[result]),
			})
		}
	}
	return report, nil
}
