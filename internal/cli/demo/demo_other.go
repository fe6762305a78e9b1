//go:build !linux

package demo

import (
	"context"
	"fmt"
	"io"
	"runtime"
)

// Run runs the demo on loopback. It returns an error if any request fails.
func Run(ctx context.Context, mode string, out io.Writer) error {
	return runOnLoopback(ctx, mode, out, fmt.Errorf("%s has no network namespaces", runtime.GOOS))
}
