package cli

import (
	"errors"
	"io"
	"strings"

	"github.com/spf13/cobra"

	"sluice/internal/agent"
	"sluice/internal/cli/terminal"
	"sluice/internal/config"
	"sluice/internal/dataplane/inventory"
)

func newUninstallCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "uninstall",
		Short: "Remove what Sluice left in the kernel, and leave kube-proxy's rules",
		Long: "Remove what Sluice left in the kernel, in any mode, and list it. It is safe beside a running\n" +
			"kube-proxy, whose rules stay. --cleanup removes those too.",
		Args: cobra.NoArgs,
	}
	settings := config.AddFlags(cmd.Flags())
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		cfg, err := loadConfig(cmd, settings)
		if err != nil {
			return err
		}
		before, beforeErr := inventory.Read()
		err = agent.Uninstall(cmd.Context(), cfg)
		after, afterErr := inventory.Read()
		report := describeRemoval(before.ListRemoved(after), errors.Join(beforeErr, afterErr), err)
		_, printErr := io.WriteString(cmd.OutOrStdout(), terminal.Lines(report))
		return errors.Join(err, printErr)
	}
	return cmd
}

func describeRemoval(removed []string, inventoryErr, uninstallErr error) string {
	switch {
	case len(removed) > 0:
		return "Removed:\n  " + strings.Join(removed, "\n  ") + "\n"
	case uninstallErr != nil:
		return ""
	case inventoryErr != nil:
		return "Removed any state of Sluice's; it could not be listed on this machine.\n"
	}
	return "Found none of Sluice's tables, chains, ipsets, virtual servers or tc programs to remove.\n"
}
