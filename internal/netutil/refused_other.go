//go:build !windows

package netutil

import "syscall"

// ErrRefused is the error of a connection that the peer has refused.
const ErrRefused = syscall.ECONNREFUSED
