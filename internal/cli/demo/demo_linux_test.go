package demo_test

import (
	"os"
	"os/exec"
	"regexp"
	"strings"
	"syscall"
	"testing"

	_ "sluice/internal/cli" // so that go test does not reuse a result from before the product changed

	"sluice/internal/linux/testbed"
	"sluice/test/framework/sandbox"
	"sluice/test/framework/sluicebin"
)

// TestDemo runs the binary away from the checkout, with no other program to call on.
func TestDemo(t *testing.T) {
	t.Cleanup(sandbox.Must(sluicebin.Build()))
	binary := sandbox.Must(os.Open(sluicebin.Path()))
	defer binary.Close()
	run := func(t *testing.T, user *syscall.Credential, args ...string) (string, error) {
		cmd := exec.Command("/proc/self/fd/3", append([]string{"demo"}, args...)...) // its directory is private
		cmd.Dir, cmd.Env, cmd.ExtraFiles = "/", []string{}, []*os.File{binary}
		cmd.SysProcAttr = &syscall.SysProcAttr{Credential: user}
		output, err := cmd.CombinedOutput()
		if strings.Contains(string(output), testbed.ErrForbidden.Error()) {
			facility := "sandbox"
			if user != nil {
				facility = "user-namespaces"
			}
			sandbox.Require(t, facility, testbed.ErrForbidden)
		}
		return string(output), err
	}

	users := map[string]*syscall.Credential{"this user": nil}
	if os.Geteuid() == 0 {
		users["nobody"] = &syscall.Credential{Uid: 65534, Gid: 65534}
	}
	expectedOutput := regexp.MustCompile(`(?s)nftables mode.*web-v1-.    0 \n.*still answered by web-v1-.*canary-a +[1-9].*web-v2-c +[1-9].*\d{3} requests, none failed.*ejects it.*web-v2-a    0 \n`)
	for name, user := range users {
		t.Run(name, func(t *testing.T) {
			if output, err := run(t, user); err != nil || !expectedOutput.MatchString(output) {
				t.Errorf("%v\n%s", err, output)
			}
		})
	}
	t.Run("without namespaces", func(t *testing.T) {
		sandbox.Require(t, "sandbox", exec.Command("unshare", "--net", "true").Run())
		// It keeps the right to change the firewall, and must not use it.
		script := `ip link set lo up; nft add table ip kube-proxy
			setpriv --bounding-set=-sys_admin --inh-caps=-sys_admin "$0" demo; nft list tables`
		output, err := exec.Command("unshare", "--net", "sh", "-ec", script, sluicebin.Path()).CombinedOutput()
		expected := regexp.MustCompile(`(?s)userspace mode.*127\.0\.0\.1.*still answered.*\d{3} requests, none failed.*ejects it.*changed.\ntable ip kube-proxy\n$`)
		if err != nil || !expected.Match(output) {
			t.Errorf("%v\n%s", err, output)
		}
	})
	t.Run("unknown mode", func(t *testing.T) {
		if output, err := run(t, nil, "--proxy-mode=pigeon"); err == nil || !strings.Contains(output, `"pigeon"`) {
			t.Errorf("expected a failure that names the mode, got %v\n%s", err, output)
		}
	})
}
