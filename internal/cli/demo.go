package cli

import (
	"errors"
	"os/exec"

	"github.com/spf13/cobra"

	"sluice/internal/cli/demo"
)

func newDemoCommand() *cobra.Command {
	var mode string
	cmd := &cobra.Command{
		Use:   "demo",
		Short: "Watch Sluice balance, drain, roll out and fail over a Service, with no cluster",
		Long: "Builds a node with a few pods in throwaway namespaces, runs Sluice there on example\n" +
			"manifests, and sends it real requests. It changes nothing on this machine.\n" +
			"Where namespaces are unavailable, it relays between sockets on loopback.\n" +
			"The exit status is 1 if a request fails that should not.",
		Example: "  sluice demo\n  sluice demo --proxy-mode=nftables",
		Args:    cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			err := demo.Run(cmd.Context(), mode, cmd.OutOrStdout())
			// The demo runs in a second process, which prints its own errors.
			if exit, ok := errors.AsType[*exec.ExitError](err); ok && exit.Exited() {
				return errReported
			}
			return err
		},
	}
	cmd.Flags().StringVar(&mode, "proxy-mode", "", "The data plane to show. By default Sluice chooses.")
	return cmd
}
