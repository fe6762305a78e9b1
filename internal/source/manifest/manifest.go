// Package manifest is the source that reads manifests from a file or a directory, in
// place of an API server.
package manifest

import (
	"context"
	"fmt"
	"log/slog"
	"slices"
	"time"

	"sluice/internal/model"
	"sluice/internal/source"
)

const (
	debounceInterval  = 20 * time.Millisecond  // without events, which ends a burst of changes
	unsettledTimeout  = 250 * time.Millisecond // for a deleted file to come back, or an open one to be closed
	maxDelay          = time.Second            // of a change, while others keep coming
	rescanInterval    = 10 * time.Second       // finds what no event tells of, as on a network file system
	walkRetryInterval = 250 * time.Millisecond // for a missing directory, whose parent may be missing too
)

// Load reads the manifests at path once, as the named node sees them.
func Load(path, nodeName string) (model.Update, error) {
	return loadPath(path, decodeOptions{nodeName: nodeName})
}

func loadPath(path string, options decodeOptions) (model.Update, error) {
	l := newLoader(path, options)
	l.scan(func(string) {})
	if paths := l.listBusyFiles(); len(paths) > 0 {
		return model.Update{}, fmt.Errorf("%s: %w", slices.Min(paths), errBusy)
	}
	return l.commitFirst()
}

// New returns a source that follows the manifests at path, as the named node
// sees them. Bad input ends its Run at the start. Later it is logged, and the
// file's last good objects stay.
func New(path, nodeName, proxyName string) source.Source {
	return &manifestSource{path: path, options: decodeOptions{nodeName: nodeName, proxyName: proxyName}}
}

type manifestSource struct {
	source.ErrorTracker
	path    string
	options decodeOptions
}

func (m *manifestSource) Name() string { return "the manifests in " + m.path }

// RequestNodeAddrs does nothing, since the first update already has them.
func (*manifestSource) RequestNodeAddrs() {}

func (m *manifestSource) Run(ctx context.Context, updates chan<- *model.Update) error {
	w, err := newWatcher(newLoader(m.path, m.options))
	if err != nil {
		return fmt.Errorf("watch %s: %w", m.path, err)
	}
	defer w.close()

	w.scanUntilSettled(ctx)
	for logged := false; len(w.listBusyFiles()) > 0; logged = true {
		if !logged {
			slog.Info("Waiting for manifests that are still being written", "files", w.listBusyFiles())
		}
		if !w.waitForScanTrigger(ctx) {
			return nil
		}
		w.scanUntilSettled(ctx)
	}
	first, err := w.commitFirst()
	if err != nil {
		return err
	}
	source.Send(ctx, updates, first)

	var reported map[string]error
	for w.waitForScanTrigger(ctx) {
		w.scanUntilSettled(ctx)
		update, problems := w.commit()
		if update != nil && ctx.Err() == nil {
			source.Send(ctx, updates, *update)
		}
		m.reportErrors(reported, problems)
		reported = problems
	}
	return nil
}

// reportErrors logs each error when it appears, and when it ends.
func (m *manifestSource) reportErrors(before, now map[string]error) {
	for path, err := range now {
		m.RecordResult(path, err)
		if before[path] == nil || before[path].Error() != err.Error() {
			slog.Error("Cannot use a manifest; its last good state keeps serving", "err", err)
		}
	}
	for path := range before {
		if now[path] == nil {
			m.RecordResult(path, nil)
			slog.Info("A manifest's error is resolved", "path", path)
		}
	}
}
