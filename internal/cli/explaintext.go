package cli

import (
	"fmt"
	"reflect"
	"slices"
	"strings"

	"sluice/internal/admin/api"
	"sluice/internal/cli/terminal"
)

// maxEndpointRows is how many endpoints of one list the text shows, without -o wide.
const maxEndpointRows = 20

// maxComparedGroups bounds the search for an equal frontend. Those of one Service port are adjacent.
const maxComparedGroups = 16

func printExplanation(page *terminal.Page, e explainOutput) {
	defer printFreshness(page, e.Freshness)
	for _, finding := range e.Findings {
		style := terminal.Bold
		if finding.Cause.IsFault() {
			style = terminal.Bad
		}
		page.Line(style, finding.Summary)
		for _, reason := range finding.Reasons {
			page.Line(terminal.Plain, "  "+reason)
		}
	}
	for _, note := range e.Notes {
		if note != e.Findings[0].Summary {
			page.Line(terminal.Caution, note)
		}
	}
	if len(e.EndpointOf) > 0 {
		page.Line(terminal.Plain, "")
		printEndpoints(page, e.EndpointOf)
	}
	printer := frontendPrinter{page: page}
	for _, group := range groupEqualFrontends(e.Frontends) {
		page.Line(terminal.Plain, "")
		printer.printGroup(group)
	}
}

// groupEqualFrontends groups the frontends that treat connections alike.
func groupEqualFrontends(frontends []api.FrontendExplanation) (groups [][]api.FrontendExplanation) {
	for _, f := range frontends {
		recent := groups[max(len(groups)-maxComparedGroups, 0):]
		if i := slices.IndexFunc(recent, func(group []api.FrontendExplanation) bool {
			return reflect.DeepEqual(group[0].Kernel, f.Kernel) && slices.EqualFunc(listDistinct(group[0].Treatments), listDistinct(f.Treatments), isSameText)
		}); i >= 0 {
			recent[i] = append(recent[i], f)
		} else {
			groups = append(groups, []api.FrontendExplanation{f})
		}
	}
	return groups
}

func listDistinct(treatments []api.Treatment) []api.Treatment {
	return slices.CompactFunc(slices.Clone(treatments), func(a, b api.Treatment) bool { return slices.Equal(a.Sentences, b.Sentences) })
}

func isSameText(a, b api.Treatment) bool {
	return slices.Equal(a.Sentences, b.Sentences) && reflect.DeepEqual(a.Endpoints, b.Endpoints)
}

// frontendPrinter does not repeat the list of endpoints that it printed last.
type frontendPrinter struct {
	page          *terminal.Page
	lastEndpoints []api.Endpoint
}

func (p *frontendPrinter) printGroup(group []api.FrontendExplanation) {
	for _, f := range group {
		if f.Probe != "" {
			f.Match += fmt.Sprintf(" Probe: %s.", f.Probe)
		}
		p.page.Line(terminal.Bold, f.Match)
	}
	for _, treatment := range listDistinct(group[0].Treatments) {
		for _, sentence := range treatment.Sentences {
			p.page.Line(terminal.Plain, "  "+sentence)
		}
		p.printEndpoints(treatment.Endpoints)
	}
	switch kernel := group[0].Kernel; {
	case kernel.Agrees:
		p.page.Line(terminal.Plain, "  The kernel agrees.")
	case kernel.Unchecked != "":
		p.page.Line(terminal.Faint, "  The kernel was not read: "+kernel.Unchecked+".")
	default:
		p.page.Line(terminal.Bad, "  The kernel differs:")
		for _, difference := range kernel.Differences {
			p.page.Line(terminal.Bad, "    "+difference)
		}
	}
}

func (p *frontendPrinter) printEndpoints(endpoints []api.Endpoint) {
	if len(endpoints) == 0 {
		return
	}
	if reflect.DeepEqual(endpoints, p.lastEndpoints) {
		p.page.Line(terminal.Faint, "    The endpoints are the same as above.")
		return
	}
	p.lastEndpoints = endpoints
	shown := endpoints
	if len(endpoints) > maxEndpointRows && !p.page.IsWide {
		failing := slices.DeleteFunc(slices.Clone(endpoints), func(e api.Endpoint) bool { return !hasFailures(e) })
		shown = append(failing, slices.DeleteFunc(slices.Clone(endpoints), hasFailures)...)[:maxEndpointRows]
	}
	hasOwners := slices.ContainsFunc(shown, func(e api.Endpoint) bool { return describeOwner(e) != "" })
	var t terminal.Table
	for _, e := range shown {
		style, description := describeEndpoint(e)
		if hasOwners {
			t.Add(style, e.FormatAddress(), describeOwner(e), description)
		} else {
			t.Add(style, e.FormatAddress(), description)
		}
	}
	p.page.Table("    ", &t)
	if more := len(endpoints) - len(shown); more > 0 {
		p.page.Line(terminal.Faint, fmt.Sprintf("    and %d more; -o wide lists all", more))
	}
}

func hasFailures(e api.Endpoint) bool {
	return e.Probe.IsFailure() || e.Observed.Refused > 0 || e.Observed.Unanswered > 0
}

func describeOwner(e api.Endpoint) string {
	if e.Node == "" {
		return e.Pod
	}
	return strings.TrimSpace(e.Pod + " on " + e.Node)
}

func describeEndpoint(e api.Endpoint) (terminal.Style, string) {
	style, parts := terminal.Plain, []string{e.State + ", " + formatShare(e.Share)}
	if e.Local {
		parts[0] = e.State + ", on this node, " + formatShare(e.Share)
	}
	if e.LeftOut != "" {
		style, parts[0] = terminal.Faint, "left out: "+e.LeftOut
	}
	if e.Member != "" {
		parts = append(parts, "member "+e.Member)
	}
	if e.Probe != "" {
		parts = append(parts, "probe: "+string(e.Probe))
	}
	var counts []string
	for i, count := range []int{e.Observed.Refused, e.Observed.Unanswered, e.Observed.Answered} {
		if count > 0 {
			counts = append(counts, fmt.Sprint(count, " ", [...]string{"refused", "unanswered", "answered"}[i]))
		}
	}
	if len(counts) > 0 {
		parts = append(parts, "conntrack: "+strings.Join(counts, ", "))
	}
	if hasFailures(e) {
		style = terminal.Bad
	}
	return style, strings.Join(parts, "; ")
}

// formatShare writes a fraction as a percentage with three significant digits.
func formatShare(share float64) string { return fmt.Sprintf("%.3g%%", 100*share) }
