//go:build linux

package sandbox

import (
	"bytes"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"regexp"
	"slices"
	"strings"
	"testing"

	"sluice/internal/linux/testbed"
	"sluice/test/framework/sluicebin"
)

// mayLackVar lists the only facilities whose absence may skip a test. If it is unset, any may.
const mayLackVar = "SLUICE_TEST_MAY_LACK"

func mayLack(facility string) bool {
	list, strict := os.LookupEnv(mayLackVar)
	return !strict || slices.Contains(strings.Split(list, ","), facility)
}

// Require ends a test if missing, the result of probing for a facility, is an
// error. It skips the test, unless SLUICE_TEST_MAY_LACK is set and omits the facility.
func Require(t testing.TB, facility string, missing error) {
	t.Helper()
	if missing == nil {
		return
	}
	if mayLack(facility) {
		t.Skipf("needs %s: %v", facility, missing)
	}
	t.Fatalf("needs %s, which %s does not list: %v", facility, mayLackVar, missing)
}

// Main is the body of a TestMain that runs all of a package's tests in one sandbox.
func Main(m *testing.M) int {
	status := 0
	err := testbed.Sandbox(func() error {
		status = m.Run()
		return nil
	})
	if exit, ok := errors.AsType[*exec.ExitError](err); ok {
		return exit.ExitCode()
	}
	switch {
	case errors.Is(err, testbed.ErrForbidden) && mayLack("sandbox"):
		fmt.Println("SKIP: every test needs a sandbox:", err)
	case err != nil:
		fmt.Println("FAIL:", err)
		return 1
	}
	return status
}

// MainWithSluice is Main for tests that run the binary, whose path is then sluicebin.Path().
func MainWithSluice(m *testing.M) int {
	remove, err := sluicebin.Build()
	if err != nil {
		fmt.Println("FAIL:", err)
		return 1
	}
	defer remove()
	return Main(m)
}

// Isolated runs a test's body in a process of its own, with a fresh network
// namespace that all its goroutines share. It needs no TestMain, and must be
// the only thing that the test does.
func Isolated(t *testing.T, body func(*testing.T)) {
	t.Helper()
	if testbed.InSandbox() {
		RequireNoError(t, testbed.Sandbox(func() error { body(t); return nil }))
		return
	}
	pattern := "^" + strings.ReplaceAll(regexp.QuoteMeta(t.Name()), "/", "$/^") + "$"
	var output bytes.Buffer
	err := testbed.Rerun([]string{"-test.v", "-test.run=" + pattern}, &output, &output)
	switch {
	case errors.Is(err, testbed.ErrForbidden):
		Require(t, "sandbox", err)
	case err != nil:
		t.Fatalf("%v\n%s", err, &output)
	case strings.Contains(output.String(), "--- SKIP: "+t.Name()+" "):
		t.Skip(&output)
	case !strings.Contains(output.String(), "--- PASS: "+t.Name()+" "):
		t.Fatalf("the test did not run in its sandbox:\n%s", &output)
	}
}

// New makes a testbed that closes with the test.
func New(t testing.TB) *testbed.Testbed {
	t.Helper()
	l, err := testbed.New()
	RequireNoError(t, err)
	t.Cleanup(l.Close)
	return l
}

// StartProxy starts a proxy whose log is shown if the test fails.
func StartProxy(t testing.TB, node *testbed.Node, proxy testbed.Proxy, args ...string) *testbed.Process {
	t.Helper()
	process, err := node.StartProxy(proxy, args...)
	RequireNoError(t, err)
	t.Cleanup(func() {
		if process.Kill(); t.Failed() {
			t.Logf("log of %s:\n%s", process.Name, process.Log())
		}
	})
	return process
}

// RequireNoError ends a test on an error.
func RequireNoError(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// Must returns a step's result, and panics on its error. It is for building a testbed.
func Must[T any](result T, err error) T {
	if err != nil {
		panic(err)
	}
	return result
}
