//go:build !linux

package registry

import (
	"context"

	"sluice/internal/config"
)

// autoModes lists the modes to try when none is set.
var autoModes = []config.Mode{config.Userspace}

func compareKernel(kernelVersion) (release string, isOlder bool) { return "", false }

func newKernelPlanes(*config.Config, func()) []Plane { return nil }

func newAuxiliaryPlanes(*config.Config, *ModeSpec, bool) []Plane { return nil }

// Unprivileged is true only if the settings say so: here an ordinary user has nothing to leave out.
func Unprivileged(cfg *config.Config) bool { return cfg.Userspace.ListenOnly }

// Prepare has nothing to do.
func Prepare(*config.Config) error { return nil }

// TakeOver has nothing to do: Sluice knows kube-proxy's state only on Linux.
func TakeOver(context.Context, *config.Config) error { return nil }

// PrepareTakeOver has nothing to prepare.
func PrepareTakeOver(context.Context, *config.Config) error { return nil }

// RemoveKubeProxy has nothing to do either.
func RemoveKubeProxy(context.Context, *config.Config) error { return nil }

// FindKubeProxy finds nothing.
func FindKubeProxy(context.Context) ([]string, error) { return nil, nil }

// RemoveNamedProxies has nothing to do.
func RemoveNamedProxies(*config.Config) error { return nil }

// HasUnclaimedJumps is false, since only Linux has iptables.
func HasUnclaimedJumps(context.Context) bool { return false }
