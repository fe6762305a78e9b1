//go:build linux

package scenario

import (
	"errors"
	"fmt"
	"os/exec"
	"strings"
	"sync"
	"time"

	"sluice/internal/admin/api"
	"sluice/internal/linux/testbed"
	"sluice/test/framework/sandbox"
	"sluice/test/framework/sluicebin"
)

// reconnectTimeout allows for a watch and a list, each after the clients' longest backoff.
const reconnectTimeout = 3 * time.Minute

// withoutAPIServer keeps the nodes from the API server while the cluster changes.
func (s *soak) withoutAPIServer(then func()) {
	sandbox.Must(s.bed.Switch.Run("nft", "add table ip outage; add chain ip outage in { type filter hook input priority 0; };"+
		"add rule ip outage in iif != lo tcp dport 6443 reject with tcp reset"))
	s.applyChurn(20)
	then()
	restoredAt := time.Now()
	sandbox.Must(s.bed.Switch.Run("nft", "delete table ip outage"))
	s.forEachNode(func(m *soakNode) error {
		return testbed.WaitUntilTimeout(reconnectTimeout, func() error {
			status, err := queryAgent[api.Status](m.Node, "status")
			if err == nil && status.DataAgeSeconds > time.Since(restoredAt).Seconds() {
				err = errors.New("the proxy has not reconnected")
			}
			return err
		})
	})
	sandbox.RequireNoError(s.t, s.verifyKernelState())
}

func (s *soak) cutOffAPIServer() { s.withoutAPIServer(func() {}) }

// expireWatches makes the proxies list again: a restarted server remembers no earlier changes.
func (s *soak) expireWatches() {
	s.withoutAPIServer(func() { sandbox.RequireNoError(s.t, s.api.Restart()) })
}

// flushRules repeats at random short intervals, so that later flushes land in the sync that repairs an earlier one.
func (s *soak) flushRules() {
	var delays []time.Duration
	for range 4 {
		delays = append(delays, time.Duration(s.IntN(1<<(2+s.IntN(7))))*time.Millisecond)
	}
	s.forEachNode(func(m *soakNode) error {
		defer m.tolerateFailures(testbed.Families...)()
		commands := []string{m.mode.driftScript}
		for _, delay := range delays { // these can fail where the repair has not recreated an object yet
			commands = append(commands, fmt.Sprintf("sleep %f; { %s; } || true", delay.Seconds(), m.mode.driftScript))
		}
		if _, err := m.Run("sh", "-ec", strings.Join(commands, "\n")); err != nil {
			return err
		}
		return s.waitForRepair(m)
	})
}

// startSuccessors starts a second process on each node, which must wait while the cluster changes.
func (s *soak) startSuccessors() map[*soakNode]*testbed.Process {
	successors := map[*soakNode]*testbed.Process{}
	for _, m := range s.members {
		successors[m] = s.startProxy(m)
	}
	s.proxies = s.proxies[:len(s.members)]
	s.applyChurn(10)
	s.forEachNode(func(m *soakNode) error {
		return testbed.WaitUntil(func() error {
			if log := successors[m].Log(); !strings.Contains(log, "Waiting for another proxy") || strings.Contains(log, "taking over") {
				return fmt.Errorf("the second process does not wait:\n%s", log)
			}
			return nil
		})
	})
	return successors
}

// overlapProcesses keeps the first processes, whose growth the soak measures.
func (s *soak) overlapProcesses() {
	for _, successor := range s.startSuccessors() {
		sandbox.RequireNoError(s.t, successor.Stop())
	}
	sandbox.RequireNoError(s.t, s.verifyKernelState())
}

// replaceProcesses is a rolling update with maxSurge.
func (s *soak) replaceProcesses() {
	successors := s.startSuccessors()
	s.forEachNode(func(m *soakNode) error { return m.proxy.Stop() })
	for i, m := range s.members {
		m.proxy, s.proxies[i] = successors[m], successors[m]
	}
	s.rollOut()
	s.resetAndVerify()
}

func (s *soak) waitForRepair(m *soakNode) error {
	return errors.Join(s.waitForSentinel(m.Node, m.proxy), testbed.WaitUntil(func() error {
		_, err := m.Run(sluicebin.Path(), "verify")
		return err
	}))
}

func (s *soak) forEachNode(do func(*soakNode) error) {
	var running sync.WaitGroup
	for _, m := range s.members {
		running.Go(func() {
			if err := do(m); err != nil {
				s.t.Errorf("mode %s: %v", m.mode.name, err)
			}
		})
	}
	running.Wait()
}

// failWrites injects write failures on every node until it has counted one.
func (s *soak) failWrites() {
	const failures = "sluice_sync_failures_total"
	before, release := map[*soakNode]float64{}, map[*soakNode]func() error{}
	for _, m := range s.members {
		before[m], release[m] = sandbox.Must(m.readMetrics())[failures], s.injectWriteFailure(m)
	}
	s.applyChurn(12)
	s.forEachNode(func(m *soakNode) error {
		err := testbed.WaitUntil(func() error {
			if now, err := m.readMetrics(); err != nil || now[failures] == before[m] {
				return errors.Join(errors.New("no write has failed"), err)
			}
			return nil
		})
		return errors.Join(err, release[m]())
	})
	sandbox.RequireNoError(s.t, s.verifyKernelState())
}

// injectWriteFailure breaks the iptables programs in the node's own mount namespace. Writes to nftables
// fail only in a table that another process owns, which it must create: so that is a flush too, of IPv6 alone.
func (s *soak) injectWriteFailure(m *soakNode) (release func() error) {
	const forEachProgram = `for backend in nft legacy; do %s "$(command -v xtables-$backend-multi)"; done`
	if !strings.Contains(sandbox.Must(m.Run("nft", "list", "tables")), "table ip6 sluice\n") {
		sandbox.Must(m.Run("sh", "-ec", fmt.Sprintf(forEachProgram, "mount --bind /bin/false")))
		return func() error {
			_, err := m.Run("sh", "-ec", fmt.Sprintf(forEachProgram, "umount --lazy"))
			return err
		}
	}
	endExcuse := m.tolerateFailures(testbed.IPv6)
	owner := exec.Command("nft", "-i")
	commands := sandbox.Must(owner.StdinPipe())
	sandbox.Must(m.Start(owner))
	sandbox.Must(fmt.Fprintln(commands, "delete table ip6 sluice; add table ip6 sluice { flags owner; }"))
	return func() error {
		defer endExcuse()
		return errors.Join(commands.Close(), s.waitForRepair(m))
	}
}
