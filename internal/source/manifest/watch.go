package manifest

import (
	"context"
	"errors"
	"io/fs"
	"log/slog"
	"os"
	"path/filepath"
	"slices"
	"time"

	"github.com/fsnotify/fsnotify"
)

// watcher decides when its loader scans. Events only say when to look: a scan
// finds out what changed, so a lost event delays a change but never loses it.
type watcher struct {
	*loader
	notify      *fsnotify.Watcher
	watched     map[string]fs.FileInfo
	watchFailed bool // a directory could not be watched
	dirty       bool // an event came after the latest scan
}

func newWatcher(l *loader) (*watcher, error) {
	notify, err := fsnotify.NewBufferedWatcher(256)
	return &watcher{loader: l, notify: notify}, err
}

func (w *watcher) close() { w.notify.Close() }

// scanUntilSettled scans until the files stop changing, so that related changes are committed together.
func (w *watcher) scanUntilSettled(ctx context.Context) {
	for deadline := time.Now().Add(maxDelay); ctx.Err() == nil; {
		unsettled := w.scanAndWatch()
		if time.Now().After(deadline) {
			return
		}
		if unsettled {
			w.waitForChange(ctx, unsettledTimeout, !w.hasDeletions())
		} else {
			w.drainEvents()
			if !w.dirty {
				return
			}
		}
		w.debounceEvents(ctx, deadline)
	}
}

func (w *watcher) hasDeletions() bool {
	for path := range w.pending {
		if w.files[path] == nil {
			return true
		}
	}
	return false
}

// waitForScanTrigger waits for a reason to scan, and reports whether ctx is still live.
func (w *watcher) waitForScanTrigger(ctx context.Context) bool {
	limit := rescanInterval
	if len(w.walk.failed) > 0 {
		limit = walkRetryInterval
	} else if w.watchFailed {
		limit = maxDelay
	}
	w.waitForChange(ctx, limit, true)
	w.debounceEvents(ctx, time.Now().Add(maxDelay))
	return ctx.Err() == nil
}

// waitForChange waits for limit or, if early, until an event comes or a writer closes its file.
func (w *watcher) waitForChange(ctx context.Context, limit time.Duration, early bool) {
	writing, step := w.listBusyFiles(), limit
	if len(writing) > 0 {
		step = debounceInterval // fsnotify does not tell of a close
	}
	finished := func(path string) bool { return !isBeingWritten(path, w.written[w.files[path].realPath]) }
	for deadline := time.Now().Add(limit); ctx.Err() == nil && time.Now().Before(deadline); {
		if early && (w.dirty || slices.ContainsFunc(writing, finished)) {
			return
		}
		w.waitForEvent(ctx, min(step, time.Until(deadline)))
	}
}

// debounceEvents waits until events have paused.
func (w *watcher) debounceEvents(ctx context.Context, deadline time.Time) {
	for w.dirty && time.Now().Before(deadline) {
		if !w.waitForEvent(ctx, debounceInterval) {
			return
		}
	}
}

// waitForEvent waits up to limit for an event that matters, and reports whether one came.
func (w *watcher) waitForEvent(ctx context.Context, limit time.Duration) bool {
	timer := time.NewTimer(limit)
	defer timer.Stop()
	for {
		select {
		case event := <-w.notify.Events:
			if w.recordEvent(event) {
				return true
			}
		case err := <-w.notify.Errors:
			slog.Debug("Lost file system events for manifests", "err", err)
			w.dirty = true
			return true
		case <-timer.C:
			return false
		case <-ctx.Done():
			return false
		}
	}
}

func (w *watcher) drainEvents() {
	for range len(w.notify.Events) {
		w.recordEvent(<-w.notify.Events)
	}
}

// recordEvent records an event, and reports whether it matters.
func (w *watcher) recordEvent(event fsnotify.Event) bool {
	path := filepath.Clean(event.Name)
	inDirectory := w.walk.directories[filepath.Dir(path)] && !isHidden(filepath.Base(path))
	mayBeDirectory := event.Has(fsnotify.Create | fsnotify.Remove | fsnotify.Rename)
	if isRelevant := w.walk.links[path] || w.walk.directories[path] || inDirectory && (mayBeDirectory || isManifest(path)); !isRelevant {
		return false
	}
	if event.Has(fsnotify.Write) {
		w.written[path] = time.Now()
	}
	w.touched[path], w.dirty = true, true
	return true
}

func (w *watcher) scanAndWatch() (unsettled bool) {
	before, hadWatchFailed := w.watched, w.watchFailed
	w.watched, w.watchFailed, w.dirty = map[string]fs.FileInfo{}, false, false
	unsettled = w.scan(func(dir string) {
		if _, done := w.watched[dir]; done {
			return
		}
		info, _ := os.Stat(dir)
		if old := before[dir]; old != nil && !os.SameFile(old, info) {
			_ = w.notify.Remove(dir) // it may have gone with its directory
		}
		w.watched[dir] = info
		if err := w.notify.Add(dir); err != nil && !errors.Is(err, fs.ErrNotExist) {
			if !hadWatchFailed && !w.watchFailed {
				slog.Warn("Cannot watch a directory; polling for changed manifests every second", "path", dir, "err", err)
			}
			w.watchFailed = true
		}
	})
	for dir, old := range before {
		if _, kept := w.watched[dir]; kept {
			continue
		}
		_ = w.notify.Remove(dir) // as above
		// A renamed directory had one watch under both names.
		for renamed, info := range w.watched {
			if os.SameFile(old, info) {
				_ = w.notify.Add(renamed) // the next scan reports a failure
			}
		}
	}
	return unsettled
}
