//go:build linux && e2e

package e2e

import (
	"errors"
	"fmt"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"sluice/internal/linux/testbed"
	"sluice/test/framework/sandbox"
)

// node adds containerd and kubelet to the network namespace of a testbed's node.
type node struct {
	*testbed.Node
	initProcess *exec.Cmd
}

// readTestData returns a file of testdata, after applying pairs of old and new text.
func readTestData(name string, replacements ...string) string {
	return strings.NewReplacer(replacements...).Replace(string(sandbox.Must(os.ReadFile("testdata/" + name))))
}

// writeConfig writes what node.sh mounts at /etc/node.
func (n *node) writeConfig(kubeconfig string) error {
	directory := getStatePath(n.Name, "config")
	err := errors.Join(os.MkdirAll(directory, 0o755), os.MkdirAll(getStatePath("logs", n.Name), 0o755), os.Mkdir(n.getCgroupPath(), 0o755))
	for name, content := range map[string]string{
		"kubeconfig":      kubeconfig,
		"kubelet.yaml":    readTestData("kubelet.yaml"),
		"containerd.toml": readTestData("containerd.toml"),
		"cni.conflist":    readTestData("cni.conflist", "POD_CIDR_V4", n.PodCIDR[testbed.IPv4].String(), "POD_CIDR_V6", n.PodCIDR[testbed.IPv6].String()),
	} {
		err = errors.Join(err, os.WriteFile(filepath.Join(directory, name), []byte(content), 0o600))
	}
	return err
}

func (n *node) getCgroupPath() string { return filepath.Join(os.Getenv(cgroupVar), n.Name) }

// startInit boots the node. Its processes end with the sandbox.
func (n *node) startInit() error {
	var networkNamespace *os.File
	if err := n.Do(func() (err error) { networkNamespace, err = os.Open("/proc/thread-self/ns/net"); return err }); err != nil {
		return err
	}
	defer networkNamespace.Close()
	cgroup := sandbox.Must(os.Open(n.getCgroupPath()))
	defer cgroup.Close()
	log := sandbox.Must(os.Create(getStatePath("logs", n.Name, "init.log")))
	defer log.Close()

	n.initProcess = exec.Command("nsenter", "--net=/proc/self/fd/3", "bash", "testdata/node.sh", n.Name,
		fmt.Sprintf("%s,%s", n.IP[testbed.IPv4], n.IP[testbed.IPv6]), getStatePath(n.Name), getStatePath("shared"), getStatePath("logs", n.Name))
	n.initProcess.Stdout, n.initProcess.Stderr, n.initProcess.ExtraFiles = log, log, []*os.File{networkNamespace}
	n.initProcess.SysProcAttr = &syscall.SysProcAttr{
		Cloneflags:  syscall.CLONE_NEWNS | syscall.CLONE_NEWPID | syscall.CLONE_NEWUTS | syscall.CLONE_NEWIPC | syscall.CLONE_NEWCGROUP,
		UseCgroupFD: true, CgroupFD: int(cgroup.Fd()),
	}
	return n.initProcess.Start()
}

// reboot kills every process of the node, and boots it with only its disk and its uplink preserved.
func (n *node) reboot() error {
	if err := n.initProcess.Process.Kill(); err != nil {
		return err
	}
	_ = n.initProcess.Wait() // reports the signal
	if _, err := n.Run("sh", "-ec", "ip link delete cni0; nft flush ruleset; conntrack -F; sysctl -w net.ipv4.conf.all.route_localnet=0"); err != nil {
		return err
	}
	// Deleting the cgroup detaches its BPF programs.
	if err := errors.Join(removeCgroup(n.getCgroupPath()), os.Mkdir(n.getCgroupPath(), 0o755)); err != nil {
		return err
	}
	return n.startInit()
}

// kubeProxy stands for kubeadm's kube-proxy where a mode of Sluice is expected.
const kubeProxy = "kube-proxy"

// checkProxy returns an error unless the node is served by kubeProxy, or by Sluice in expectedMode and without kube-proxy's rules.
func (n *node) checkProxy(expectedMode string) error {
	if status, body, err := n.Get("http://127.0.0.1:10256/livez"); status != http.StatusOK {
		return fmt.Errorf("%s: /livez returned %d %q: %w", n.Name, status, body, err)
	}
	for _, program := range []string{"iptables-nft-save", "ip6tables-nft-save"} { // kube-proxy syncs each family separately
		natRules, err := n.Run(program, "-t", "nat")
		if err != nil {
			return err
		}
		if hasChains := strings.Contains(natRules, ":KUBE-SVC-"); hasChains != (expectedMode == kubeProxy) {
			return fmt.Errorf("%s: %s lists KUBE-SVC chains: %t, expected the proxy %s", n.Name, program, hasChains, expectedMode)
		}
	}
	if expectedMode == kubeProxy {
		expectedMode = "iptables"
	}
	if _, mode, err := n.Get("http://127.0.0.1:10249/proxyMode"); mode != expectedMode {
		return fmt.Errorf("%s: /proxyMode returned %q, expected %q: %w", n.Name, mode, expectedMode, err)
	}
	return nil
}

func requireProxy(t *testing.T, expectedMode string, nodes ...*node) {
	t.Helper()
	for _, n := range nodes {
		sandbox.RequireNoError(t, waitUntil(func() error { return n.checkProxy(expectedMode) }))
	}
}

func requireNoSluiceRules(t *testing.T, n *node) {
	t.Helper()
	rules := sandbox.Must(n.Run("sh", "-ec", "nft list tables; iptables-nft-save; ip6tables-nft-save"))
	if strings.Contains(strings.ToLower(rules), "sluice") {
		t.Fatalf("%s has rules of Sluice:\n%s", n.Name, rules)
	}
}
