// Kubectl-sluice is the kubectl plugin that runs Sluice's commands on one node, or on all.
package main

import (
	"context"
	"os"
	"os/signal"
	"syscall"

	"sluice/internal/kubectlplugin"
)

func main() {
	ctx, stop := signal.NotifyContext(context.Background(), syscall.SIGTERM, os.Interrupt)
	context.AfterFunc(ctx, stop)
	os.Exit(kubectlplugin.Main(ctx, os.Args[1:], kubectlplugin.Streams{In: os.Stdin, Out: os.Stdout, Err: os.Stderr}))
}
