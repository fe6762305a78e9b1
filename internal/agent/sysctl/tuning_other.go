//go:build !linux

package sysctl

import "sluice/internal/config"

// Apply does nothing: only Linux has the settings.
func Apply(*config.Config, Groups) error { return nil }

// SetOOMScore does nothing: only Linux has the setting.
func SetOOMScore(int) error { return nil }
