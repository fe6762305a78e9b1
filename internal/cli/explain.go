package cli

import (
	"errors"
	"fmt"
	"net/netip"
	"time"

	"github.com/spf13/cobra"

	"sluice/internal/admin/api"
	"sluice/internal/admin/query"
)

func newExplainCommand() *cobra.Command {
	var request api.ExplainRequest
	var probes bool
	cmd := &cobra.Command{
		Use:   "explain SERVICE[:PORT] | IP[:PORT[/PROTOCOL]]",
		Short: "Explain how a connection is handled, and why it fails",
		Long: "Give a verdict on new connections to a Service, and then show which frontend they match, which backends\n" +
			"they can use, why the other endpoints are left out, and whether the kernel agrees.\n\n" +
			serviceNameHelp + " PORT is a name or a number.\n" +
			"IP is a frontend's, or a pod's, for which the Services that lead there are listed.\n\n" +
			"The exit status is 1 if the target has no frontend or the kernel differs, and with --probe for any fault.\n" +
			"It is 2 if the query fails.",
		Example: "  sluice explain web -n shop --probe\n  sluice explain web.shop.svc.cluster.local:80\n  sluice explain 10.96.0.10:53/udp --from 10.244.1.7\n" +
			"  helm template shop ./chart | sluice explain web --manifests -",
		Args: cobra.ExactArgs(1),
	}
	q := newQueryCommand(cmd)
	q.allowNamespace()
	q.allowManifests()
	cmd.Flags().Func("from", "The client's `IP`. Without it, every class of client is explained.", func(text string) error {
		from, err := netip.ParseAddr(text)
		if err != nil {
			return fmt.Errorf("%q is not an IP address", text)
		}
		request.From = from.Unmap().WithZone("")
		return nil
	})
	cmd.Flags().BoolVar(&probes, "probe", false, "Connect from this node to each backend and through each frontend. For UDP, send an empty datagram.")
	cmd.Flags().DurationVar(&request.ProbeTimeout, "probe-timeout", 2*time.Second, "How long the probes wait for a reply.")
	cmd.Flags().DurationVar(&request.Watch, "watch", 400*time.Millisecond, "How long to watch clients' connections for refusals and drops.")
	cmd.ValidArgsFunction = func(_ *cobra.Command, _ []string, prefix string) ([]cobra.Completion, cobra.ShellCompDirective) {
		return q.completeServices(prefix)
	}
	cmd.RunE = func(_ *cobra.Command, args []string) error {
		request.Target, request.Namespace = args[0], q.getNamespace()
		switch {
		case !probes:
			request.ProbeTimeout = 0
		case q.readsManifests():
			return errors.New("--probe requires an agent, and cannot be combined with --manifests")
		case request.ProbeTimeout == 0:
			return errors.New("--probe-timeout is 0, but must be positive")
		}
		return runExplain(q, request)
	}
	return cmd
}

func runExplain(q *queryCommand, request api.ExplainRequest) error {
	if err := query.ValidateRequest(request); err != nil {
		return err
	}
	source, err := q.openQuerier()
	if err != nil {
		return err
	}
	explanation, err := source.Explain(q.cmd.Context(), request)
	if err != nil {
		return err
	}
	freshness, err := q.getFreshness()
	if err != nil {
		return err
	}
	isHealthy := explanation.IsHealthy() && (request.ProbeTimeout == 0 || !explanation.Findings[0].Cause.IsFault())
	return printResponse(q, explainOutput{explanation, freshness}, isHealthy, printExplanation)
}

type explainOutput struct {
	*api.Explanation
	api.Freshness
}
