//go:build !linux

package userspace

// checkAmbient finds nothing: Istio's ambient mode is detected only on Linux.
func checkAmbient() error { return nil }
