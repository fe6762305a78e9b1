package cli

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/spf13/cobra"

	"sluice/internal/admin/api"
	"sluice/internal/cli/terminal"
	"sluice/internal/model"
)

// resourceAliases lists what get takes, each with its other spellings.
var resourceAliases = [][]string{
	{"services", "service", "svc"}, {"endpoints", "endpoint", "ep"}, {"connections", "connection", "conn"},
}

func newGetCommand() *cobra.Command {
	var connections api.ConnectionsRequest
	cmd := &cobra.Command{
		Use:   "get services|endpoints|connections [SERVICE]",
		Short: "List frontends, backends or open connections, as this node sees them",
		Long: "List Services with their frontends, with their endpoints, or their open connections on this node.\n\n" +
			serviceNameHelp + "\n\nThe exit status is 1 if no Service has that name, and 2 if the query fails.",
		Example: "  sluice get services -n kube-system -o wide\n  sluice get endpoints default/web -o yaml\n" +
			"  sluice get connections web -n shop --by client\n  sluice get services --manifests examples/web",
		Args: cobra.RangeArgs(1, 2),
	}
	q := newQueryCommand(cmd)
	q.allowNamespace()
	q.allowManifests()
	cmd.Flags().StringVar((*string)(&connections.By), "by", "", "Sum connections by client, backend or service.")
	cmd.Flags().IntVar(&connections.Limit, "limit", 500, "The most rows of connections to show.")
	cmd.ValidArgsFunction = func(_ *cobra.Command, args []string, prefix string) ([]cobra.Completion, cobra.ShellCompDirective) {
		if len(args) == 0 {
			return []cobra.Completion{"services", "endpoints", "connections"}, cobra.ShellCompDirectiveNoFileComp
		}
		return q.completeServices(prefix)
	}
	cmd.RunE = func(_ *cobra.Command, args []string) error {
		if resource, name, hasName := strings.Cut(args[0], "/"); hasName && len(args) == 1 { // kubectl's svc/NAME
			args = []string{resource, name}
		}
		index := slices.IndexFunc(resourceAliases, func(aliases []string) bool { return slices.Contains(aliases, args[0]) })
		if index < 0 {
			return fmt.Errorf("cannot get %q, only services, endpoints or connections", args[0])
		}
		filter, err := q.parseFilter(args[1:])
		switch resource := resourceAliases[index][0]; {
		case err != nil:
			return err
		case resource == "connections":
			connections.Filter = filter
			return runGetConnections(q, connections)
		case cmd.Flag("by").Changed || cmd.Flag("limit").Changed:
			return errors.New("--by and --limit apply only to connections")
		default:
			if err = runGet(q, resource, filter); err == nil || errors.Is(err, api.ErrNotFound) {
				q.reportFreshness()
			}
			return err
		}
	}
	return cmd
}

func runGet(q *queryCommand, resource string, filter api.Filter) error {
	source, err := q.openQuerier()
	if err != nil {
		return err
	}
	if resource == "services" {
		services, err := source.Services(q.cmd.Context(), filter)
		if err != nil {
			return err
		}
		return printResponse(q, services, true, printServices)
	}
	ports, err := source.Endpoints(q.cmd.Context(), filter)
	if err != nil {
		return err
	}
	if len(ports) > 0 && ports[0].NamesError != "" {
		defer q.printWarning("Pod and node names are missing: " + ports[0].NamesError)
	}
	return printResponse(q, ports, true, printEndpoints)
}

func printServices(page *terminal.Page, services []api.Service) {
	const none = terminal.None
	t := terminal.Table{WideColumns: []int{7, 8}}
	t.Add(terminal.Bold, "NAMESPACE", "NAME", "PORT", "KIND", "FRONTEND", "STATE", "BACKENDS", "FOR OUTSIDE", "ALGORITHM", "NOTES")
	for _, s := range services {
		if s.Skipped != "" {
			t.Add(terminal.Faint, s.Namespace, s.Name, none, none, none, "skipped", none, none, none, s.Skipped)
		}
		for _, f := range s.Frontends {
			style := terminal.Plain
			if f.State != model.Forward.String() {
				style = terminal.Caution
			}
			t.Add(style, s.Namespace, s.Name, cmp.Or(f.Port, none), f.Kind, f.FormatAddress(), f.State,
				strconv.Itoa(f.Backends), strconv.Itoa(f.OutsideBackends), cmp.Or(f.Algorithm, "default"), strings.Join(f.Notes, ", "))
		}
		for _, warning := range s.Notices {
			t.Add(terminal.Caution, s.Namespace, s.Name, none, none, none, "warning", none, none, none, warning)
		}
	}
	page.Table("", &t)
}

func printEndpoints(page *terminal.Page, ports []api.Port) {
	const none = terminal.None
	t := terminal.Table{WideColumns: []int{8, 9}}
	t.Add(terminal.Bold, "NAMESPACE", "NAME", "PORT", "ENDPOINT", "POD", "NODE", "STATE", "SHARE", "LOCAL", "HINTED ZONES", "IN USE")
	for _, p := range ports {
		port := cmp.Or(p.Port, none)
		if len(p.Endpoints) == 0 {
			t.Add(terminal.Caution, p.Namespace, p.Name, port, none, none, none, none, none, none, none, "no: there is no "+p.Family+" endpoint")
		}
		for _, e := range p.Endpoints {
			style, usage := terminal.Plain, "yes"
			switch {
			case e.LeftOut != "":
				style, usage = terminal.Faint, "no: "+e.LeftOut
			case e.Share == 0:
				usage = "yes, but not for the ClusterIP"
			}
			if e.Member != "" {
				usage += "; member " + e.Member
			}
			t.Add(style, p.Namespace, p.Name, port, e.FormatAddress()+"/"+p.Protocol, cmp.Or(e.Pod, none), cmp.Or(e.Node, none), e.State,
				formatShare(e.Share), strconv.FormatBool(e.Local), cmp.Or(strings.Join(e.HintedZones, ","), none), usage)
		}
	}
	page.Table("", &t)
}
