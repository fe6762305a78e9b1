//go:build linux

// Package kernel provides the Linux release, conntrack status bits, and conversions to the kernel's units and byte order.
package kernel

import (
	"encoding/binary"
	"fmt"
	"time"

	"golang.org/x/sys/unix"
)

// Bits of a tracked connection's status, from linux/netfilter/nf_conntrack_common.h.
const (
	StatusSeenReply = 1 << 1
	StatusConfirmed = 1 << 3 // the entry is in the table, so this is not the connection's first packet
	StatusSNAT      = 1 << 4
	StatusDNAT      = 1 << 5
)

// Release is a version as uname gives it. It is for the changes of behaviour that no probe can find.
type Release string

// GetRelease returns this machine's release.
func GetRelease() Release {
	var system unix.Utsname
	_ = unix.Uname(&system) // it fails only for a bad pointer
	return Release(unix.ByteSliceToString(system.Release[:]))
}

// Before reports whether the release is older than a version.
func (r Release) Before(major, minor int) bool {
	var hasMajor, hasMinor int
	_, err := fmt.Sscanf(string(r), "%d.%d", &hasMajor, &hasMinor)
	return err == nil && (hasMajor < major || hasMajor == major && hasMinor < minor)
}

// RoundUpToSeconds rounds a timeout up, since the kernel would not take 0 for a short one.
func RoundUpToSeconds(d time.Duration) int { return int((d + time.Second - 1) / time.Second) }

// SwapPort converts a port to the network's byte order, and back.
func SwapPort(port uint16) uint16 {
	return binary.NativeEndian.Uint16([]byte{byte(port >> 8), byte(port)})
}
