//go:build linux

package testbed

import (
	"bytes"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"syscall"
	"time"
)

// Run runs a command inside the host, and returns its output.
func (h *Host) Run(name string, args ...string) (string, error) {
	var output bytes.Buffer
	cmd := exec.Command(name, args...)
	cmd.Stdout, cmd.Stderr = &output, &output
	if err := h.Do(cmd.Run); err != nil {
		return output.String(), fmt.Errorf("%s: %s: %w\n%s", h.Name, cmd, err, &output)
	}
	return output.String(), nil
}

// Process is a program that runs inside a host until it is stopped or the testbed closes.
type Process struct {
	Name string // the program and its host

	cmd    *exec.Cmd
	cgroup cgroup
	log    string
	done   chan struct{}
	err    error // set before done is closed
}

// Start starts a command inside the host, in a cgroup of its own, and keeps its output.
func (h *Host) Start(cmd *exec.Cmd) (*Process, error) {
	program := filepath.Base(cmd.Path)
	log, err := os.CreateTemp(h.bed.dir, program+"-*.log")
	if err != nil {
		return nil, err
	}
	defer log.Close()
	cmd.Stdout, cmd.Stderr = log, log
	p := &Process{Name: program + " on " + h.Name, cmd: cmd, log: log.Name(), done: make(chan struct{})}
	if p.cgroup, err = h.cgroup.createChild(program); err != nil {
		return nil, err
	}
	if err := p.cgroup.start(cmd, func(cmd *exec.Cmd) error { return h.runInline(cmd.Start) }); err != nil {
		return nil, err
	}
	go func() {
		p.err = cmd.Wait()
		close(p.done)
	}()
	h.addCloser(p)
	return p, nil
}

// PID is the process's id in the sandbox's /proc.
func (p *Process) PID() int { return p.cmd.Process.Pid }

// Log returns what the process has written so far.
func (p *Process) Log() string {
	text, err := os.ReadFile(p.log)
	if err != nil {
		return err.Error()
	}
	return string(text)
}

// Signal sends the process a signal.
func (p *Process) Signal(s os.Signal) error { return p.cmd.Process.Signal(s) }

// Alive returns an error if the process has ended. The error is marked Permanent.
func (p *Process) Alive() error {
	select {
	case <-p.done:
		return Permanent(fmt.Errorf("%s has ended: %s", p.Name, p.cmd.ProcessState))
	default:
		return nil
	}
}

// Wait waits for the process to end, and returns an error unless it succeeded.
func (p *Process) Wait() error {
	select {
	case <-p.done:
		if p.err != nil {
			return fmt.Errorf("%s: %w", p.Name, p.err)
		}
		return nil
	case <-time.After(DefaultTimeout):
		return fmt.Errorf("%s has not ended", p.Name)
	}
}

// Stop sends SIGTERM and waits.
func (p *Process) Stop() error {
	_ = p.Signal(syscall.SIGTERM) // if it has ended already, Wait says how
	return p.Wait()
}

// Kill sends SIGKILL and waits.
func (p *Process) Kill() {
	_ = p.Signal(syscall.SIGKILL) // it may have ended already
	<-p.done
}

// Close is Kill.
func (p *Process) Close() error {
	p.Kill()
	return nil
}

// CPU is the time used so far by the process and its children, in the kernel too. It needs HasCgroups.
func (p *Process) CPU() (time.Duration, error) {
	if p.cgroup == "" {
		return 0, errors.New("measuring CPU time needs root and cgroup v2")
	}
	stat, err := os.ReadFile(p.cgroup.getFilePath("cpu.stat"))
	if err != nil {
		return 0, err
	}
	var microseconds int64
	_, err = fmt.Sscanf(string(stat), "usage_usec %d", &microseconds)
	return time.Duration(microseconds) * time.Microsecond, err
}
