//go:build linux

package packaging

import (
	"bytes"
	"debug/elf"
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
	// distVar carries the release's directory into the sandbox.
	distVar    = "SLUICE_TEST_DIST"
	version    = "v9.8.7-test"
	repository = "example.com/network/sluice"
)

func TestMain(m *testing.M) { os.Exit(runWithRelease(m)) }

// runWithRelease builds for this machine alone, before the sandbox takes the network away.
func runWithRelease(m *testing.M) int {
	if testbed.InSandbox() {
		return sandbox.Main(m)
	}
	dir := sandbox.Must(os.MkdirTemp("", "sluice-dist-"))
	defer os.RemoveAll(dir)
	_, noApt := exec.LookPath("apt-get")
	build := exec.Command("go", "run", "sluice/tools/dist",
		"-out="+dir, "-version="+version, "-repository="+repository, "-targets=linux/"+runtime.GOARCH, fmt.Sprint("-image=", noApt == nil))
	if output, err := build.CombinedOutput(); err != nil {
		fmt.Printf("FAIL: %s: %v\n%s", build, err, output)
		return 1
	}
	os.Setenv(distVar, dir)
	return sandbox.Main(m)
}

func getReleasePath(name string) string { return filepath.Join(os.Getenv(distVar), name) }
func getBinaryPath() string             { return getReleasePath("sluice-linux-" + runtime.GOARCH) }

func requireProgram(t *testing.T, programs ...string) {
	t.Helper()
	for _, program := range programs {
		_, err := exec.LookPath(program)
		sandbox.Require(t, program, err)
	}
}

// captureOutput runs a command that must succeed, and returns what it wrote to each stream.
func captureOutput(t *testing.T, cmd *exec.Cmd) (stdout, stderr string) {
	t.Helper()
	var out, log bytes.Buffer
	cmd.Stdout, cmd.Stderr = &out, &log
	if err := cmd.Run(); err != nil {
		t.Fatalf("%s: %v\n%s%s", cmd, err, &out, &log)
	}
	return out.String(), log.String()
}

func runProgram(t *testing.T, program string, args ...string) (stdout string) {
	t.Helper()
	stdout, _ = captureOutput(t, exec.Command(program, args...))
	return stdout
}

func writeFile(t *testing.T, path, content string) string {
	t.Helper()
	sandbox.RequireNoError(t, os.WriteFile(path, []byte(content), 0o644))
	return path
}

func TestBinaryIsStaticStampedAndSummed(t *testing.T) {
	file := sandbox.Must(elf.Open(getBinaryPath()))
	defer file.Close()
	if file.Section(".interp") != nil {
		t.Error("the binary needs a dynamic linker")
	}
	if got := runProgram(t, getBinaryPath(), "--version"); got != "Sluice "+version+"\n" {
		t.Errorf("--version says %q", got)
	}
	if got := runProgram(t, getBinaryPath(), "--version=raw"); !strings.Contains(got, `GitVersion:"`+version+`"`) {
		t.Errorf("--version=raw says %q", got)
	}
	commit := strings.TrimSpace(runProgram(t, "git", "-c", "safe.directory=*", "rev-parse", "HEAD"))
	if got := runProgram(t, getBinaryPath(), "--version=raw"); !strings.Contains(got, `GitCommit:"`+commit+`"`) {
		t.Errorf("--version=raw says %q, expected commit %s", got, commit)
	}
	check := exec.Command("sha256sum", "--check", "--strict", "SHA256SUMS")
	check.Dir = getReleasePath("")
	if sums, _ := captureOutput(t, check); strings.Count(sums, "\n") != len(sandbox.Must(os.ReadDir(check.Dir)))-1 {
		t.Errorf("a file has no checksum:\n%s", sums)
	}
}

func TestDemoRunsOutsideTheCheckout(t *testing.T) {
	// The demo's sandbox cannot have a cgroup below the threaded ones of the tests' own.
	demo := exec.Command("unshare", "--mount", "sh", "-ec", `mount -t tmpfs none /sys/fs/cgroup; exec "$0" demo`, getBinaryPath())
	demo.Dir = t.TempDir()
	if demoOutput, _ := captureOutput(t, demo); !strings.Contains(demoOutput, "requests, none failed") {
		t.Errorf("the demo did not reach its end:\n%s", demoOutput)
	}
}
