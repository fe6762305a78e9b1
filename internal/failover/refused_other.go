//go:build !windows

package failover

import "syscall"

const errRefused = syscall.ECONNREFUSED
