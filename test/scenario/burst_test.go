//go:build linux

package scenario

import (
	"encoding/json"
	"errors"
	"fmt"

	"sluice/internal/admin/api"
	"sluice/internal/linux/testbed"
	"sluice/test/framework/sluicebin"
)

// sendBursts handles `FLOW`. In ebpf mode it repeats each socket's burst until the flow cache forwards most of it.
func (w *testEnv) sendBursts(words []string) error {
	const requestCount = 40
	flows, err := findByName("flow", w.held, words[0])
	for _, flow := range flows {
		if err != nil {
			break
		}
		err = testbed.WaitUntil(func() error {
			before, beforeErr := w.countCacheHits()
			for range requestCount {
				if _, err := flow.conn.Request(replyTimeout); err != nil {
					return testbed.Permanent(fmt.Errorf("%s: %w", flow.path, err))
				}
			}
			after, afterErr := w.countCacheHits()
			if w.mode.proxy.Mode == "ebpf" && after-before <= requestCount {
				return errors.Join(fmt.Errorf("%s: %d cache hits in %d round trips", flow.path, after-before, requestCount), beforeErr, afterErr)
			}
			return nil
		})
	}
	return err
}

func (w *testEnv) countCacheHits() (hitCount uint64, err error) {
	if w.mode.proxy.Mode != "ebpf" {
		return 0, nil
	}
	for _, node := range w.nodes {
		var status api.Status
		text, err := node.Run(sluicebin.Path(), "status", "-o", "json")
		if err = errors.Join(err, json.Unmarshal([]byte(text), &status)); err != nil || status.FlowCache == nil {
			return 0, err
		}
		hitCount += status.FlowCache.Hits
	}
	return hitCount, nil
}
