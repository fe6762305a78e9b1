//go:build linux

package packaging

import (
	"errors"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"syscall"
	"testing"

	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/layout"
	"github.com/google/go-containerregistry/pkg/v1/match"
	"github.com/google/go-containerregistry/pkg/v1/partial"
	"golang.org/x/sys/unix"
	corev1 "k8s.io/api/core/v1"

	"sluice/internal/linux/testbed"
	"sluice/test/framework/sandbox"
)

// unpackImage follows the archive's index to its one platform, as a runtime would.
func unpackImage(t *testing.T) (root string, config v1.Config) {
	requireProgram(t, "apt-get")
	layoutDirectory, root := t.TempDir(), t.TempDir()
	runProgram(t, "tar", "-xf", getReleasePath("sluice-image.tar"), "--no-same-owner", "-C", layoutDirectory)
	index := sandbox.Must(layout.ImageIndexFromPath(layoutDirectory))
	image := sandbox.Must(partial.FindImages(sandbox.Must(index.ImageIndex(sandbox.Must(index.IndexManifest()).Manifests[0].Digest)),
		match.Platforms(v1.Platform{OS: "linux", Architecture: runtime.GOARCH})))[0]
	for _, layer := range sandbox.Must(image.Manifest()).Layers {
		runProgram(t, "tar", "-xzf", filepath.Join(layoutDirectory, "blobs/sha256", layer.Digest.Hex), "--no-same-owner", "-C", root)
	}
	return root, sandbox.Must(image.ConfigFile()).Config
}

// container is a process in the image's file system.
type container struct {
	cmd *exec.Cmd
	log string
}

func (c *container) readOutput() string { return string(sandbox.Must(os.ReadFile(c.log))) }

var capabilities = map[corev1.Capability]uintptr{"NET_ADMIN": unix.CAP_NET_ADMIN, "NET_RAW": unix.CAP_NET_RAW}

// startContainer does a runtime's work for a container on the node's network.
// mounts maps the container's paths to the node's.
func startContainer(t *testing.T, node *testbed.Node, spec corev1.Container, mounts map[string]string) *container {
	root, image := unpackImage(t)
	if len(spec.Command) == 0 {
		spec.Command = image.Entrypoint
	}
	cmd := &exec.Cmd{Path: spec.Command[0], Env: image.Env, Dir: "/", SysProcAttr: &syscall.SysProcAttr{Chroot: root}}
	var expansions []string
	for _, env := range spec.Env {
		if env.ValueFrom != nil && env.ValueFrom.FieldRef.FieldPath == "spec.nodeName" {
			env.Value = node.Name
		}
		cmd.Env = append(cmd.Env, env.Name+"="+env.Value)
		expansions = append(expansions, "$("+env.Name+")", env.Value)
	}
	for _, arg := range slices.Concat(spec.Command, spec.Args) {
		cmd.Args = append(cmd.Args, strings.NewReplacer(expansions...).Replace(arg))
	}
	log := sandbox.Must(os.Create(filepath.Join(t.TempDir(), "log")))
	defer log.Close()
	cmd.Stdout, cmd.Stderr = log, log
	sandbox.RequireNoError(t, node.Do(func() error {
		if err := dropPrivileges(root, mounts, spec.SecurityContext); err != nil {
			return err
		}
		return cmd.Start()
	}))
	c := &container{cmd, log.Name()}
	t.Cleanup(func() {
		_, _ = cmd.Process.Kill(), cmd.Wait() // it may have ended
		if t.Failed() {
			t.Logf("log of container %s:\n%s", spec.Name, c.readOutput())
		}
	})
	return c
}

