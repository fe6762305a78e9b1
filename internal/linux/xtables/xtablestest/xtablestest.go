//go:build linux

// Package xtablestest runs tests against the real iptables, in an empty network namespace.
package xtablestest

import (
	"os"
	"os/exec"
	"runtime"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"sluice/internal/linux/xtables"
	"sluice/test/framework/sandbox"
)

// Isolate moves the test's goroutine, and the processes that it starts, to a new network namespace.
func Isolate(t *testing.T) {
	t.Helper()
	t.Setenv("PATH", os.Getenv("PATH")+":/usr/sbin:/sbin")
	t.Setenv("XTABLES_LOCKFILE", t.TempDir()+"/lock")
	for _, tool := range xtables.All() {
		sandbox.Require(t, "iptables", tool.Installed())
	}
	runtime.LockOSThread() // never unlocked, so that the thread ends with the test
	sandbox.Require(t, "root", unix.Unshare(unix.CLONE_NEWNET))
}

// EachBackend runs a test in isolation with each back end's IPv4 tool.
func EachBackend(t *testing.T, test func(*testing.T, xtables.Tool)) {
	for _, backend := range []xtables.Backend{xtables.NFT, xtables.Legacy} {
		t.Run(string(backend), func(t *testing.T) {
			Isolate(t)
			test(t, xtables.Tool{Backend: backend})
		})
	}
}

// Shell runs a script in which ipt stands for the tool, and returns its output.
func Shell(t *testing.T, tool xtables.Tool, script string) string {
	t.Helper()
	out, err := exec.Command("sh", "-ec", `ipt() { `+tool.String()+` "$@"; }; `+script).CombinedOutput()
	if err != nil {
		t.Fatalf("%s: %v\n%s", script, err, out)
	}
	return strings.TrimSpace(string(out))
}

// Expect fails the test unless a script prints the lines.
func Expect(t *testing.T, tool xtables.Tool, script string, lines ...string) {
	t.Helper()
	if got, expected := Shell(t, tool, script), strings.Join(lines, "\n"); got != expected {
		t.Errorf("%s printed\n%s\nexpected\n%s", script, got, expected)
	}
}
