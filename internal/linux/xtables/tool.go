//go:build linux

// Package xtables is the one way in which Sluice runs the iptables programs.
//
// Reading never creates a table or loads a legacy module, and no process is
// started to learn what the kernel can tell directly.
package xtables

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"sync"

	"golang.org/x/sys/unix"

	"sluice/internal/netutil"
)

// Backend is one of the two kernel subsystems in which iptables stores rules.
// Both can hold rules at once, and neither's programs see the other's.
type Backend string

// The back ends, as the programs' names spell them.
const (
	NFT    Backend = "nft"
	Legacy Backend = "legacy"
)

// Table names an iptables table.
type Table string

// The tables that Service proxies use.
const (
	Filter Table = "filter"
	NAT    Table = "nat"
	Mangle Table = "mangle"
)

// ErrUnavailable marks a failure that no retry will fix: the programs, the
// privilege or the kernel's support is missing.
var ErrUnavailable = errors.New("iptables is unavailable")

// Tool is the iptables of one family and back end.
type Tool struct {
	Family  netutil.IPFamily
	Backend Backend
}

// All returns the tools of both families and both back ends.
func All() []Tool {
	return []Tool{{netutil.IPv4, NFT}, {netutil.IPv6, NFT}, {netutil.IPv4, Legacy}, {netutil.IPv6, Legacy}}
}

// ForEachTool calls visit for each of All, and joins the errors other than ErrUnavailable.
func ForEachTool(visit func(Tool) error) (failures error) {
	for _, tool := range All() {
		if err := visit(tool); !errors.Is(err, ErrUnavailable) {
			failures = errors.Join(failures, err)
		}
	}
	return failures
}

func (t Tool) String() string { return t.baseName() + "-" + string(t.Backend) }

func (t Tool) baseName() string { return [...]string{"iptables", "ip6tables"}[t.Family] }

// Installed returns an ErrUnavailable if the tool's programs are missing.
func (t Tool) Installed() error {
	_, err := t.findProgram("restore")
	return err
}

// Usable is Installed, and also requires the xtables lock where the back end takes it.
func (t Tool) Usable() error {
	if t.Backend == Legacy {
		lock := cmp.Or(os.Getenv("XTABLES_LOCKFILE"), "/run/xtables.lock")
		err := unix.Access(lock, unix.R_OK)
		if errors.Is(err, unix.ENOENT) {
			err = unix.Access(filepath.Dir(lock), unix.W_OK)
		}
		if err != nil {
			return fmt.Errorf("%w: %s: %w", ErrUnavailable, lock, err)
		}
	}
	return t.Installed()
}

func (t Tool) findProgram(verb string) (string, error) {
	path, err := exec.LookPath(t.String() + "-" + verb)
	if err == nil {
		return path, nil
	}
	if plain, plainErr := exec.LookPath(t.baseName() + "-" + verb); plainErr == nil && getDefaultBackend() == t.Backend {
		return plain, nil
	}
	return "", fmt.Errorf("%w: %w", ErrUnavailable, err)
}

// getDefaultBackend is the back end of the programs whose names have no back end suffix.
var getDefaultBackend = sync.OnceValue(func() Backend {
	ctx, cancel := context.WithTimeout(context.Background(), baseTimeout)
	defer cancel()
	if version, _ := exec.CommandContext(ctx, "iptables", "--version").Output(); bytes.Contains(version, []byte("nf_tables")) {
		return NFT
	}
	return Legacy
})