// dropPrivileges changes the calling thread, and so the process that it starts.
func dropPrivileges(root string, mounts map[string]string, security *corev1.SecurityContext) error {
	if err := unix.Unshare(unix.CLONE_NEWNS); err != nil {
		return err
	}
	err := errors.Join(bindMount(root, root), bindMount("/proc", root+"/proc"), bindMount("/sys", root+"/sys"), bindMount("/dev", root+"/dev"))
	for target, source := range mounts {
		err = errors.Join(err, bindMount(source, root+target))
	}
	if security.ReadOnlyRootFilesystem != nil && *security.ReadOnlyRootFilesystem {
		err = errors.Join(err, remountReadOnly(root))
	}
	if security.Privileged != nil && *security.Privileged {
		return err
	}
	err = errors.Join(err, bindMount("/proc/sys", root+"/proc/sys"), remountReadOnly(root+"/proc/sys"), remountReadOnly(root+"/sys"))
	for capability := range uintptr(unix.CAP_LAST_CAP + 1) {
		if !slices.ContainsFunc(security.Capabilities.Add, func(name corev1.Capability) bool { return capabilities[name] == capability }) {
			_ = unix.Prctl(unix.PR_CAPBSET_DROP, capability, 0, 0, 0) // an older kernel has fewer
		}
	}
	return err
}

func bindMount(source, target string) error {
	info, err := os.Stat(source)
	switch {
	case err != nil:
	case info.IsDir():
		err = os.MkdirAll(target, 0o755)
	default:
		err = os.WriteFile(target, nil, 0o644)
	}
	if err != nil {
		return err
	}
	return os.NewSyscallError("mounting "+target, unix.Mount(source, target, "", unix.MS_BIND|unix.MS_REC, ""))
}

func remountReadOnly(path string) error {
	return unix.MountSetattr(unix.AT_FDCWD, path, 0, &unix.MountAttr{Attr_set: unix.MOUNT_ATTR_RDONLY})
}

func TestImageHasWhatTheModesRun(t *testing.T) {
	node := sandbox.Must(sandbox.New(t).AddNode("node", testbed.NodeOptions{}))
	const script = `
		for tool in iptables-nft ip6tables-nft iptables-legacy ip6tables-legacy; do
			$tool -t nat -A OUTPUT -p udp --dport 9 -m comment --comment "by $tool" -m statistic --mode random --probability 1 -j DNAT --to-destination :10
			$tool-save >/tmp/saved
			$tool-restore </tmp/saved
			$tool -t nat -S OUTPUT
		done
		modprobe --version
		kube-proxy --version
		read first </etc/ssl/certs/ca-certificates.crt; echo "$first"`
	c := startContainer(t, node, corev1.Container{
		Name: "tools", Command: []string{"/bin/sh", "-ec", script}, SecurityContext: &corev1.SecurityContext{Privileged: new(true)},
	}, nil)
	sandbox.RequireNoError(t, c.cmd.Wait())
	for _, expected := range []string{"by iptables-nft", "by ip6tables-nft", "by iptables-legacy", "by ip6tables-legacy", "kmod version", version, "BEGIN CERTIFICATE"} {
		if !strings.Contains(c.readOutput(), expected) {
			t.Errorf("the output lacks %q", expected)
		}
	}
}

func TestImageHasDebuggingPrograms(t *testing.T) {
	bed := sandbox.New(t)
	for _, backend := range []string{"nft", "legacy"} {
		script := `
			ip6tables-$0 -t mangle -N KUBE-IPTABLES-HINT
			iptables-$0 -N SLUICE-FORWARD
			iptables-save
			ip6tables-save -t mangle
			nft 'add table ip debugged; add chain ip debugged c; add rule ip debugged c tcp dport ssh'
			nft list ruleset
			conntrack -I -p udp -s 192.0.2.1 -d 192.0.2.2 --sport 1 --dport 53 -t 60
			conntrack -L`
		c := startContainer(t, sandbox.Must(bed.AddNode(backend, testbed.NodeOptions{})), corev1.Container{
			Name: backend, Command: []string{"/bin/sh", "-ec", script, backend}, SecurityContext: &corev1.SecurityContext{Privileged: new(true)},
		}, nil)
		sandbox.RequireNoError(t, c.cmd.Wait())
		for _, expected := range []string{":SLUICE-FORWARD", ":KUBE-IPTABLES-HINT", "tcp dport 22", "dport=53"} {
			if !strings.Contains(c.readOutput(), expected) {
				t.Errorf("with the %s back end, the output lacks %q", backend, expected)
			}
		}
	}
}
