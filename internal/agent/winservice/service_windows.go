package winservice

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"strings"
	"time"

	"golang.org/x/sys/windows"
	"golang.org/x/sys/windows/svc"
	"golang.org/x/sys/windows/svc/eventlog"

	"sluice/internal/observability/logging"
)

const (
	// name is the source of the log's events. The service itself may have any name.
	name     = "Sluice"
	stopTime = 30 * time.Second
)

// Run calls serve, and cancels its context when the service is to stop. A service
// has no console, so the log goes to the Application event log.
func Run(ctx context.Context, logs logging.Options, serve func(context.Context) error) error {
	s := &service{ctx: ctx, logs: logs, serve: serve}
	err := svc.Run(name, s)
	if errors.Is(err, windows.ERROR_FAILED_SERVICE_CONTROLLER_CONNECT) {
		return fmt.Errorf("--windows-service is for a process that the service manager starts: %w", err)
	}
	return errors.Join(err, s.err)
}

type service struct {
	ctx   context.Context
	logs  logging.Options
	serve func(context.Context) error
	err   error
}

// Execute reports a failure by an exit code, on which the service's recovery actions can restart it.
func (s *service) Execute(_ []string, requests <-chan svc.ChangeRequest, status chan<- svc.Status) (ownCode bool, code uint32) {
	events, err := eventlog.Open(name)
	if err == nil {
		logging.Setup(s.logs, eventWriter{events}, eventWriter{events})
	}
	ctx, cancel := context.WithCancel(s.ctx)
	defer cancel()
	done := make(chan error, 1)
	go func() { done <- s.serve(ctx) }()
	status <- svc.Status{State: svc.Running, Accepts: svc.AcceptStop | svc.AcceptShutdown}
	for {
		select {
		case s.err = <-done:
			if s.err == nil {
				return false, 0
			}
			slog.Error("Command failed", "err", s.err) // the process may end as soon as the manager is notified
			return true, 1
		case request := <-requests:
			if request.Cmd == svc.Stop || request.Cmd == svc.Shutdown {
				cancel()
				status <- svc.Status{State: svc.StopPending, WaitHint: uint32(stopTime.Milliseconds())}
			} else {
				status <- request.CurrentStatus
			}
		}
	}
}

// eventWriter makes an event of each line. The text format begins with the level's letter.
type eventWriter struct{ log *eventlog.Log }

func (w eventWriter) Write(line []byte) (int, error) {
	text, report := strings.TrimSpace(string(line)), w.log.Info
	switch {
	case strings.HasPrefix(text, "E"):
		report = w.log.Error
	case strings.HasPrefix(text, "W"):
		report = w.log.Warning
	}
	return len(line), report(1, text)
}
