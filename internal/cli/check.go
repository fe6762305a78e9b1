package cli

import (
	"context"
	"fmt"
	"io"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"sluice/internal/admin"
	"sluice/internal/config"
	"sluice/internal/dataplane"
	"sluice/internal/dataplane/registry"
	"sluice/internal/source/apiserver"
	"sluice/internal/source/manifest"
)

const checkTimeout = 10 * time.Second

func newCheckCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "check",
		Short: "Show what this node supports and which mode would run, changing nothing",
		Long: "Show what this node supports, which mode would run and why, and what is missing.\n" +
			"It takes the proxy's own flags and changes nothing. With no flags it takes those of the\n" +
			"agent that runs here, such as a dry run, and so that agent's credentials.\n\n" +
			"The exit status is 1 if the proxy could not serve with these settings.",
		Example: "  kubectl -n kube-system exec daemonset/sluice-dry-run -- sluice check\n  sluice check --kubeconfig=/etc/kubernetes/admin.conf",
		Args:    cobra.NoArgs,
	}
	settings := config.AddFlags(cmd.Flags())
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		if err := parseAgentFlags(cmd); err != nil {
			return err
		}
		cfg, err := loadConfig(cmd, settings)
		if err != nil {
			return err
		}
		var report checkReport
		isHealthy := report.runChecks(cmd.Context(), cfg)
		if _, err := io.WriteString(cmd.OutOrStdout(), report.String()); err != nil || isHealthy {
			return err
		}
		return errReported
	}
	return cmd
}

// parseAgentFlags gives a command that has no settings those of the running agent, if there is one.
func parseAgentFlags(cmd *cobra.Command) error {
	flags, socket := cmd.Flags(), cmd.Flag(config.AdminSocketFlag)
	if flags.NFlag() > 1 || flags.NFlag() == 1 && !socket.Changed {
		return nil
	}
	args, err := admin.NewClient(socket.Value.String()).GetArgs(cmd.Context())
	if err != nil {
		return nil //nolint:nilerr // without an agent the defaults apply
	}
	cmd.Printf("Using the flags of the running agent.\n\n")
	flags.ParseErrorsAllowlist.UnknownFlags = true // the root command's own, such as --version
	return flags.Parse(args)
}

type checkReport struct{ strings.Builder }

func (r *checkReport) runChecks(ctx context.Context, cfg *config.Config) (isHealthy bool) {
	for _, plane := range registry.Modes(cfg, func() {}) {
		r.writeSection("Mode "+plane.Name, plane.CheckPrerequisites(ctx), plane.Note)
	}
	selection, err := registry.Select(ctx, cfg, func() {})
	if err == nil {
		for _, plane := range selection.Auxiliaries {
			r.writeSection("Auxiliary data plane: "+plane.Name, plane.CheckPrerequisites(ctx), plane.Note)
		}
	}
	input := checkSource(ctx, cfg)
	r.writeSection("Services come from", []dataplane.Prerequisite{input}, "")
	if cfg.ProxyName == "" {
		r.writeKubeProxyState(ctx)
	}

	if err != nil {
		fmt.Fprintf(r, "Sluice cannot start: %v\n", err)
		return false
	}
	families := "IPv4"
	if len(selection.Families) > 1 {
		families = "IPv4 and IPv6"
	}
	fmt.Fprintf(r, "Sluice would run in mode %s, for %s: %s.\n", selection.Mode, families, selection.Reason)
	if advice := selection.SuggestFasterMode(ctx, cfg); advice != "" {
		fmt.Fprintf(r, "Note: %s.\n", advice)
	}
	return input.Err == nil
}

func (r *checkReport) writeSection(title string, prerequisites []dataplane.Prerequisite, note string) {
	fmt.Fprintln(r, title)
	for _, prerequisite := range prerequisites {
		if prerequisite.Err == nil {
			r.writeLine("ok", prerequisite.Description)
			continue
		}
		label := "MISSING"
		if prerequisite.Optional {
			label = "without"
		}
		r.writeLine(label, fmt.Sprintf("%s: %v", prerequisite.Description, prerequisite.Err))
		r.writeLine("remedy", prerequisite.Remediation)
	}
	if note != "" {
		r.writeLine("note", note)
	}
	fmt.Fprintln(r)
}

func (r *checkReport) writeLine(label, text string) {
	fmt.Fprintf(r, "  %-8s %s\n", label, strings.ReplaceAll(text, "\n", "\n           "))
}

func (r *checkReport) writeKubeProxyState(ctx context.Context) {
	found, err := registry.FindKubeProxy(ctx)
	if len(found) == 0 && err == nil {
		return
	}
	fmt.Fprintln(r, "kube-proxy's state, which Sluice removes once it serves")
	for _, state := range found {
		r.writeLine("found", state)
	}
	if err != nil {
		r.writeLine("unknown", err.Error())
	}
	fmt.Fprintln(r)
}

func checkSource(ctx context.Context, cfg *config.Config) dataplane.Prerequisite {
	if cfg.Manifests != "" {
		_, err := manifest.Load(cfg.Manifests, cfg.Policy.NodeName)
		return dataplane.Prerequisite{Description: "the manifests in " + cfg.Manifests, Err: err, Remediation: "correct the files"}
	}
	ctx, cancel := context.WithTimeout(ctx, checkTimeout)
	defer cancel()
	client, err := apiserver.NewClient(cfg.Client, cfg.Policy.NodeName, cfg.ProxyName)
	if err == nil {
		err = client.Check(ctx)
	}
	return dataplane.Prerequisite{
		Description: fmt.Sprintf("an API server that has the Node %q", cfg.Policy.NodeName), Err: err,
		Remediation: "run this in a pod of the dry-run DaemonSet, which has kube-proxy's credentials; or give --kubeconfig " +
			"for an account with the role system:node-proxier, and the Node's name in --hostname-override",
	}
}
