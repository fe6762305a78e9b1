// Package cli holds Sluice's commands and their output.
package cli

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"os/signal"
	"runtime"
	"strings"
	"syscall"
	"time"

	"github.com/spf13/cobra"

	"sluice/internal/admin/api"
	"sluice/internal/agent"
	"sluice/internal/agent/sysctl"
	"sluice/internal/agent/winservice"
	"sluice/internal/cli/terminal"
	"sluice/internal/config"
	"sluice/internal/dataplane/registry"
	"sluice/internal/observability/logging"
	"sluice/internal/version"
)

// configPollInterval is how often the configuration file is compared with the one in use.
const configPollInterval = 2 * time.Second

// errReported ends a command that has already said why it failed.
var errReported = errors.New("already reported")

// Main runs a command line and returns its exit status. SIGTERM or SIGINT
// cancels the command's context, and a second one ends the process.
func Main(args []string) int {
	ctx, stop := signal.NotifyContext(context.Background(), syscall.SIGTERM, os.Interrupt)
	defer stop()
	context.AfterFunc(ctx, stop)

	root := newRootCommand()
	root.SetArgs(args)
	cmd, err := root.ExecuteContextC(ctx)
	if err == nil {
		return 0
	}
	if !errors.Is(err, errReported) {
		fmt.Fprintln(os.Stderr, "sluice:", terminal.Lines(err.Error()))
	}
	if cmd.GroupID == queryGroupID && !errors.Is(err, errReported) && !errors.Is(err, api.ErrNotFound) {
		return exitQueryFailed
	}
	return 1
}

// proxyCommand is the root command, which has kube-proxy's command line.
type proxyCommand struct {
	flags             *config.Flags
	cleanup, initOnly bool
	writeConfigTo     string
	version           string
}

func newRootCommand() *cobra.Command {
	var p proxyCommand
	root := &cobra.Command{
		Use:   "sluice",
		Short: "Make Kubernetes Services reachable from this node",
		Long: "Sluice makes Kubernetes Services reachable from this node.\n" +
			"It takes the flags and the configuration file of kube-proxy.",
		Args:          cobra.NoArgs,
		RunE:          p.run,
		SilenceErrors: true,
		SilenceUsage:  true,
	}
	flags := root.Flags()
	p.flags = config.AddFlags(flags)
	flags.BoolVar(&p.cleanup, "cleanup", false, "Remove what Sluice or kube-proxy left in the kernel, and exit.")
	flags.BoolVar(&p.initOnly, "init-only", false, "Set the sysctls, which needs full privileges, and exit.")
	flags.StringVar(&p.writeConfigTo, "write-config-to", "", "Write the effective settings to this file, and exit.")
	flags.StringVar(&p.version, "version", "false", "Print the version and exit. --version=raw prints all about the build.")
	flags.Lookup("version").NoOptDefVal = "true"
	root.SetFlagErrorFunc(func(cmd *cobra.Command, err error) error {
		return fmt.Errorf("%w; see %s --help", err, cmd.CommandPath())
	})
	root.AddGroup(&cobra.Group{ID: queryGroupID, Title: "Commands that show what the proxy does:"})
	root.AddCommand(newCheckCommand(), newDemoCommand(), newUninstallCommand(), newStatusCommand(), newReadyCommand(), newGetCommand(), newExplainCommand(), newVerifyCommand(), newCompareCommand(), newTopCommand())
	root.AddCommand(newVersionCommand())
	groupFlagsInHelp(root)
	return root
}

// loadConfig reads the settings of a command whose flags came from
// config.AddFlags, sets up logging, and logs what was ignored.
func loadConfig(cmd *cobra.Command, flags *config.Flags) (*config.Config, error) {
	cfg, err := flags.Load()
	if err != nil {
		return nil, err
	}
	logging.Setup(cfg.Logging, cmd.OutOrStdout(), cmd.ErrOrStderr())
	for _, notice := range cfg.Notices {
		slog.Log(cmd.Context(), notice.Level, notice.Message, "setting", notice.Setting)
	}
	return cfg, nil
}

func (p *proxyCommand) run(cmd *cobra.Command, _ []string) error {
	// kube-proxy also takes --version=vX.Y.Z, as the version to report.
	renamed := strings.HasPrefix(p.version, "v")
	if p.version != "false" && !renamed {
		return p.printVersion(cmd)
	}
	cfg, err := loadConfig(cmd, p.flags)
	if err != nil {
		return err
	}
	if renamed {
		slog.Info(config.NoEffect, "setting", "--version")
	}
	if err := p.runAction(cmd.Context(), cfg); err != nil {
		slog.Error("Command failed", "err", err)
		return errReported
	}
	return nil
}

func (p *proxyCommand) printVersion(cmd *cobra.Command) (err error) {
	switch p.version {
	case "true":
		_, err = fmt.Fprintln(cmd.OutOrStdout(), "Sluice", version.Get().GitVersion)
	case "raw":
		_, err = fmt.Fprintf(cmd.OutOrStdout(), "%#v\n", version.Get())
	default:
		err = fmt.Errorf("--version: %q is not true, false or raw", p.version)
	}
	return err
}

func (p *proxyCommand) runAction(ctx context.Context, cfg *config.Config) error {
	switch {
	case p.writeConfigTo != "":
		return os.WriteFile(p.writeConfigTo, cfg.YAML, 0o644)
	case p.cleanup:
		return agent.Cleanup(ctx, cfg)
	case p.initOnly:
		return agent.Initialize(cfg)
	case cfg.WindowsService:
		return winservice.Run(ctx, cfg.Logging, func(ctx context.Context) error { return serve(ctx, cfg) })
	default:
		return serve(ctx, cfg)
	}
}

func serve(ctx context.Context, cfg *config.Config) error {
	slog.Info("Starting Sluice", "version", version.Get().GitVersion, "node", cfg.Policy.NodeName)
	if !cfg.Profiling {
		runtime.MemProfileRate = 0 // nobody could read the profile
	}
	if !registry.Unprivileged(cfg) && !cfg.DryRun {
		if err := sysctl.SetOOMScore(cfg.OOMScoreAdj); err != nil {
			slog.Info("Could not set the OOM score", "err", err)
		}
	}
	go cfg.File.Watch(ctx, configPollInterval)
	return agent.Run(ctx, cfg)
}
