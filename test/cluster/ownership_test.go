//go:build linux

package cluster

import (
	"errors"
	"fmt"
	"net/http"
	"os"
	"os/exec"
	"slices"
	"strings"
	"syscall"
	"testing"

	"sluice/internal/linux/testbed"
	"sluice/test/framework/sandbox"
	"sluice/test/framework/sluicebin"
)

const (
	waitingLog  = "Waiting for another proxy"
	fullSyncLog = "Full sync complete"
	cleanupLog  = "Removed what kube-proxy left"
)

var disabledPorts = []string{"--healthz-bind-address=", "--metrics-bind-address="}

// startContainer runs a proxy that shares only the node's network namespace, as a pod does.
func (c *cluster) startContainer(path string, args ...string) *testbed.Process {
	cmd := exec.Command("sh", slices.Concat([]string{
		"-ec", `mount --make-rprivate /; mount -t proc proc /proc; mkdir -p /run/sluice; mount -t tmpfs tmpfs /run/sluice; exec "$@"`, "sh",
		path, "--hostname-override=node", "--kubeconfig=" + c.api.Kubeconfig, "--conntrack-max-per-core=0", "--oom-score-adj=0",
	}, args)...)
	cmd.SysProcAttr = &syscall.SysProcAttr{Cloneflags: syscall.CLONE_NEWPID | syscall.CLONE_NEWNS}
	process := sandbox.Must(c.node.Start(cmd))
	c.Cleanup(func() {
		if c.Failed() {
			c.Logf("log of %s:\n%s", path, process.Log())
		}
	})
	return process
}

// execInContainer runs a command of Sluice's as kubelet runs a probe.
func (c *cluster) execInContainer(container *testbed.Process, command string) (string, error) {
	return c.node.Run("nsenter", fmt.Sprint("--target=", container.PID()), "--mount", "--pid", sluicebin.Path(), command)
}

func (c *cluster) waitUntilReady(container *testbed.Process) {
	c.Helper()
	c.waitUntil(func() error {
		_, err := c.execInContainer(container, "ready")
		return err
	})
}

func (c *cluster) waitForLog(process *testbed.Process, text string, count int) {
	c.Helper()
	c.waitUntil(func() error {
		if strings.Count(process.Log(), text) >= count {
			return nil
		}
		return errors.Join(fmt.Errorf("%s has not logged %q %d times", process.Name, text, count), process.Alive())
	})
}

func (c *cluster) assertNotLogged(process *testbed.Process, texts ...string) {
	c.Helper()
	for _, text := range texts {
		if strings.Contains(process.Log(), text) {
			c.Errorf("%s has logged %q", process.Name, text)
		}
	}
}

func findKubeProxy(t *testing.T) string {
	path, err := exec.LookPath("kube-proxy")
	sandbox.Require(t, "kube-proxy", err)
	return path
}

func TestSurgeFailsNoRequest(t *testing.T) {
	c := newCluster(t)
	service := c.addService(1, "", c.red)
	old := c.startContainer(sluicebin.Path(), disabledPorts...)
	c.waitForReply(service, c.red)
	defer c.startLoad(service)()

	broken := c.startContainer(sluicebin.Path(), "--master=https://127.0.0.1:1")
	c.waitForLog(broken, waitingLog, 1)
	c.waitUntil(func() error {
		if out, _ := c.execInContainer(broken, "ready"); !strings.Contains(out, "not ready: not yet synced") {
			return fmt.Errorf("a release that cannot sync: got %q", out)
		}
		return nil
	})
	sandbox.RequireNoError(t, broken.Stop())

	for _, mode := range []string{"userspace", "iptables", "nftables"} {
		next := c.startContainer(sluicebin.Path(), "--proxy-mode="+mode, "--conntrack-udp-timeout=77s")
		c.waitUntilReady(next)
		if out, err := c.execInContainer(next, "status"); err == nil || !strings.Contains(out, "another Sluice process") {
			t.Errorf("status while waiting: %v:\n%s", err, out)
		}
		c.assertNotLogged(next, fullSyncLog, "Set sysctl")
		sandbox.RequireNoError(t, old.Stop())
		c.waitForLog(next, fullSyncLog, 1)
		c.waitForHealth(http.StatusOK, "/healthz", "/readyz")
		c.waitUntilReady(next)
		old = next
	}
}

