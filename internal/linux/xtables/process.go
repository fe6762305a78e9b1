//go:build linux

package xtables

import (
	"context"
	"fmt"
	"io"
	"os/exec"
	"regexp"
	"strings"
	"time"
)

const (
	// lockWaitSeconds is how long a legacy program waits for the xtables lock.
	lockWaitSeconds = "10"
	// baseTimeout limits a process with a small input. It exceeds lockWaitSeconds, so that a held lock is reported as such.
	baseTimeout = time.Minute
	// timeoutPerByte extends baseTimeout by a minute for each megabyte of a script, so that a full sync of any size can finish.
	timeoutPerByte = 60 * time.Microsecond
	// saveTimeout limits iptables-save, whose nft back end takes minutes for tens of thousands of chains.
	saveTimeout = 10 * time.Minute
	// pipeCloseTimeout limits the wait for a descendant of a killed process, such as a wrapper script's child, to close its pipes.
	pipeCloseTimeout = time.Second
)

// The programs' exit codes do not tell these apart from a bad rule or a held lock.
var unavailablePattern = regexp.MustCompile(`Permission denied|Operation not permitted|can't open lock file|` +
	`missing kernel module|Table does not exist|Failed to initialize nft|not supported by protocol`)

// command is one run of a tool's program.
type command struct {
	verb    string // "save" or "restore"
	args    []string
	stdin   io.Reader
	stdout  io.Writer
	timeout time.Duration
}

// runCommand runs c to its end, and kills the process when c.timeout expires or ctx is cancelled.
func (t Tool) runCommand(ctx context.Context, c command) error {
	path, err := t.findProgram(c.verb)
	if err != nil {
		return err
	}
	ctx, cancel := context.WithTimeoutCause(ctx, c.timeout, fmt.Errorf("killed after %v: %w", c.timeout, context.DeadlineExceeded))
	defer cancel()
	var stderr strings.Builder
	cmd := exec.CommandContext(ctx, path, c.args...)
	cmd.Stdin, cmd.Stdout, cmd.Stderr, cmd.WaitDelay = c.stdin, c.stdout, &stderr, pipeCloseTimeout
	if err = cmd.Run(); err == nil {
		return nil
	}
	message := strings.Join(strings.Fields(stderr.String()), " ")
	switch {
	case ctx.Err() != nil:
		err = context.Cause(ctx)
	case unavailablePattern.MatchString(message):
		err = ErrUnavailable
	}
	return fmt.Errorf("%s-%s: %w: %.500s", t, c.verb, err, message)
}

// Restore runs a script and leaves alone the chains that it does not name. Each section takes effect atomically.
func (t Tool) Restore(ctx context.Context, script *Script) error {
	if script.Empty() {
		return nil
	}
	return t.restore(ctx, script, nil)
}

func (t Tool) restore(ctx context.Context, script *Script, stdout io.Writer) error {
	return t.runCommand(ctx, command{
		verb: "restore", args: []string{"--noflush", "--wait", lockWaitSeconds}, stdin: script.reader(), stdout: stdout,
		timeout: baseTimeout + time.Duration(script.byteCount())*timeoutPerByte,
	})
}

func (t Tool) save(ctx context.Context, table Table, stdout io.Writer) error {
	return t.runCommand(ctx, command{verb: "save", args: []string{"-t", string(table)}, stdout: stdout, timeout: saveTimeout})
}
