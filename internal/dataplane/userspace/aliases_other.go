//go:build !windows

package userspace

import "syscall"

const errNoSuchAddress = syscall.EADDRNOTAVAIL

// SystemAliases is nil: only on Windows are addresses added.
func SystemAliases() *Aliases { return nil }
