package testbed

import (
	"errors"
	"time"
)

// DefaultTimeout is how long to wait for something that should happen. It allows for emulation.
const DefaultTimeout = time.Minute

// WaitUntil calls check until it succeeds. After DefaultTimeout, it returns the last error.
func WaitUntil(check func() error) error { return WaitUntilTimeout(DefaultTimeout, check) }

// WaitUntilTimeout is WaitUntil with an explicit timeout.
func WaitUntilTimeout(timeout time.Duration, check func() error) error {
	deadline := time.Now().Add(timeout)
	for pause := time.Millisecond; ; pause = min(2*pause, 50*time.Millisecond) {
		err := check()
		if permanent, ok := errors.AsType[permanentError](err); ok {
			return permanent.error
		}
		if err == nil || time.Now().After(deadline) {
			return err
		}
		time.Sleep(pause)
	}
}

// Permanent marks an error that a retry cannot resolve, so that WaitUntil returns it immediately.
func Permanent(err error) error { return permanentError{err} }

type permanentError struct{ error }
