//go:build linux

package iptables

import (
	"errors"
	"fmt"
	"net/netip"
	"os"
	"os/exec"
	"path/filepath"
	"testing"

	"sluice/internal/linux/testbed"
	"sluice/internal/linux/xtables"
	"sluice/internal/linux/xtables/xtablestest"
	"sluice/internal/model"
	"sluice/test/framework/sandbox"
)

// moveBackend returns a frontend whose rules have the same number and size as those of f.
func moveBackend(f *model.Frontend, port uint16) *model.Frontend {
	moved := f.Clone()
	for client := range moved.Actions {
		moved.Actions[client].Backends = model.NewBackendSet(netip.AddrPortFrom(f.Actions[client].Backends[0].Addr(), port))
	}
	return moved
}

// waitForDrift polls, since nftables releases a deleted rule's matches in the background.
func waitForDrift(t *testing.T, d *DataPlane) {
	t.Helper()
	sandbox.RequireNoError(t, testbed.WaitUntil(func() error {
		if d.DetectDrift(t.Context()) == nil {
			return errors.New("no drift found")
		}
		return nil
	}))
}

func TestSnapshotOlderByOneChangeIsRepaired(t *testing.T) {
	forEachBackend(t, func(t *testing.T, d *DataPlane, tool xtables.Tool) {
		snapshot := filepath.Join(t.TempDir(), "rules")
		save, restore := fmt.Sprintf("%s-save >%s", tool, snapshot), fmt.Sprintf("%s-restore <%s", tool, snapshot)
		first := newFrontend("10.96.0.1", 53, 1)
		second, other := moveBackend(first, 2), newFrontend("10.96.0.2", 53, 1)
		sandbox.Must(d.FullSync(t.Context(), newPlan(first)))
		xtablestest.Shell(t, tool, save+"; "+restore)
		expectInSync(t, d, newPlan(first))

		sandbox.RequireNoError(t, d.PartialSync(t.Context(), newChange(first, second)))
		expectInSync(t, d, newPlan(second))
		xtablestest.Shell(t, tool, restore)
		waitForDrift(t, d)
		sandbox.Must(d.FullSync(t.Context(), newPlan(second)))
		expectInSync(t, d, newPlan(second))

		xtablestest.Shell(t, tool, restore)
		if d.PartialSync(t.Context(), newChange(nil, other)) == nil {
			t.Error("a change succeeds on top of the outdated snapshot")
		}
		sandbox.Must(d.FullSync(t.Context(), newPlan(second, other)))
		expectInSync(t, d, newPlan(second, other))
	})
}

// wrapPrograms makes the tool's save and restore programs run script first.
func wrapPrograms(t *testing.T, tool xtables.Tool, script string) {
	directory := t.TempDir()
	for _, name := range []string{tool.String() + "-save", tool.String() + "-restore"} {
		wrapper := fmt.Sprintf("#!/bin/sh\nPATH=%s\n%s\nexec %s \"$@\"\n", os.Getenv("PATH"), script, sandbox.Must(exec.LookPath(name)))
		sandbox.RequireNoError(t, os.WriteFile(filepath.Join(directory, name), []byte(wrapper), 0o700))
	}
	t.Setenv("PATH", directory+":"+os.Getenv("PATH"))
}

func TestFlushAtAnyStepOfFullSyncIsNoticed(t *testing.T) {
	forEachBackend(t, func(t *testing.T, d *DataPlane, tool xtables.Tool) {
		frontends := newFrontends(40)
		before, after := newPlan(frontends[1:]...), newPlan(frontends...)
		before.Families, after.Families = before.Families[:1], after.Families[:1]
		// The file holds the number of processes before the one that meets a flush.
		countdown := filepath.Join(t.TempDir(), "countdown")
		wrapPrograms(t, tool, fmt.Sprintf(`n=$(cat %s); echo $((n-1)) >%[1]s; [ $n != 0 ] || %s -t nat -F`, countdown, tool))
		for step := 0; ; step++ {
			sandbox.RequireNoError(t, os.WriteFile(countdown, []byte("-1"), 0o600))
			sandbox.Must(d.FullSync(t.Context(), before))
			sandbox.RequireNoError(t, os.WriteFile(countdown, fmt.Append(nil, step), 0o600))
			_, err := d.FullSync(t.Context(), after)
			if sandbox.Must(os.ReadFile(countdown))[0] != '-' {
				return
			}
			if err == nil && sandbox.Must(d.Verify(t.Context(), after)) != nil {
				waitForDrift(t, d)
			}
		}
	})
}

func TestCheckAfterOwnChangeDoesNotReadLegacyTable(t *testing.T) {
	xtablestest.Isolate(t)
	tool := xtables.Tool{Backend: xtables.Legacy}
	d := New(Options{MasqueradeBit: 14, Backend: tool.Backend})
	sandbox.Must(d.FullSync(t.Context(), newPlan()))
	sandbox.RequireNoError(t, d.DetectDrift(t.Context()))
	sandbox.RequireNoError(t, d.PartialSync(t.Context(), &newPlan(newFrontends(40)...).Change))
	wrapPrograms(t, tool, "exit 1")
	sandbox.RequireNoError(t, d.DetectDrift(t.Context()))
}
