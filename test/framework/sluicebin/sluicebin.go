// Package sluicebin provides the sluice binary to tests and benchmarks.
package sluicebin

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
)

// pathVar names a binary that is already built. A guest needs one: it is too slow to compile.
const pathVar = "SLUICE_TEST_BINARY"

// Path returns the binary's path, after Build.
func Path() string { return os.Getenv(pathVar) }

// Build builds the binary, unless SLUICE_TEST_BINARY names one. Call it before
// entering a sandbox, which has no network for modules and inherits the result.
func Build() (remove func(), err error) {
	if Path() != "" {
		return func() {}, nil
	}
	dir, err := os.MkdirTemp("", "sluice-")
	if err != nil {
		return nil, err
	}
	remove = func() { _ = os.RemoveAll(dir) }
	path := filepath.Join(dir, "sluice")
	build := exec.Command("go", "build", "-buildvcs=false", "-o", path, "sluice/cmd/sluice")
	build.Env = append(os.Environ(), "CGO_ENABLED=0")
	if output, err := build.CombinedOutput(); err != nil {
		remove()
		return nil, fmt.Errorf("building sluice: %w\n%s", err, output)
	}
	return remove, os.Setenv(pathVar, path)
}
