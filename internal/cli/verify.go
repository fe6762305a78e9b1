package cli

import (
	"fmt"

	"github.com/spf13/cobra"

	"sluice/internal/admin/api"
	"sluice/internal/cli/terminal"
	"sluice/internal/english"
)

func newVerifyCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "verify",
		Short: "Compare the kernel's whole state with the plan",
		Long: "Read back all that the data plane keeps in the kernel, and list each difference from the plan.\n" +
			"It changes nothing. Changes from the cluster wait while it reads.\n\n" +
			"The exit status is 1 if there is a difference, and 2 if the query fails.",
		Example: "  sluice verify\n  sluice verify -o json",
		Args:    cobra.NoArgs,
	}
	q := newQueryCommand(cmd)
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		v, err := q.newClient().Verify(cmd.Context())
		if err != nil {
			return err
		}
		freshness, err := q.getFreshness()
		if err != nil {
			return err
		}
		return printResponse(q, verifyOutput{v, freshness}, len(v.Differences) == 0, printVerification)
	}
	return cmd
}

type verifyOutput struct {
	*api.Verification
	api.Freshness
}

func printVerification(page *terminal.Page, v verifyOutput) {
	defer printFreshness(page, v.Freshness)
	for _, difference := range v.Differences {
		page.Line(terminal.Plain, difference)
	}
	if n := len(v.Differences); n > 0 {
		page.Line(terminal.Bad, fmt.Sprintf("The kernel and the plan have %s, in mode %s.", english.FormatCount(n, "difference"), v.Mode))
	} else {
		page.Line(terminal.Good, fmt.Sprintf("The kernel agrees with the plan: %s, in mode %s.", english.FormatCount(v.Frontends, "frontend"), v.Mode))
	}
	if repair := v.LastRepair; repair.Message != "" {
		page.Line(terminal.Caution, fmt.Sprintf("The last repair was %s, in %s.", formatTimeSince(repair.Time), repair.Message))
	}
}
