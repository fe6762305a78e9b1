//go:build linux

package scenario

import (
	"errors"
	"fmt"
	"slices"
	"time"

	"sluice/internal/linux/testbed"
)

// The steps that make backends fail, and generate traffic for failover to observe.

func (w *testEnv) addBlackhole(words []string) error {
	const rules = `add table inet dead; add chain inet dead in { type filter hook input priority 0; }; add rule inet dead in th dport %d drop`
	return w.runShell([]string{words[0], "nft '" + fmt.Sprintf(rules, backendPort) + "'"})
}

func (w *testEnv) removeBlackhole(words []string) error {
	return w.runShell([]string{words[0], "nft delete table inet dead"})
}

func (w *testEnv) closeListener(words []string) error {
	server, err := findByName("host", w.servers, words[0])
	if err != nil {
		return err
	}
	return server.Close()
}

func (w *testEnv) startUncheckedLoad(words []string) error {
	t, err := w.parseTraffic(words)
	for _, client := range t.clients {
		for _, to := range t.targets {
			stop := client.Load(40*time.Millisecond, time.Second, to, nil)
			w.t.Cleanup(stop)
		}
	}
	return err
}

func (*testEnv) sleep(words []string) error {
	duration, err := time.ParseDuration(words[0])
	time.Sleep(duration)
	return err
}

// startConnecting starts requests that outlast a step: their SYNs are retransmitted until something answers.
func (w *testEnv) startConnecting(words []string) error {
	t, err := w.parseTraffic(words)
	for _, client := range t.clients {
		for _, to := range slices.Repeat(t.targets, 4) {
			result := make(chan error, 1)
			w.attempts = append(w.attempts, result)
			go func() {
				_, err := client.Request(to, testbed.DefaultTimeout)
				result <- err
			}()
		}
	}
	time.Sleep(dropTimeout)
	return err
}

func (w *testEnv) expectConnected([]string) (err error) {
	for _, result := range w.attempts {
		err = errors.Join(err, <-result)
	}
	w.attempts = nil
	return err
}
