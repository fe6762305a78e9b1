package cli

import (
	"errors"
	"fmt"

	"github.com/spf13/cobra"

	"sluice/internal/admin"
	"sluice/internal/cli/terminal"
	"sluice/internal/config"
)

func newReadyCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "ready",
		Short: "Report whether the agent in this container is ready, for a readiness probe",
		Long: "Ask the agent what /readyz would. While two pods overlap, the health port belongs to\n" +
			"the old one, and only this command reaches the new one.\n\n" +
			"The exit status is 1 if the agent is not ready, and 2 if it is unreachable.",
		GroupID: queryGroupID,
		Args:    cobra.NoArgs,
	}
	socket := cmd.Flags().String(config.AdminSocketFlag, config.DefaultAdminSocket(), "The running agent's socket.")
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		err := admin.NewClient(*socket).CheckReady(cmd.Context())
		if errors.Is(err, admin.ErrNotReady) {
			_, _ = fmt.Fprintln(cmd.OutOrStdout(), terminal.Lines(err.Error())) // the exit status says it too
			return errReported
		} else if err == nil {
			_, err = fmt.Fprintln(cmd.OutOrStdout(), "ready")
		}
		return err
	}
	return cmd
}
