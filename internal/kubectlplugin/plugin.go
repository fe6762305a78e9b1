// Package kubectlplugin implements `kubectl sluice`, which runs the commands in the agents' pods through pods/exec.
// The node's binary does not import it.
package kubectlplugin

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"slices"

	"github.com/go-logr/logr"
	"golang.org/x/term"
	"k8s.io/client-go/tools/clientcmd"
	"k8s.io/client-go/tools/remotecommand"
	"k8s.io/klog/v2"

	"sluice/internal/cli/terminal"
	"sluice/internal/version"
)

// The exit statuses, which are those of sluice's own commands.
const (
	exitUnhealthy = 1
	exitFailed    = 2
)

// Streams are the process's standard streams.
type Streams struct {
	In       io.Reader
	Out, Err io.Writer
}

// Main runs a command line and returns its exit status.
func Main(ctx context.Context, args []string, streams Streams) int {
	klog.SetLogger(logr.Discard()) // client-go logs each stream that a timeout closes
	exitStatus, err := run(ctx, args, streams)
	if err != nil {
		_, _ = fmt.Fprintln(streams.Err, "kubectl sluice:", terminal.Lines(err.Error())) // the exit status reports it too
		return exitFailed
	}
	return exitStatus
}

func run(ctx context.Context, args []string, streams Streams) (exitStatus int, err error) {
	o, err := parseOptions(args)
	if err != nil {
		return 0, err
	}
	if o.isHelpRequested() {
		_, err = fmt.Fprint(streams.Out, usage, o.flags.FlagUsages())
		return 0, err
	}
	if slices.Equal(o.command, []string{"--version"}) {
		_, err = fmt.Fprintln(streams.Out, "kubectl-sluice", version.Get().GitVersion)
		return 0, err
	}
	if err := o.validateCommand(); err != nil {
		return 0, err
	}
	kubeconfig := clientcmd.NewNonInteractiveDeferredLoadingClientConfig(o.loadingRules, &o.overrides)
	c, err := newCluster(kubeconfig)
	if err != nil {
		return 0, err
	}
	agents, err := c.listAgents(ctx, o)
	if err != nil {
		return 0, err
	}
	command := addContextNamespace(o.command, getContextNamespace(kubeconfig, o.overrides.CurrentContext))
	if o.node != "" || slices.Contains(command, "--help") || slices.Contains(command, "-h") {
		index := max(slices.IndexFunc(agents, func(a agent) bool { return a.err == nil }), 0)
		return runAttached(ctx, c, agents[index], command, streams)
	}
	f := &fleet{cluster: c, agents: agents, concurrency: o.concurrency, nodeTimeout: o.nodeTimeout, streams: streams}
	return f.runCommand(ctx, command)
}

// getContextNamespace returns "" if the context sets none. The commands then cover all namespaces.
func getContextNamespace(kubeconfig clientcmd.ClientConfig, contextName string) string {
	raw, _ := kubeconfig.RawConfig() // newCluster has reported any error
	if current := raw.Contexts[cmp.Or(contextName, raw.CurrentContext)]; current != nil {
		return current.Namespace
	}
	return ""
}

// runAttached connects the command to the process's streams, with a TTY for an interactive top.
func runAttached(ctx context.Context, c *cluster, a agent, command []string, streams Streams) (exitStatus int, err error) {
	remote := remotecommand.StreamOptions{Stdout: streams.Out, Stderr: streams.Err}
	if _, path, _ := cutFlag(command, "", "--manifests"); path == "-" {
		remote.Stdin = streams.In
	}
	in, isFile := streams.In.(*os.File)
	if command[0] == "top" && isFile && terminal.IsTerminal(in) && terminal.IsTerminal(streams.Out) {
		state, rawErr := term.MakeRaw(int(in.Fd()))
		if rawErr != nil {
			return 0, rawErr
		}
		defer func() { err = errors.Join(err, term.Restore(int(in.Fd()), state)) }()
		sizeCtx, stop := context.WithCancel(ctx)
		defer stop()
		remote = remotecommand.StreamOptions{Stdin: in, Stdout: streams.Out, Tty: true, TerminalSizeQueue: newSizePoller(sizeCtx, streams.Out.(*os.File))}
	}
	exitStatus, err = c.exec(ctx, a, command, remote)
	if err != nil {
		return 0, fmt.Errorf("node %s: %w", a.node, err)
	}
	return exitStatus, nil
}
