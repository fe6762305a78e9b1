package cli

import (
	"io"
	"slices"
	"strings"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"sluice/internal/config"
)

// helpWidth is the column at which the flags' descriptions wrap.
const helpWidth = 120

// flagGroup is a section of --help. A flag is in the first group that has a prefix of its name.
type flagGroup struct {
	title    string
	prefixes []string
}

// kubeProxyFlagGroups follow Sluice's own flags.
var kubeProxyFlagGroups = []flagGroup{
	{"kube-proxy's flags for the mode and the node", []string{"proxy-mode", "config", "hostname-override", "bind-address", "cleanup", "init-only", "write-config-to", "feature-gates", "version"}},
	{"kube-proxy's flags for the API server", []string{"kubeconfig", "master", "kube-api-"}},
	{"kube-proxy's flags for traffic", []string{"cluster-cidr", "detect-local-", "pod-", "nodeport-", "masquerade-"}},
	{"kube-proxy's flags for one mode", []string{"iptables-", "ipvs-", "nftables-", "udp-", "proxy-port-"}},
	{"kube-proxy's flags for conntrack", []string{"conntrack-"}},
	{"kube-proxy's flags for health, metrics and logs", []string{"healthz-", "metrics-", "profiling", "show-hidden-", "log", "v"}},
	{"kube-proxy's other flags", []string{""}},
}

// groupFlagsInHelp makes the help of each command list the flags in sections. It edits cobra's
// output, since a usage template would link text/template, and with it every method of every type.
func groupFlagsInHelp(root *cobra.Command) {
	printDefaultUsage := root.UsageFunc()
	root.SetUsageFunc(func(cmd *cobra.Command) error {
		var usage strings.Builder
		out := cmd.OutOrStderr()
		cmd.SetOut(&usage)
		defer cmd.SetOut(out)
		if err := printDefaultUsage(cmd); err != nil {
			return err
		}
		flagList := "Flags:\n" + strings.TrimRight(cmd.LocalFlags().FlagUsages(), "\n")
		_, err := io.WriteString(out, strings.Replace(usage.String(), flagList, strings.TrimRight(formatFlagGroups(cmd), "\n"), 1))
		return err
	})
}

func formatFlagGroups(cmd *cobra.Command) string {
	if cmd.GroupID == queryGroupID || cmd.Flag("proxy-mode") == nil {
		return "Flags:\n" + cmd.LocalFlags().FlagUsagesWrapped(helpWidth)
	}
	sets := map[string]*pflag.FlagSet{}
	const ownTitle = "Sluice's own flags"
	cmd.LocalFlags().VisitAll(func(flag *pflag.Flag) {
		title := ownTitle
		if !config.IsOwnFlag(flag.Name) && flag.Name != "help" {
			title = kubeProxyFlagGroups[slices.IndexFunc(kubeProxyFlagGroups, func(group flagGroup) bool {
				return slices.ContainsFunc(group.prefixes, func(prefix string) bool { return strings.HasPrefix(flag.Name, prefix) })
			})].title
		}
		if sets[title] == nil {
			sets[title] = pflag.NewFlagSet(title, pflag.ContinueOnError)
		}
		sets[title].AddFlag(flag)
	})
	var sections []string
	for _, group := range append([]flagGroup{{title: ownTitle}}, kubeProxyFlagGroups...) {
		if set := sets[group.title]; set != nil && set.HasAvailableFlags() {
			sections = append(sections, group.title+":\n"+set.FlagUsagesWrapped(helpWidth))
		}
	}
	return strings.Join(sections, "\n")
}
