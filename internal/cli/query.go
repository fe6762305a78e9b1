package cli

import (
	"errors"
	"fmt"
	"runtime/debug"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"sluice/internal/admin"
	"sluice/internal/admin/api"
	"sluice/internal/admin/query"
	"sluice/internal/cli/terminal"
	"sluice/internal/config"
	"sluice/internal/dataplane/registry"
	"sluice/internal/english"
	"sluice/internal/netutil"
	"sluice/internal/source/manifest"
)

const (
	// queryGroupID is the group of commands that query the agent. Like diff and grep,
	// they exit with 1 for a negative result and with exitQueryFailed for an error.
	queryGroupID    = "inspect"
	exitQueryFailed = 2

	queryMemoryLimit = 128 << 20 // a soft limit

	serviceNameHelp = "SERVICE is NAME, NAMESPACE/NAME or a DNS name. Without -n, NAME may be in any namespace."
)

// outputFormat is the value of --output.
type outputFormat string

var outputFormats = []string{"text", "wide", "json", "yaml"}

func (f *outputFormat) String() string { return string(*f) }
func (*outputFormat) Type() string     { return "format" }

func (f *outputFormat) Set(value string) error {
	if !slices.Contains(outputFormats, value) {
		return errors.New("it is not text, wide, json or yaml")
	}
	*f = outputFormat(value)
	return nil
}

// queryCommand is the state that the query commands share.
type queryCommand struct {
	cmd           *cobra.Command
	outputFormat  outputFormat
	proxyFlags    *config.Flags // nil for a command that needs an agent
	namespace     string
	allNamespaces bool
}

func newQueryCommand(cmd *cobra.Command) *queryCommand {
	q := &queryCommand{cmd: cmd}
	cmd.GroupID = queryGroupID
	cmd.PreRun = func(*cobra.Command, []string) {
		// Most of a response is in use until the end, so collecting early only slows a large one.
		debug.SetGCPercent(-1)
		debug.SetMemoryLimit(queryMemoryLimit)
	}
	cmd.Flags().String(config.AdminSocketFlag, config.DefaultAdminSocket(), "The running agent's socket.")
	q.addOutputFlag()
	return q
}

func (q *queryCommand) addOutputFlag() {
	q.outputFormat = "text"
	q.cmd.Flags().VarP(&q.outputFormat, "output", "o", "The format: text, wide, json or yaml.")
	_ = q.cmd.RegisterFlagCompletionFunc("output", cobra.FixedCompletions(outputFormats, cobra.ShellCompDirectiveNoFileComp))
}

func (q *queryCommand) allowNamespace() {
	q.cmd.Flags().StringVarP(&q.namespace, "namespace", "n", "", "Only this namespace.")
	q.cmd.Flags().BoolVarP(&q.allNamespaces, "all-namespaces", "A", false, "All namespaces, which is the default. It overrides -n.")
}

// getNamespace returns "" for all namespaces.
func (q *queryCommand) getNamespace() string {
	if q.allNamespaces {
		return ""
	}
	return q.namespace
}

// parseFilter combines the namespace flags with names, which has a Service's name or is empty.
func (q *queryCommand) parseFilter(names []string) (api.Filter, error) {
	if len(names) == 0 {
		return api.Filter{Namespace: q.getNamespace()}, nil
	}
	return query.ParseServiceName(names[0], q.getNamespace())
}

func (q *queryCommand) readsManifests() bool {
	return q.proxyFlags != nil && q.cmd.Flag("manifests").Changed
}

// allowManifests adds the proxy's flags, and shows those that matter most without an agent.
func (q *queryCommand) allowManifests() {
	proxy := pflag.NewFlagSet("", pflag.ContinueOnError)
	q.proxyFlags = config.AddFlags(proxy)
	proxy.VisitAll(func(flag *pflag.Flag) {
		flag.Hidden = !slices.Contains([]string{"manifests", "config", "hostname-override", "cluster-cidr"}, flag.Name)
	})
	proxy.Lookup("manifests").Usage = "Query this file or directory, or with - standard input, instead of an agent. The proxy's other flags then apply too."
	q.cmd.Flags().AddFlagSet(proxy)
}

func (q *queryCommand) newClient() *admin.Client {
	return admin.NewClient(q.cmd.Flag(config.AdminSocketFlag).Value.String())
}

// openQuerier returns the agent, or the manifests' plan.
func (q *queryCommand) openQuerier() (admin.PlanQuerier, error) {
	if !q.readsManifests() {
		return q.newClient(), nil
	}
	cfg, err := q.proxyFlags.Load()
	if err != nil {
		return nil, err
	}
	preview, err := manifest.LoadPreview(manifest.PreviewOptions{
		Path: cfg.Manifests, NodeName: cfg.Policy.NodeName, DefaultNamespace: q.namespace, Stdin: q.cmd.InOrStdin(),
	})
	if err != nil {
		return nil, err
	}
	if count := len(preview.Incomplete); count > 0 {
		q.printWarning(fmt.Sprintf("Placeholders stand for the missing clusterIP or nodePort of %s, such as %s.", english.FormatCount(count, "Service"), preview.Incomplete[0]))
	}
	cfg.Policy.Capabilities = registry.GetCapabilities(cfg.Mode)
	node := query.Offline(cfg.Policy, preview.Objects, preview.Details)
	node.Relayed, node.LocalhostNodePorts = cfg.Mode == config.Userspace, cfg.LocalhostNodePorts[netutil.IPv4]
	return node, nil
}

// completeServices offers namespace/name, or with -n the names in that namespace.
func (q *queryCommand) completeServices(prefix string) (names []cobra.Completion, _ cobra.ShellCompDirective) {
	if q.readsManifests() && q.cmd.Flag("manifests").Value.String() == manifest.StdinPath {
		return nil, cobra.ShellCompDirectiveNoFileComp
	}
	if source, err := q.openQuerier(); err == nil {
		services, _ := source.Services(q.cmd.Context(), api.Filter{Namespace: q.getNamespace()})
		for _, s := range services {
			if name := strings.TrimPrefix(s.Namespace+"/"+s.Name, q.getNamespace()+"/"); strings.HasPrefix(name, prefix) {
				names = append(names, name)
			}
		}
	}
	return names, cobra.ShellCompDirectiveNoFileComp
}

func (q *queryCommand) isTextOutput() bool {
	return q.outputFormat == "text" || q.outputFormat == "wide"
}

// printResponse prints response in the output format, and returns errReported unless isHealthy.
func printResponse[Response any](q *queryCommand, response Response, isHealthy bool, printText func(*terminal.Page, Response)) (err error) {
	out := q.cmd.OutOrStdout()
	if q.isTextOutput() {
		page := terminal.NewPage(out)
		page.IsWide = q.outputFormat == "wide"
		printText(page, response)
		_, err = out.Write(page.Bytes())
	} else {
		err = terminal.Encode(out, string(q.outputFormat), response)
	}
	if err == nil && !isHealthy {
		return errReported
	}
	return err
}

// printWarning writes a line to standard error.
func (q *queryCommand) printWarning(text string) {
	page := terminal.NewPage(q.cmd.ErrOrStderr())
	page.Line(terminal.Caution, text)
	_, _ = q.cmd.ErrOrStderr().Write(page.Bytes()) // there is nowhere to report a failure
}

func formatTimeSince(t time.Time) string { return fmt.Sprint(time.Since(t).Round(time.Second), " ago") }
