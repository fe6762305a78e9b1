package cli

import (
	"fmt"

	"github.com/spf13/cobra"

	"sluice/internal/cli/terminal"
	"sluice/internal/version"
)

func newVersionCommand() *cobra.Command {
	cmd := &cobra.Command{Use: "version", Short: "Print this program's version", Args: cobra.NoArgs}
	q := &queryCommand{cmd: cmd}
	q.addOutputFlag()
	cmd.RunE = func(*cobra.Command, []string) error {
		return printResponse(q, version.Get(), true, func(page *terminal.Page, info version.Info) {
			page.Line(terminal.Plain, "Sluice "+info.GitVersion)
			if page.IsWide {
				page.Line(terminal.Plain, fmt.Sprintf("Commit %s, built with %s for %s", info.GitCommit, info.GoVersion, info.Platform))
			}
		})
	}
	return cmd
}
