//go:build linux && e2e

package e2e

import (
	"cmp"
	"errors"
	"flag"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strings"
	"testing"

	"sluice/internal/linux/testbed"
	"sluice/test/framework/sandbox"
)

const (
	repositoryRoot = "../.."
	sluiceVersion  = "v0.0.0-e2e"
	sluiceImage    = "localhost/sluice:" + sluiceVersion

	// These variables pass the state directory and the nodes' parent cgroup into the sandbox.
	stateDirectoryVar = "SLUICE_E2E_STATE"
	cgroupVar         = "SLUICE_E2E_CGROUP"
)

var distDirectory = flag.String("dist", "", "the absolute path of a release with version "+sluiceVersion+", to test in place of a fresh build")

func TestMain(m *testing.M) {
	flag.Parse()
	if testbed.InSandbox() {
		os.Exit(sandbox.Main(m))
	}
	status, err := runInSandbox(m)
	if err != nil {
		fmt.Println("FAIL:", err)
		status = 1
	}
	os.Exit(status)
}

// getStatePath returns a path in the state directory, which is on disk because containerd cannot use an overlay.
func getStatePath(elements ...string) string {
	return filepath.Join(os.Getenv(stateDirectoryVar), filepath.Join(elements...))
}

func getDistPath(name string) string {
	return filepath.Join(cmp.Or(*distDirectory, getStatePath("dist")), name)
}

// runInSandbox does the builds, which need the network, and cleans up what the sandbox cannot.
func runInSandbox(m *testing.M) (status int, err error) {
	stateDirectory, err := os.MkdirTemp("", "sluice-e2e-")
	if err != nil {
		return 0, err
	}
	os.Setenv(stateDirectoryVar, stateDirectory)
	defer func() { err = errors.Join(err, removeState(status != 0)) }()
	if err := buildPrograms(); err != nil {
		return 0, err
	}
	cgroup, err := createCgroup()
	if err != nil {
		return 0, fmt.Errorf("creating a cgroup for the nodes, which needs root and cgroup v2: %w", err)
	}
	os.Setenv(cgroupVar, cgroup)
	status = sandbox.Main(m)
	return status, removeCgroup(cgroup)
}

func buildPrograms() error {
	builds := [][]string{{"build", "-buildvcs=false", "-ldflags=-s -w", "-o", getStatePath("workload"), "./workload"}}
	if *distDirectory == "" {
		builds = append(builds, []string{"run", "sluice/tools/dist", "-out=" + getDistPath(""), "-version=" + sluiceVersion, "-repository=", "-targets=linux/" + runtime.GOARCH})
	}
	for _, args := range builds {
		cmd := exec.Command("go", args...)
		cmd.Env = append(os.Environ(), "CGO_ENABLED=0")
		if _, err := captureOutput(cmd); err != nil {
			return err
		}
	}
	return nil
}

// createCgroup creates a child of this process's cgroup. The testbed's own cgroups are threaded, which runc cannot use.
func createCgroup() (string, error) {
	mountPoint, err := captureOutput(exec.Command("findmnt", "--first-only", "--noheadings", "--types=cgroup2", "--output=TARGET"))
	if err != nil {
		return "", err
	}
	membership, err := os.ReadFile("/proc/self/cgroup")
	if err != nil {
		return "", err
	}
	_, ownCgroup, _ := strings.Cut(string(membership), "0::")
	return os.MkdirTemp(filepath.Join(strings.TrimSpace(mountPoint), strings.TrimSpace(ownCgroup)), "sluice-e2e-")
}

func removeCgroup(path string) error {
	_, err := captureOutput(exec.Command("find", path, "-depth", "-type", "d", "-delete"))
	return err
}

func removeState(keepLogs bool) error {
	if !keepLogs {
		return os.RemoveAll(getStatePath())
	}
	fmt.Println("The logs of the nodes and their pods are in", getStatePath("logs"))
	entries, err := os.ReadDir(getStatePath())
	for _, entry := range entries {
		if entry.Name() != "logs" {
			err = errors.Join(err, os.RemoveAll(getStatePath(entry.Name())))
		}
	}
	return err
}

// captureOutput returns the standard output of cmd, and includes both streams in the error.
func captureOutput(cmd *exec.Cmd) (string, error) {
	var stdout, stderr strings.Builder
	cmd.Stdout, cmd.Stderr = &stdout, &stderr
	if err := cmd.Run(); err != nil {
		return stdout.String(), fmt.Errorf("%s: %w\n%s%s", cmd, err, &stdout, &stderr)
	}
	return stdout.String(), nil
}
