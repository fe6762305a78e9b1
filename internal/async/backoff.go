package async

import (
	"context"
	"time"
)

// Backoff produces delays that double from a minimum up to a maximum.
type Backoff struct{ initialDelay, minDelay, maxDelay, delay time.Duration }

// NewBackoff returns a Backoff for retries. Its first delay is 0, and its second is minDelay.
func NewBackoff(minDelay, maxDelay time.Duration) Backoff {
	return Backoff{minDelay: minDelay, maxDelay: maxDelay}
}

// NewPollBackoff returns a Backoff for polling. Its first delay is minDelay.
func NewPollBackoff(minDelay, maxDelay time.Duration) Backoff {
	return Backoff{initialDelay: minDelay, minDelay: minDelay, maxDelay: maxDelay, delay: minDelay}
}

// NextDelay returns the current delay and doubles the next one.
func (b *Backoff) NextDelay() time.Duration {
	delay := b.delay
	b.delay = min(max(2*delay, b.minDelay), b.maxDelay)
	return delay
}

// Reset restarts the sequence of delays.
func (b *Backoff) Reset() { b.delay = b.initialDelay }

// Sleep blocks for duration, or until ctx is done. It returns ctx.Err().
func Sleep(ctx context.Context, duration time.Duration) error {
	select {
	case <-ctx.Done():
	case <-time.After(duration):
	}
	return ctx.Err()
}
