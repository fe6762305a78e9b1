//go:build linux

package testbed

import (
	"errors"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"syscall"

	"golang.org/x/sys/unix"
)

// cgroup is the directory of a version 2 cgroup. Without root there is none: it is
// empty, and its methods do nothing.
//
// A socket belongs to the cgroup of the thread that creates it. The cgroups
// below the sandbox's are threaded, so one process can be in all of them.
type cgroup string

func newSandboxCgroup() cgroup {
	membership, err := os.ReadFile("/proc/self/cgroup")
	if err != nil || os.Geteuid() != 0 {
		return ""
	}
	_, own, _ := strings.Cut(string(membership), "0::")
	for _, root := range []string{"/sys/fs/cgroup", "/sys/fs/cgroup/unified"} {
		var stat unix.Statfs_t
		if unix.Statfs(root, &stat) != nil || stat.Type != unix.CGROUP2_SUPER_MAGIC {
			continue
		}
		if dir, err := os.MkdirTemp(filepath.Join(root, strings.TrimSpace(own)), "sluice-lab-"); err == nil {
			return cgroup(dir)
		}
	}
	return ""
}

// HasCgroups reports whether each node has a cgroup root and a BPF file system of its own.
func HasCgroups() bool { return os.Getenv(sandboxVar) != "" }

// CanUseBPF returns an error if a node cannot have BPF programs of its own.
func CanUseBPF() error {
	if !HasCgroups() {
		return errors.New("BPF programs need root and cgroup v2")
	}
	_, err := os.Stat("/sys/kernel/btf/vmlinux")
	return err
}

func (c cgroup) getFilePath(name string) string { return filepath.Join(string(c), name) }

func (c cgroup) createChild(name string) (cgroup, error) {
	if c == "" {
		return "", nil
	}
	dir, err := os.MkdirTemp(string(c), name+"-")
	if err != nil {
		return "", err
	}
	return cgroup(dir), os.WriteFile(cgroup(dir).getFilePath("cgroup.type"), []byte("threaded"), 0)
}

// join moves the calling thread.
func (c cgroup) join() error {
	if c == "" {
		return nil
	}
	return os.WriteFile(c.getFilePath("cgroup.threads"), []byte("0"), 0)
}

// start starts cmd inside the cgroup.
func (c cgroup) start(cmd *exec.Cmd, start func(*exec.Cmd) error) error {
	if c == "" {
		return start(cmd)
	}
	dir, err := os.Open(string(c))
	if err != nil {
		return err
	}
	defer dir.Close()
	if cmd.SysProcAttr == nil {
		cmd.SysProcAttr = &syscall.SysProcAttr{}
	}
	cmd.SysProcAttr.UseCgroupFD, cmd.SysProcAttr.CgroupFD = true, int(dir.Fd())
	return start(cmd)
}

// remove deletes the cgroup and those below it, as far as they are empty.
func (c cgroup) remove() {
	var dirs []string
	_ = filepath.WalkDir(string(c), func(path string, entry fs.DirEntry, err error) error {
		if err == nil && entry.IsDir() {
			dirs = append(dirs, path)
		}
		return nil
	})
	for _, dir := range slices.Backward(dirs) {
		_ = unix.Rmdir(dir)
	}
}
