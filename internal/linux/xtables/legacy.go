//go:build linux

package xtables

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"slices"
	"strings"
	"unsafe"

	"golang.org/x/sys/unix"
)

func (t Tool) legacyHasTable(table Table) (bool, error) {
	names, err := os.ReadFile("/proc/thread-self/net/" + [...]string{"ip", "ip6"}[t.Family] + "_tables_names")
	if errors.Is(err, fs.ErrNotExist) { // the module is not loaded
		return false, nil
	}
	return slices.Contains(strings.Fields(string(names)), string(table)), wrapPermissionError(err)
}

// tableInfo is the kernel's struct ipt_getinfo, and ip6t_getinfo too.
type tableInfo struct {
	name                 [32]byte
	hooks                uint32
	hookStarts, hookEnds [5]uint32
	rules, size          uint32
}

// Socket options, the same in both families.
const (
	soGetInfo    = 64
	soGetEntries = 65
)

func (t Tool) legacyGetsockopt(option uintptr, request unsafe.Pointer, size uintptr) error {
	socket, err := unix.Socket([...]int{unix.AF_INET, unix.AF_INET6}[t.Family], unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return wrapPermissionError(err)
	}
	defer unix.Close(socket)
	level, length := [...]uintptr{unix.SOL_IP, unix.SOL_IPV6}[t.Family], uint32(size)
	if _, _, errno := unix.Syscall6(unix.SYS_GETSOCKOPT, uintptr(socket), level, option,
		uintptr(request), uintptr(unsafe.Pointer(&length)), 0); errno != 0 {
		return wrapPermissionError(errno)
	}
	return nil
}

// legacyGetInfo returns nil for a table that does not exist.
func (t Tool) legacyGetInfo(table Table) (*tableInfo, error) {
	if exists, err := t.legacyHasTable(table); !exists { // the query would create it
		return nil, err
	}
	var info tableInfo
	copy(info.name[:], table)
	if err := t.legacyGetsockopt(soGetInfo, unsafe.Pointer(&info), unsafe.Sizeof(info)); err != nil {
		return nil, err
	}
	return &info, nil
}

func (t Tool) legacyStamp(table Table) (string, error) {
	info, err := t.legacyGetInfo(table)
	if info == nil {
		return "", err
	}
	return fmt.Sprint(info.hookStarts, info.hookEnds, info.rules, info.size), nil
}

// StampExcluding is like Stamp for a caller that owns chainCount user-defined chains with ruleCount rules. With
// the legacy back end, where a changed stamp means reading the whole table, the caller's own changes do not alter it.
func (t Tool) StampExcluding(table Table, chainCount, ruleCount int, names ...string) (string, error) {
	if t.Backend != Legacy {
		return t.Stamp(table, names...)
	}
	info, err := t.legacyGetInfo(table)
	if info == nil {
		return "", err
	}
	// Built-in chains come first in the table. A user-defined chain has an entry at each end.
	return fmt.Sprint(info.hookStarts, info.hookEnds, int(info.rules)-ruleCount-2*chainCount), nil
}

func wrapPermissionError(err error) error {
	if errors.Is(err, fs.ErrPermission) {
		return fmt.Errorf("%w: %w", ErrUnavailable, err)
	}
	return err
}
