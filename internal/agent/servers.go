package agent

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/http"
	"time"

	"sluice/internal/admin"
	"sluice/internal/agent/httpserver"
	"sluice/internal/agent/reconciler"
	"sluice/internal/async"
	"sluice/internal/source/apiserver"
)

const (
	actionStart = "StartKubeProxy"
	// maxServerConns bounds the connections of the health port, the metrics port and the admin socket, each.
	maxServerConns = 128
	maxRebindDelay = 5 * time.Second
	// eventFlushTimeout is how long a fatal failure's event has to reach the API server.
	eventFlushTimeout = time.Second
)

func (a *agent) serveHealth(ctx context.Context, checkReady func() error) error {
	handler := a.health.Handler(a.metrics.Healthz, a.metrics.Livez, checkReady)
	return a.servePort(ctx, "health", a.cfg.HealthzAddress, handler, "FailedToStartProxierHealthcheck")
}

func (a *agent) serveMetrics(ctx context.Context) error {
	return a.servePort(ctx, "metrics", a.cfg.MetricsAddress, a.metrics.Handler(a.cfg, a.selection.Mode), "FailedToStartMetricServer")
}

// servePort retries while another program holds the port, unless the settings make that fatal.
func (a *agent) servePort(ctx context.Context, name, address string, handler http.Handler, failureReason string) error {
	if address == "" {
		return nil
	}
	for retry := reconciler.NewRetryBackoff(maxRebindDelay); ; _ = async.Sleep(ctx, retry.NextDelay()) {
		err := serveHTTP(ctx, func() (net.Listener, error) { return net.Listen("tcp", address) }, handler)
		if err == nil {
			return nil
		}
		if a.cfg.BindHardFail {
			a.postEvent(apiserver.Event{Warning: true, Reason: failureReason, Action: actionStart, Note: err.Error()})
			_ = async.Sleep(ctx, eventFlushTimeout)
			return fmt.Errorf("serving %s: %w", name, err)
		}
		slog.Error("Could not start a server; will try again", "server", name, "err", err)
	}
}

// serveAdmin does not end the agent if it fails: a read-only file system is no reason to stop serving.
func (a *agent) serveAdmin(ctx context.Context, handler admin.Agent, listenOn func(path string) (net.Listener, error)) {
	if a.cfg.AdminSocket == "" {
		return
	}
	listen := func() (net.Listener, error) { return listenOn(a.cfg.AdminSocket) }
	for retry, logged := reconciler.NewRetryBackoff(maxRebindDelay), false; ; _ = async.Sleep(ctx, retry.NextDelay()) {
		err := serveHTTP(ctx, listen, admin.Handler(handler))
		if err == nil {
			return
		}
		if !logged {
			logged = true
			slog.Warn("Commands such as `sluice status` cannot reach this agent; set --admin-socket to a free, writable path", "err", err)
		}
	}
}

// serveStandbyAdmin answers commands while the process waits for another proxy, whose admin socket it must not replace.
func (a *agent) serveStandbyAdmin(ctx context.Context, handler admin.Agent) {
	listen := func() (net.Listener, error) { return admin.ListenStandby(a.cfg.AdminSocket) }
	if a.cfg.AdminSocket == "" {
		return
	}
	if err := serveHTTP(ctx, listen, admin.Handler(handler)); err != nil {
		slog.Warn("Commands such as `sluice ready` cannot reach this agent while it waits", "err", err)
	}
}

// serveHTTP returns nil once ctx has ended. The listener is closed by then.
func serveHTTP(ctx context.Context, listen func() (net.Listener, error), handler http.Handler) error {
	if ctx.Err() != nil {
		return nil
	}
	listener, err := listen()
	if err != nil {
		return err
	}
	server := httpserver.New(handler, httpserver.NewConnLimiter(maxServerConns))
	defer context.AfterFunc(ctx, func() { _ = server.Close() })()
	if err := server.Serve(listener); !errors.Is(err, http.ErrServerClosed) {
		return err
	}
	return nil
}

// checkReady decides /readyz and `sluice ready`. A process that waits for another proxy is ready once it could take
// over, since a DaemonSet with maxSurge deletes the old pod only then. A later loss of the API server changes nothing.
func (a *agent) checkReady() error {
	progress := a.status.GetProgress()
	var failures error
	for dataPlane, failure := range progress.Failures {
		failures = errors.Join(failures, fmt.Errorf("writing %s failed: %s", dataPlane, failure.Message))
	}
	switch {
	case !a.reconciler.HasSourceSynced():
		return errors.New("not yet synced with " + a.source.Name())
	case len(progress.WaitingFor) > 0:
		return nil
	case failures == nil && !a.health.IsHealthy():
		return errors.New("the kernel does not have the current plan")
	}
	return failures
}
