package apiserver

import (
	"context"
	"fmt"
	"io"
	"time"
)

// A request is cancelled after this long without progress. The timeout doubles each
// time that happens, so that a server that is only slow gets to answer. Tests shorten it.
var minStallTimeout = 20 * time.Second

const maxStallTimeout = 2 * time.Minute

// stallGuard cancels a request that makes no progress. The connection may be sound, so HTTP/2 pings do not notice.
type stallGuard struct {
	timeout time.Duration
	timer   *time.Timer
	ctx     context.Context
	cancel  context.CancelCauseFunc
}

type stallError struct{ timeout time.Duration }

func (e stallError) Error() string { return fmt.Sprint("no reply from the API server for ", e.timeout) }

func newStallGuard(parent context.Context, timeout time.Duration) *stallGuard {
	g := &stallGuard{timeout: timeout}
	g.ctx, g.cancel = context.WithCancelCause(parent)
	g.timer = time.AfterFunc(timeout, func() { g.cancel(stallError{timeout}) })
	return g
}

func (g *stallGuard) stop() {
	g.timer.Stop()
	g.cancel(nil)
}

// explainError replaces the error of a cancelled request by the cause.
func (g *stallGuard) explainError(err error) error {
	if err != nil && g.ctx.Err() != nil {
		return context.Cause(g.ctx)
	}
	return err
}

// guardedReader restarts the timeout with each read.
type guardedReader struct {
	body  io.Reader
	guard *stallGuard
}

func (r guardedReader) Read(buffer []byte) (int, error) {
	r.guard.timer.Reset(r.guard.timeout)
	return r.body.Read(buffer)
}
