package manifest

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
)

const maxLinks = 40

// foundFile is a manifest file.
type foundFile struct {
	path     string // as the user knows it
	realPath string // absolute, and free of symbolic links
	info     fs.FileInfo
	err      error // why it cannot be read
}

// walk lists the manifests at a path.
type walk struct {
	watch       func(dir string) // called before anything in dir is looked at
	files       []foundFile
	failed      map[string]error // directories whose content is unknown
	directories map[string]bool  // by real path
	links       map[string]bool  // other real paths on which the result depends
	entryCount  int
}

func walkPath(root string, watch func(dir string)) *walk {
	w := &walk{watch: watch, failed: map[string]error{}, directories: map[string]bool{}, links: map[string]bool{}}
	abs, err := filepath.Abs(root)
	if err != nil {
		w.failed[root] = err
		return w
	}
	f := statFile(root, w.resolvePath(abs, maxLinks))
	switch {
	case f.info == nil:
		w.failed[root] = f.err
	case f.info.IsDir():
		w.visitDirectory(root, f.realPath)
	default:
		w.files = append(w.files, f)
	}
	if w.entryCount > maxEntries {
		w.files, w.failed[root] = nil, fmt.Errorf("%s: more than %d files and directories", root, maxEntries)
	}
	return w
}

func statFile(path, realPath string) foundFile {
	info, err := os.Stat(path)
	if err == nil && !info.Mode().IsRegular() {
		err = fmt.Errorf("%s: not a regular file", path)
	}
	return foundFile{path, realPath, info, err}
}

// resolvePath returns the real path of an absolute one, and watches its end and each link on the way.
func (w *walk) resolvePath(path string, links int) string {
	path = w.followLinks(path, &links)
	w.dependOn(path)
	return path
}

func (w *walk) followLinks(path string, links *int) string {
	dir := filepath.Dir(path)
	if dir == path || w.directories[path] {
		return path
	}
	dir = w.followLinks(dir, links)
	path = filepath.Join(dir, filepath.Base(path))
	target, err := os.Readlink(path)
	if err != nil || *links == 0 {
		return path
	}
	*links--
	w.dependOn(path)
	if !filepath.IsAbs(target) {
		target = filepath.Join(dir, target)
	}
	return w.followLinks(filepath.Clean(target), links)
}

func (w *walk) dependOn(path string) {
	w.links[path] = true
	w.watch(filepath.Dir(path))
}

func (w *walk) visitDirectory(path, realPath string) {
	if w.directories[realPath] {
		return
	}
	w.directories[realPath] = true
	w.watch(realPath)
	entries, err := os.ReadDir(path)
	if err != nil {
		w.failed[path] = err
	}
	w.entryCount += len(entries)
	for _, entry := range entries {
		if w.entryCount <= maxEntries && !isHidden(entry.Name()) {
			w.visitEntry(filepath.Join(path, entry.Name()), filepath.Join(realPath, entry.Name()), entry.Type())
		}
	}
}

func (w *walk) visitEntry(path, realPath string, mode fs.FileMode) {
	isLink := mode&fs.ModeSymlink != 0
	if isLink {
		realPath = w.resolvePath(realPath, maxLinks)
	} else if !mode.IsDir() && !isManifest(path) {
		return
	}
	switch f := statFile(path, realPath); {
	case f.info != nil && f.info.IsDir():
		w.visitDirectory(path, realPath)
	case !isLink && errors.Is(f.err, fs.ErrNotExist): // deleted since it was listed
	case isManifest(path):
		w.files = append(w.files, f)
	}
}

// isInFailedDirectory reports whether a file may be missing only because its directory could not be listed.
func (w *walk) isInFailedDirectory(path string) bool {
	for len(w.failed) > 0 && w.failed[path] == nil {
		dir := filepath.Dir(path)
		if dir == path {
			return false
		}
		path = dir
	}
	return len(w.failed) > 0
}

// isHidden covers editors' lock and swap files, and the inner directories of a ConfigMap volume.
func isHidden(name string) bool {
	return strings.ContainsAny(name[:1], ".#~") || strings.HasSuffix(name, "~") || name == "lost+found"
}

func isManifest(path string) bool {
	ext := strings.ToLower(filepath.Ext(path))
	return ext == ".yaml" || ext == ".yml" || ext == ".json"
}
