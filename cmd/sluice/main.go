// Sluice makes Kubernetes Services reachable from a node, in place of kube-proxy.
package main

import (
	"os"
	"path/filepath"

	"sluice/internal/cli"
	"sluice/internal/cli/gorunner"
)

func main() {
	args := os.Args[1:]
	if filepath.Base(os.Args[0]) == gorunner.Name && gorunner.Accepts(args) {
		os.Exit(gorunner.Main(args))
	}
	os.Exit(cli.Main(args))
}
