//go:build linux

package testbed

import (
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"os/signal"
	"runtime"
	"syscall"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

const (
	// Self is the path of the running program, even if its file is hidden or gone.
	Self = "/proc/self/exe"

	// scratchDirectory is in memory and ends with the sandbox. Every host sees it.
	scratchDirectory = "/run/lab"

	// sandboxVar marks the re-run. Its value is the sandbox's cgroup, if it has one.
	sandboxVar = "SLUICE_LAB_SANDBOX"

	// statusForbidden is the exit status of a sandbox that got its namespaces and
	// no rights in them, which is how AppArmor restricts user namespaces.
	statusForbidden = 77
)

// ErrForbidden means that this user may not make a sandbox.
var ErrForbidden = errors.New("this user may not create network namespaces here; use sudo")

// InSandbox reports whether this process is the re-run. Its children are not,
// although they inherit the variable.
func InSandbox() bool {
	_, marked := os.LookupEnv(sandboxVar)
	return marked && os.Getpid() == 1
}

// Sandbox runs body in new network, mount and PID namespaces, so that nothing
// it does touches the machine or outlives it. To get there it re-runs the
// program with the same arguments, which must lead to the same call. If that
// run fails, the first one gets an *exec.ExitError.
func Sandbox(body func() error) error {
	if !InSandbox() {
		return Rerun(os.Args[1:], os.Stdout, os.Stderr)
	}
	if err := setUpSandbox(); errors.Is(err, os.ErrPermission) {
		os.Exit(statusForbidden)
	} else if err != nil {
		return fmt.Errorf("preparing the sandbox: %w", err)
	}
	return body()
}

// Rerun runs this program in a new sandbox, with arguments that lead it to call Sandbox.
func Rerun(args []string, stdout, stderr io.Writer) error {
	runtime.LockOSThread() // the parent of Pdeathsig is a thread
	defer runtime.UnlockOSThread()

	cmd := exec.Command(Self, args...)
	cmd.Args[0], cmd.Stdout, cmd.Stderr = os.Args[0], stdout, stderr
	cmd.SysProcAttr = sandboxAttributes()
	group := newSandboxCgroup()
	defer group.remove()
	cmd.Env = append(os.Environ(), sandboxVar+"="+string(group))

	signals := make(chan os.Signal, 1)
	signal.Notify(signals, os.Interrupt, syscall.SIGTERM, syscall.SIGHUP, syscall.SIGQUIT)
	defer close(signals)
	defer signal.Stop(signals)

	if err := group.start(cmd, (*exec.Cmd).Start); err != nil {
		return fmt.Errorf("%w (%w)", ErrForbidden, err)
	}
	go func() {
		for s := range signals {
			_ = cmd.Process.Signal(s) // it may have just ended
		}
	}()
	err := cmd.Wait()
	if cmd.ProcessState.ExitCode() == statusForbidden {
		return ErrForbidden
	}
	return err
}

func sandboxAttributes() *syscall.SysProcAttr {
	attrs := &syscall.SysProcAttr{
		Cloneflags: unix.CLONE_NEWNET | unix.CLONE_NEWNS | unix.CLONE_NEWPID,
		Pdeathsig:  unix.SIGKILL,
		Setsid:     true, // or Ctrl-C would arrive twice, and reach the proxies too
	}
	if os.Geteuid() != 0 {
		attrs.Cloneflags |= unix.CLONE_NEWUSER
		attrs.UidMappings = []syscall.SysProcIDMap{{HostID: os.Geteuid(), Size: 1}}
		attrs.GidMappings = []syscall.SysProcIDMap{{HostID: os.Getegid(), Size: 1}}
	}
	return attrs
}

func setUpSandbox() error {
	if err := unix.Mount("", "/", "", unix.MS_REC|unix.MS_PRIVATE, ""); err != nil {
		return fmt.Errorf("making mounts private: %w", err)
	}
	return runSteps(
		func() error { return mount("proc", "/proc") },
		func() error { return mount("tmpfs", "/run") },
		func() error { return os.Mkdir(scratchDirectory, 0o755) },
		enableLoopback,
	)
}

func mount(kind, target string) error {
	if err := unix.Mount(kind, target, kind, unix.MS_NOSUID|unix.MS_NODEV, ""); err != nil {
		return fmt.Errorf("mounting %s on %s: %w", kind, target, err)
	}
	return nil
}

func enableLoopback() error {
	return netlink.LinkSetUp(&netlink.Device{LinkAttrs: netlink.LinkAttrs{Name: "lo"}})
}

// runSteps runs steps until one fails.
func runSteps(steps ...func() error) error {
	for _, step := range steps {
		if err := step(); err != nil {
			return err
		}
	}
	return nil
}
