package kubectlplugin

import (
	"cmp"
	"encoding/json"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"time"

	"k8s.io/apimachinery/pkg/util/duration"

	"sluice/internal/admin/api"
	"sluice/internal/cli/terminal"
)

// maxListedNodes is how many nodes are named under one verdict, without -o wide.
const maxListedNodes = 5

func printStatusTable(page *terminal.Page, results []nodeResult, isWide bool) {
	var t terminal.Table
	addRow := func(style terminal.Style, cells []string, pod, problem string) {
		if isWide {
			cells = append(cells, cmp.Or(pod, terminal.None))
		}
		t.Add(style, append(cells, problem)...)
	}
	titles := []string{"NODE", "STATUS", "MODE", "VERSION", "DATA AGE", "LAST DRIFT", "EJECTIONS", "SERVICES"}
	addRow(terminal.Bold, titles, "POD", "PROBLEM")
	for _, r := range results {
		var s api.Status
		if r.Error == "" && json.Unmarshal(r.Output, &s) != nil {
			r.Error = "the command's output is not a status"
		}
		if r.Error != "" {
			addRow(terminal.Bad, append([]string{r.Node, "Unknown"}, slices.Repeat([]string{terminal.None}, len(titles)-2)...), r.Pod, r.Error)
			continue
		}
		style, health, drift := terminal.Plain, "Healthy", terminal.None
		if !r.Healthy {
			style, health = terminal.Bad, "Unhealthy"
		}
		if !s.LastRepair.Time.IsZero() {
			drift = duration.HumanDuration(time.Since(s.LastRepair.Time)) + " ago"
		}
		age := duration.HumanDuration(time.Duration(s.DataAgeSeconds) * time.Second)
		addRow(style, []string{r.Node, health, s.Mode, s.Version, age, drift, strconv.Itoa(len(s.Ejections)), strconv.Itoa(s.Services)}, r.Pod, s.DescribeProblem())
	}
	page.Table("", &t)
}

// printVerdicts prints each distinct verdict once, with its nodes. Faults come first.
func printVerdicts(page *terminal.Page, results []nodeResult, isWide bool) {
	type group struct {
		api.Finding
		nodes []string
	}
	var groups []*group
	bySummary := map[string]*group{}
	for _, r := range results {
		finding := getVerdict(r)
		if bySummary[finding.Summary] == nil {
			bySummary[finding.Summary] = &group{Finding: finding}
			groups = append(groups, bySummary[finding.Summary])
		}
		bySummary[finding.Summary].nodes = append(bySummary[finding.Summary].nodes, r.Node)
	}
	slices.SortStableFunc(groups, func(a, b *group) int { return a.Cause.Compare(b.Cause) })
	for _, g := range groups {
		style := terminal.Bold
		if g.Cause.IsFault() {
			style = terminal.Bad
		}
		page.Line(style, g.Summary)
		names := strings.Join(g.nodes, ", ")
		if more := len(g.nodes) - maxListedNodes; more > 0 && !isWide {
			names = fmt.Sprintf("%s and %d more", strings.Join(g.nodes[:maxListedNodes], ", "), more)
		}
		page.Line(terminal.Plain, fmt.Sprintf("  On %d of %d nodes: %s", len(g.nodes), len(results), names))
	}
}

func getVerdict(r nodeResult) api.Finding {
	var e api.Explanation
	switch {
	case r.Error != "":
		return api.Finding{Cause: api.CauseNoVerdict, Summary: "No verdict: " + r.Error}
	case json.Unmarshal(r.Output, &e) != nil || len(e.Findings) == 0:
		return api.Finding{Cause: api.CauseNoVerdict, Summary: "No verdict: the agent's version gives none; use --node"}
	}
	return e.Findings[0]
}
