package manifest

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"path/filepath"
	"slices"
	"time"

	"sluice/internal/model"
)

// loader keeps a store in step with the files at a path.
type loader struct {
	root    string
	options decodeOptions
	store   *store
	files   map[string]*file
	pending pendingFiles
	walk    *walk // the latest

	touched map[string]bool      // real paths to read again, even if they look the same
	written map[string]time.Time // real paths that were lately written in place
}

// file is what the latest scan made of a file.
type file struct {
	realPath string
	info     fs.FileInfo // of the version that was decoded; nil to try again
	cache    decodeCache
	err      error
}

func newLoader(root string, options decodeOptions) *loader {
	return &loader{
		root: filepath.Clean(root), options: options, store: newStore(), files: map[string]*file{}, pending: pendingFiles{},
		touched: map[string]bool{}, written: map[string]time.Time{},
	}
}

// scan loads the changed files into l.pending. It reports whether a change seems incomplete:
// a file was just deleted, or a writer has just opened one.
func (l *loader) scan(watch func(dir string)) (unsettled bool) {
	l.walk = walkPath(l.root, watch)
	before := l.files
	l.files = make(map[string]*file, len(l.walk.files))
	for _, found := range l.walk.files {
		f := cmp.Or(before[found.path], &file{})
		l.files[found.path] = f
		delete(before, found.path)
		if wasBusy := errors.Is(f.err, errBusy); l.touched[found.realPath] || !isUnchanged(f.info, found.info) {
			l.loadFile(f, found)
			unsettled = unsettled || !wasBusy && errors.Is(f.err, errBusy)
		}
	}
	for path, f := range before {
		if l.walk.isInFailedDirectory(path) {
			l.files[path] = &file{cache: f.cache}
		} else {
			l.pending[path], unsettled = nil, true
		}
	}
	// The files of a directory go before the directory does.
	for path := range l.pending {
		if l.walk.isInFailedDirectory(path) {
			l.files[path] = &file{}
			delete(l.pending, path)
		}
	}
	clear(l.touched)
	maps.DeleteFunc(l.written, func(_ string, at time.Time) bool { return time.Since(at) > writeSettleTimeout })
	return unsettled
}

func (l *loader) loadFile(f *file, found foundFile) {
	delete(l.pending, found.path)
	f.realPath, f.info = found.realPath, nil
	data, err := readFile(found, l.written[found.realPath])
	f.err = err
	if err != nil {
		return
	}
	f.info = found.info
	if len(data) == 0 && len(l.store.files[found.path]) > 0 {
		f.err = newEmptyFileError(found.path)
		return
	}
	objects, cache, err := decodeFile(found.path, data, l.options, f.cache)
	f.err = err
	if err == nil {
		l.pending[found.path], f.cache = objects, cache
	}
}

// newEmptyFileError is for what `command > file` leaves when the command fails.
func newEmptyFileError(path string) error {
	return fmt.Errorf("%s: the file is empty; if it is meant to have no objects, delete it or leave a comment in it", path)
}

// listBusyFiles returns the paths that the latest scan left to their writers.
func (l *loader) listBusyFiles() []string {
	var paths []string
	for path, f := range l.files {
		if errors.Is(f.err, errBusy) {
			paths = append(paths, path)
		}
	}
	return paths
}

// commit returns what the scans have changed, or nil, and all errors that stand, by path.
func (l *loader) commit() (*model.Update, map[string]error) {
	update, problems := l.store.commit(l.pending)
	maps.Copy(problems, l.walk.failed)
	for path, f := range l.files {
		if f.err != nil && !errors.Is(f.err, errBusy) {
			problems[path] = f.err
		}
	}
	return update, problems
}

// commitFirst returns everything, or an error if anything is wrong.
func (l *loader) commitFirst() (model.Update, error) {
	update, problems := l.commit()
	for path, f := range l.files {
		// A restart after a failed export must not wipe what the kernel still serves.
		if f.err == nil && f.info != nil && f.info.Size() == 0 && len(l.store.files) == 0 {
			problems[path] = newEmptyFileError(path)
		}
	}
	if len(problems) > 0 {
		var errs []error
		for _, path := range slices.Sorted(maps.Keys(problems))[:min(len(problems), maxErrors)] {
			errs = append(errs, problems[path])
		}
		return model.Update{}, errors.Join(errs...)
	}
	update = cmp.Or(update, &model.Update{})
	update.Services.IsSnapshot, update.Slices.IsSnapshot, update.ServiceCIDRs.IsSnapshot, update.NodeAddrs.IsSnapshot = true, true, true, true
	update.Node = cmp.Or(update.Node, &model.Node{})
	return *update, nil
}