func TestSurgeFromKubeProxyAndBack(t *testing.T) {
	kubeProxyPath := findKubeProxy(t)
	c := newCluster(t)
	service := c.addService(1, "", c.red)
	kubeProxy := c.startContainer(kubeProxyPath)
	c.waitForReply(service, c.red)
	defer c.startLoad(service)()

	sluice := c.startContainer(sluicebin.Path(), "--iptables-sync-period=1s")
	c.waitUntilReady(sluice)
	c.assertNotLogged(sluice, fullSyncLog)
	kubeProxy.Kill()
	c.waitForLog(sluice, cleanupLog, 1)

	// This kube-proxy cannot bind its ports, and so shows only by its rules.
	kubeProxy = c.startContainer(kubeProxyPath)
	c.waitForLog(sluice, "yielding the node", 1)
	c.waitUntilReady(sluice)
	if count := strings.Count(sluice.Log(), cleanupLog); count != 1 {
		t.Errorf("Sluice removed kube-proxy's rules %d times, expected once", count)
	}
	c.setBackend(1, c.blue)
	c.waitForReply(service, c.blue)

	kubeProxy.Kill()
	c.waitForLog(sluice, cleanupLog, 2)
	c.setBackend(1, c.red)
	c.waitForReply(service, c.red)
}

func TestKubeProxyOnOtherPortsAndItsLateRules(t *testing.T) {
	kubeProxyProgram := testbed.Proxy{Path: findKubeProxy(t), Args: []string{"--healthz-bind-address=", "--metrics-bind-address=127.0.0.1:9000"}}
	c := newCluster(t)
	kubeProxyProgram.Kubeconfig = c.api.Kubeconfig
	service := c.addService(1, "", c.red)
	kubeProxy := sandbox.StartProxy(t, c.node, kubeProxyProgram)
	c.waitForReply(service, c.red)
	defer c.startLoad(service)()
	sluice := c.start("--iptables-sync-period=5s")
	c.waitForLog(sluice, "kube-proxy with PID", 1)
	if _, err := c.node.Run("test", "-e", "/run/sluice"); err == nil {
		t.Error("a waiting process created its admin socket")
	}
	sandbox.Must(c.node.Run("sh", "-ec", "iptables-save -t nat >"+c.bed.Path("snapshot")))
	kubeProxy.Kill()
	c.waitForLog(sluice, cleanupLog, 1)
	c.setBackend(1, c.blue)
	c.waitForReply(service, c.blue)

	sandbox.RequireNoError(t, sluice.Signal(syscall.SIGSTOP))
	sandbox.Must(c.node.Run("iptables-restore", c.bed.Path("snapshot")))
	c.waitForReply(service, c.red)
	sandbox.RequireNoError(t, sluice.Signal(syscall.SIGCONT))
	if out, err := c.node.Run(sluicebin.Path(), "verify"); err == nil && !strings.Contains(out, "in kube-proxy") {
		t.Errorf("verify passed with no mention of kube-proxy:\n%s", out)
	}
	c.waitForLog(sluice, cleanupLog, 2)
	c.waitForReply(service, c.blue)
	c.waitForCommand("verify", true, "agrees")
}

func TestUnprivilegedProcessCannotBlockTheProxy(t *testing.T) {
	if os.Geteuid() != 0 || !testbed.HasCgroups() {
		t.Skip("it needs real root, to run a process as another user")
	}
	c := newCluster(t)
	service := c.addService(1, "", c.red)
	// A copy of the binary, run by an ordinary user, has a proxy's name, ports and admin socket.
	sandbox.Must(c.node.Run("sh", "-ec", fmt.Sprintf("install -d -m 777 /run/sluice /run/user; install -m 755 %s /run/user/kube-proxy; echo \"# no objects\" >/run/user/empty.yaml", sluicebin.Path())))
	unprivilegedProxy := sandbox.Must(c.node.Start(exec.Command("setpriv", "--reuid=65534", "--regid=65534", "--clear-groups",
		"/run/user/kube-proxy", "--proxy-mode=userspace", "--manifests=/run/user/empty.yaml", "--admin-socket=/run/sluice/admin.sock")))
	c.waitForLog(unprivilegedProxy, fullSyncLog, 1)
	sluice := c.start()
	c.waitForReply(service, c.red)
	c.assertNotLogged(sluice, waitingLog)
}
