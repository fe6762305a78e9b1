//go:build linux

package packaging

import (
	"errors"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	corev1 "k8s.io/api/core/v1"

	"sluice/internal/linux/testbed"
	"sluice/test/framework/sandbox"
)

func TestImageStartsAsDistributionsStartKubeProxy(t *testing.T) {
	node, logDirectory := sandbox.Must(sandbox.New(t).AddNode("node", testbed.NodeOptions{})), t.TempDir()
	start := func(command, args []string) *container {
		return startContainer(t, node, corev1.Container{
			Name: "proxy", Command: command, Args: args, SecurityContext: &corev1.SecurityContext{Privileged: new(true)},
		}, map[string]string{"/logs": logDirectory})
	}
	for name, c := range map[string]struct{ command, args []string }{
		"kops":               {[]string{"/go-runner"}, strings.Fields("--log-file=/logs/proxy.log --also-stdout /usr/local/bin/kube-proxy --version")},
		"only args":          {nil, strings.Fields("kube-proxy --version")},
		"only Sluice's args": {nil, []string{"--version"}},
		"GCE":                {[]string{"/bin/sh", "-c", "exec kube-proxy --version"}, nil},
	} {
		proxy := start(c.command, c.args)
		if err := proxy.cmd.Wait(); err != nil || !strings.Contains(proxy.readOutput(), version) {
			t.Errorf("%s: error %v, output %q", name, err, proxy.readOutput())
		}
	}
	if log := sandbox.Must(os.ReadFile(filepath.Join(logDirectory, "proxy.log"))); !strings.Contains(string(log), version) {
		t.Errorf("the log file has %q", log)
	}

	shell := start(nil, []string{"sh", "-c", `trap "exit 7" TERM; echo started >&2; while :; do :; done`})
	sandbox.RequireNoError(t, testbed.WaitUntil(func() error {
		if !strings.Contains(shell.readOutput(), "started") {
			return errors.New("the shell has not started")
		}
		return nil
	}))
	sandbox.RequireNoError(t, shell.cmd.Process.Signal(syscall.SIGTERM))
	if err := shell.cmd.Wait(); shell.cmd.ProcessState.ExitCode() != 7 {
		t.Errorf("after SIGTERM: %v, expected the shell's exit status 7", err)
	}
}
