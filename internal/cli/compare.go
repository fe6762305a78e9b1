package cli

import (
	"fmt"

	"github.com/spf13/cobra"

	"sluice/internal/admin/api"
	"sluice/internal/cli/terminal"
)

func newCompareCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "compare",
		Short: "Show how kube-proxy's connections differ from the plan of a dry run",
		Long: "Ask an agent that runs with --dry-run how many of the node's new connections agree with its plan,\n" +
			"how the others differ, and which documented differences from kube-proxy apply to this node.\n\n" +
			"The exit status is 1 if a connection differs or none can be compared, and 2 if the query fails.",
		Example: "  kubectl -n kube-system exec daemonset/sluice-dry-run -- sluice compare\n  sluice compare -o json",
		Args:    cobra.NoArgs,
	}
	q := newQueryCommand(cmd)
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		comparison, err := q.newClient().Compare(cmd.Context())
		if err != nil {
			return err
		}
		freshness, err := q.getFreshness()
		if err != nil {
			return err
		}
		return printResponse(q, compareOutput{comparison, freshness}, len(comparison.Differences) == 0 && comparison.Fault == "", printComparison)
	}
	return cmd
}

type compareOutput struct {
	*api.Comparison
	api.Freshness
}

func printComparison(page *terminal.Page, c compareOutput) {
	defer printFreshness(page, c.Freshness)
	t := terminal.Table{IsWide: page.IsWide}
	t.Add(terminal.Plain, "Dry run", fmt.Sprintf("of mode %s, started %s", c.Mode, formatTimeSince(c.Since)))
	switch counts := fmt.Sprintf("%d agree with the plan, %d differ", c.Agreed, c.CountDifferent()); {
	case len(c.Differences) > 0:
		t.Add(terminal.Bad, "Connections", counts)
	case c.Agreed == 0:
		t.Add(terminal.Caution, "Connections", counts+"; no new Service connection has been compared yet")
	default:
		t.Add(terminal.Good, "Connections", counts)
	}
	if c.Inconclusive > 0 {
		t.Add(terminal.Plain, "Inconclusive", fmt.Sprintf("%d, made just after a change that kube-proxy may not have applied", c.Inconclusive))
	}
	if c.Sampled {
		t.Add(terminal.Plain, "Sampled", "connections came too fast for all to be compared")
	}
	if c.Fault != "" {
		t.Add(terminal.Bad, "Not comparing", c.Fault)
	}
	for _, kind := range c.Differences {
		t.Add(terminal.Bad, kind.Kind, fmt.Sprint(kind.Count, " ", kind.Description))
		addList(&t, terminal.Plain, "", kind.Examples, indentItem)
	}
	page.Table("", &t)
	printKnownDifferences(page, c.KnownDifferences)
}

func printKnownDifferences(page *terminal.Page, differences []api.KnownDifference) {
	page.Line(terminal.Plain, "")
	page.Line(terminal.Plain, fmt.Sprintf("Documented differences that apply to this node: %d", len(differences)))
	t := terminal.Table{IsWide: page.IsWide}
	for _, difference := range differences {
		t.Add(terminal.Caution, difference.Name, difference.Description)
		if len(difference.Affected) > 0 {
			addList(&t, terminal.Plain, "", difference.Affected, indentItem)
		}
	}
	page.Table("  ", &t)
}

func indentItem(item string) string { return "  " + item }
