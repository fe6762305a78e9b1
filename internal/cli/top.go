package cli

import (
	"errors"
	"fmt"
	"os"
	"time"

	"github.com/spf13/cobra"

	"sluice/internal/admin/api"
	"sluice/internal/cli/terminal"
	"sluice/internal/cli/top"
)

const minInterval = 100 * time.Millisecond

func newTopCommand() *cobra.Command {
	var interval time.Duration
	var once bool
	var by string
	cmd := &cobra.Command{
		Use:   "top [SERVICE]",
		Short: "Watch new and failed connections for each Service, backend or client",
		Long: "Watch the Services that have had traffic on this node, the backends of one, or the clients.\n" +
			"Sluice rejects or drops a connection for which it has no backend. A backend refuses one, or leaves it unanswered.\n" +
			"Without a terminal, or with --once or -o, it measures one interval and prints that.\n\n" +
			serviceNameHelp + "\n\nThe exit status is 1 if no Service has that name, and 2 if the query fails.",
		Example: "  kubectl sluice top --node worker-1\n  sluice top web -n shop --once\n  sluice top web --by client\n  sluice top -o json",
		Args:    cobra.MaximumNArgs(1),
	}
	q := newQueryCommand(cmd)
	q.allowNamespace()
	cmd.Flags().DurationVar(&interval, "interval", time.Second, "The time between readings.")
	cmd.Flags().BoolVar(&once, "once", false, "Print one interval, and exit.")
	cmd.Flags().StringVar(&by, "by", "", "With client, show the clients of the Services.")
	cmd.ValidArgsFunction = func(_ *cobra.Command, _ []string, prefix string) ([]cobra.Completion, cobra.ShellCompDirective) {
		return q.completeServices(prefix)
	}
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		filter, err := q.parseFilter(args)
		switch {
		case err != nil:
			return err
		case interval < minInterval:
			return errors.New("--interval is below " + minInterval.String())
		case by != "" && by != string(api.ByClient):
			return fmt.Errorf("--by is %q, but can only be client; name a Service for its backends", by)
		}
		watch, selection := top.NewWatch(q.newClient(), interval), top.Selection{Filter: filter, ShowsClients: by != ""}
		if !once && q.outputFormat == "text" && terminal.IsTerminal(os.Stdin) && terminal.IsTerminal(os.Stdout) {
			return watch.Interact(cmd.Context(), selection, os.Stdin, os.Stdout)
		}
		sample, err := watch.ReadSample(cmd.Context(), selection, interval)
		if err != nil {
			return err
		}
		return printResponse(q, sample, true, top.Print)
	}
	return cmd
}
