package reconciler

import (
	"time"

	"sluice/internal/async"
)

const (
	minRetryDelay = 100 * time.Millisecond
	maxRetryDelay = 10 * time.Second
)

// NewRetryBackoff spaces out consecutive failures. The first retry does not wait.
func NewRetryBackoff(maxDelay time.Duration) async.Backoff {
	return async.NewBackoff(minRetryDelay, min(maxDelay, maxRetryDelay))
}

const (
	// repairTimeShare limits sustained repairs to one part in this many of the time.
	repairTimeShare = 5
	// repairBurst is how much unused time accumulates. It pays for repairs that follow each other closely.
	repairBurst = 10 * time.Second
	// minRepairCost bounds the rate of repairs, and of their log lines, where the plan is small.
	minRepairCost = 50 * time.Millisecond
)

// repairLimiter is a token bucket of time. A repair waits only if recent ones have used up
// their share, however many they were, since traffic may be failing meanwhile.
type repairLimiter struct {
	cost    time.Duration // of the latest full sync
	readyAt time.Time
}

func (r *repairLimiter) nextDelay() time.Duration {
	now := time.Now()
	delay := min(max(r.readyAt.Sub(now), -repairBurst), maxRetryDelay)
	r.readyAt = now.Add(delay + repairTimeShare*max(r.cost, minRepairCost))
	return max(delay, 0)
}
