package cli

import (
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"sluice/internal/admin/api"
	"sluice/internal/cli/terminal"
	"sluice/internal/dataplane"
	"sluice/internal/english"
)

// maxListed is how many entries of a list the text shows.
const maxListed = 10

func newStatusCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "status",
		Short: "Show the mode, the source, the last change, and what is not served",
		Long: "Show the state of the agent that runs here.\n\n" +
			"The exit status is 1 if it cannot follow its source, find its Node or write to the kernel, or waits for another proxy,\n" +
			"and 2 if it is unreachable.",
		Example: "  kubectl -n kube-system exec kube-proxy-x7k2p -- sluice status\n  sluice status -o json",
		Args:    cobra.NoArgs,
	}
	q := newQueryCommand(cmd)
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		status, err := q.newClient().Status(cmd.Context())
		if err != nil {
			return err
		}
		return printResponse(q, status, status.IsHealthy(), printStatus)
	}
	return cmd
}

func printStatus(page *terminal.Page, s *api.Status) {
	t := terminal.Table{IsWide: page.IsWide}
	t.Add(terminal.Plain, "Agent", fmt.Sprintf("Sluice %s on node %s, started %s", s.Version, s.Node, formatTimeSince(s.Started)))
	t.Add(terminal.Plain, "Mode", fmt.Sprintf("%s, for %s: %s", s.Mode, strings.Join(s.Families, " and "), s.Reason))
	if s.FasterMode != "" {
		t.Add(terminal.Caution, "Note", s.FasterMode)
	}
	addProgress(&t, s)
	t.Add(terminal.Plain, "Services", fmt.Sprintf("%d served, with %s, %d of them without a backend", s.Services, english.FormatCount(s.Frontends, "frontend"), s.Rejecting))
	t.Add(terminal.Plain, "Endpoints", fmt.Sprintf("%d, %d of them ready", s.Endpoints, s.ReadyEndpoints))
	if f := s.Flows; f.Limit > 0 {
		t.Add(terminal.Plain, "Flows", fmt.Sprintf("%d of %d (%d%%) in the %s table", f.Used, f.Limit, 100*f.Used/f.Limit, f.Table))
	}
	addFlowCache(&t, s.FlowCache)
	for _, table := range s.Tables {
		if table.Full {
			t.Add(terminal.Bad, "Table full", fmt.Sprintf("%s, in %s, with %d of %d: %s", table.Name, table.DataPlane, table.Used, table.Limit, table.Effect))
		}
	}
	addList(&t, terminal.Caution, "Conflicts", s.Conflicts, func(conflict string) string { return conflict })
	formatWarning := func(r api.ServiceWarning) string { return r.Service + ": " + r.Reason }
	addList(&t, terminal.Plain, "Skipped", s.Skipped, formatWarning)
	if len(s.Notices) > 0 {
		addList(&t, terminal.Caution, "Warnings", s.Notices, formatWarning)
	}
	if s.FailoverFault != "" {
		t.Add(terminal.Bad, "Failover", "does not work: "+s.FailoverFault)
	}
	if len(s.Ejections) > 0 {
		addList(&t, terminal.Caution, "Ejected", s.Ejections, func(e api.Ejection) string {
			return fmt.Sprintf("%s from %s, retry in %s: %s",
				e.Backend, strings.Join(e.Services, ", "), max(time.Until(e.Trial), 0).Round(time.Second), e.Evidence)
		})
	}
	page.Table("", &t)
}

func addProgress(t *terminal.Table, s *api.Status) {
	if len(s.WaitingFor) > 0 {
		t.Add(terminal.Caution, "Waiting for", strings.Join(s.WaitingFor, ", ")+"; this process changes nothing until that has exited")
	}
	switch {
	case len(s.SourceFaults) > 0:
		if s.Ready {
			t.Add(terminal.Bad, "Source", s.Source+": failing; the last good state keeps serving, and is "+formatAge(s.Freshness)+" old")
		} else {
			t.Add(terminal.Bad, "Source", s.Source+": failing; not yet synced")
		}
		addList(t, terminal.Bad, "", s.SourceFaults, func(i api.ErrorStatus) string { return "since " + formatTimeSince(i.Time) + ": " + i.Message })
	case !s.Ready && len(s.Failures) == 0 && len(s.WaitingFor) == 0:
		t.Add(terminal.Caution, "Source", s.Source+": not yet synced")
	case s.DataAgeSeconds > 0:
		t.Add(terminal.Good, "Source", s.Source+": connected; the data is "+formatAge(s.Freshness)+" old")
	default:
		t.Add(terminal.Good, "Source", s.Source+": connected")
	}
	if last := s.LastChange; !last.Time.IsZero() {
		t.Add(terminal.Plain, "Last change", fmt.Sprintf("%s, to %s, with a latency of %.2f ms", formatTimeSince(last.Time), english.FormatCount(last.Frontends, "frontend"), 1000*last.LatencySeconds))
	}
	for _, plane := range slices.Sorted(maps.Keys(s.Failures)) {
		t.Add(terminal.Bad, "Write failed", fmt.Sprintf("%s, in %s: %s", formatTimeSince(s.Failures[plane].Time), plane, s.Failures[plane].Message))
	}
	for _, owner := range slices.Sorted(maps.Keys(s.CleanupFailures)) {
		t.Add(terminal.Bad, "Cleanup failed", fmt.Sprintf("%s, of %s: %s", formatTimeSince(s.CleanupFailures[owner].Time), owner, s.CleanupFailures[owner].Message))
	}
	if repair := s.LastRepair; repair.Message != "" {
		t.Add(terminal.Caution, "Last repair", formatTimeSince(repair.Time)+", in "+repair.Message)
	}
}

func addFlowCache(t *terminal.Table, cache *dataplane.FlowCacheStatus) {
	if cache == nil {
		return
	}
	packetCount := cache.Hits + cache.Misses
	t.Add(terminal.Plain, "Flow cache", fmt.Sprintf("hit rate %.1f%% (%d of %d packets), %d of %d entries, on %s",
		100*float64(cache.Hits)/float64(max(packetCount, 1)), cache.Hits, packetCount, cache.Entries, cache.Limit,
		english.FormatCount(cache.AcceleratedInterfaces, "interface")))
	addList(t, terminal.Caution, "Not accelerated", cache.UnacceleratedInterfaces, func(i dataplane.UnacceleratedInterface) string {
		return i.Name + ": " + i.Reason
	})
}

func addList[T any](t *terminal.Table, style terminal.Style, title string, items []T, describe func(T) string) {
	if len(items) == 0 {
		t.Add(terminal.Plain, title, "none")
	}
	shown := items
	if !t.IsWide {
		shown = items[:min(len(items), maxListed)]
	}
	for _, item := range shown {
		t.Add(style, title, describe(item))
		title = ""
	}
	if more := len(items) - len(shown); more > 0 {
		t.Add(style, "", fmt.Sprintf("and %d more; -o wide lists all", more))
	}
}
