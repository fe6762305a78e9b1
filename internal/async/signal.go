// Package async has the primitives that pace background goroutines: a coalescing wake-up signal,
// an exponential backoff and a duty-cycle throttle.
package async

import "context"

// Signal wakes one goroutine, which receives from it. Calls of Raise before that receive are coalesced.
type Signal chan struct{}

// NewSignal returns a Signal that is not raised.
func NewSignal() Signal { return make(Signal, 1) }

// Raise never blocks.
func (s Signal) Raise() {
	select {
	case s <- struct{}{}:
	default:
	}
}

// Wait blocks until the signal is raised or ctx is done. It returns false if ctx is done.
func (s Signal) Wait(ctx context.Context) bool {
	select {
	case <-ctx.Done():
	case <-s:
	}
	return ctx.Err() == nil
}
