//go:build linux

package testbed

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"sync"
	"time"
)

// loadRequestTimeout is long, so that a busy machine is not mistaken for a lost packet.
// TCP hides a loss by retransmitting; UDP does not.
const loadRequestTimeout = 10 * time.Second

// RequestCounts counts requests.
type RequestCounts struct {
	Answers  map[string]int // by server
	Failures []error
}

// Total is the number of requests, answered or not.
func (t RequestCounts) Total() int {
	total := len(t.Failures)
	for _, n := range t.Answers {
		total += n
	}
	return total
}

// LoadGenerator makes requests in the background, each from a new socket.
type LoadGenerator struct {
	stop    context.CancelFunc
	running sync.WaitGroup

	mu     sync.Mutex
	counts RequestCounts
}

// StartLoad starts one client per target, which pauses between its requests.
func (h *Host) StartLoad(pause time.Duration, targets ...Target) *LoadGenerator {
	ctx, stop := context.WithCancel(context.Background())
	m := &LoadGenerator{stop: stop, counts: RequestCounts{Answers: map[string]int{}}}
	for _, to := range targets {
		m.running.Go(func() {
			for ctx.Err() == nil {
				m.sendRequest(h, to)
				select {
				case <-time.After(pause):
				case <-h.bed.closed:
					return
				}
			}
		})
	}
	return m
}

func (m *LoadGenerator) sendRequest(h *Host, to Target) {
	reply, err := h.Request(to, loadRequestTimeout)
	m.mu.Lock()
	defer m.mu.Unlock()
	if err != nil {
		m.counts.Failures = append(m.counts.Failures, fmt.Errorf("%s to %s: %w", h.Name, to, err))
	} else {
		m.counts.Answers[reply.Server]++
	}
}

// Counts returns the counts so far.
func (m *LoadGenerator) Counts() RequestCounts {
	m.mu.Lock()
	defer m.mu.Unlock()
	return RequestCounts{maps.Clone(m.counts.Answers), slices.Clone(m.counts.Failures)}
}

// Stop waits for the requests under way, and returns the final counts.
func (m *LoadGenerator) Stop() RequestCounts {
	m.stop()
	m.running.Wait()
	return m.Counts()
}
