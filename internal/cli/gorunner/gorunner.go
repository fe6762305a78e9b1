// Package gorunner stands in for /go-runner, the entry point of kube-proxy's image.
// It runs a command and copies its output to a log file, for manifests that have no shell.
package gorunner

import (
	"errors"
	"flag"
	"fmt"
	"io"
	"os"
	"os/exec"
	"os/signal"
	"slices"
	"strings"
	"syscall"
)

// Name is the program name that selects this package.
const Name = "go-runner"

const (
	logFileFlag        = "log-file"
	alsoStdoutFlag     = "also-stdout"
	redirectStderrFlag = "redirect-stderr"
)

// Accepts reports whether args start with one of go-runner's flags or with a program.
// The image's entry point passes any other arguments to Sluice.
func Accepts(args []string) bool {
	if len(args) == 0 {
		return false
	}
	if strings.HasPrefix(args[0], "-") {
		name, _, _ := strings.Cut(strings.TrimLeft(args[0], "-"), "=")
		return args[0] == "--" || slices.Contains([]string{logFileFlag, alsoStdoutFlag, redirectStderrFlag}, name)
	}
	_, err := exec.LookPath(args[0])
	return err == nil || strings.Contains(args[0], "/")
}

// Main runs the command in args and returns its exit status, which is 128 plus the number of a signal that ended it.
func Main(args []string) int {
	err := run(args)
	if exit, exited := errors.AsType[*exec.ExitError](err); exited {
		if status, ok := exit.Sys().(syscall.WaitStatus); ok && status.Signaled() {
			return 128 + int(status.Signal())
		}
		return exit.ExitCode()
	}
	if err != nil {
		fmt.Fprintln(os.Stderr, Name+":", err)
		return 1
	}
	return 0
}

func run(args []string) error {
	flags := flag.NewFlagSet(Name, flag.ContinueOnError)
	logPath := flags.String(logFileFlag, "", "Append the command's output to this file.")
	alsoStdout := flags.Bool(alsoStdoutFlag, false, "With --log-file, write the output to stdout too.")
	redirectStderr := flags.Bool(redirectStderrFlag, true, "Treat stderr as stdout.")
	if err := flags.Parse(args); err != nil {
		return err
	}
	if flags.NArg() == 0 {
		return errors.New("no command follows the flags")
	}
	cmd := exec.Command(flags.Arg(0), flags.Args()[1:]...)
	cmd.Stdin, cmd.Stdout, cmd.Stderr = os.Stdin, os.Stdout, os.Stderr
	if *logPath != "" {
		logFile, err := os.OpenFile(*logPath, os.O_APPEND|os.O_CREATE|os.O_WRONLY, 0o644)
		if err != nil {
			return fmt.Errorf("--%s: %w", logFileFlag, err)
		}
		defer logFile.Close()
		cmd.Stdout = logFile
		if *alsoStdout {
			cmd.Stdout = teeWriter{logFile, os.Stdout}
		}
	}
	if *redirectStderr {
		cmd.Stderr = cmd.Stdout
	}
	return runWithSignals(cmd)
}

func runWithSignals(cmd *exec.Cmd) error {
	signals := make(chan os.Signal, 4)
	signal.Notify(signals, syscall.SIGHUP, syscall.SIGINT, syscall.SIGQUIT, syscall.SIGTERM)
	defer signal.Stop(signals)
	if err := cmd.Start(); err != nil {
		return err
	}
	exited := make(chan error)
	go func() { exited <- cmd.Wait() }()
	for {
		select {
		case received := <-signals:
			_ = cmd.Process.Signal(received) // it fails only if the command has exited
		case err := <-exited:
			return err
		}
	}
}

// teeWriter ignores write errors. With io.MultiWriter, a full disk would close the pipe and end the proxy with SIGPIPE.
type teeWriter [2]io.Writer

func (w teeWriter) Write(data []byte) (int, error) {
	for _, writer := range w {
		_, _ = writer.Write(data)
	}
	return len(data), nil
}
