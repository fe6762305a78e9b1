// Package logging writes the messages of log/slog and of klog, which client-go
// uses, to one place in one of kube-proxy's two formats.
package logging

import (
	"context"
	"fmt"
	"io"
	"log/slog"
	"net/http"
	"path/filepath"
	"runtime"
	"strconv"
	"strings"
	"sync/atomic"

	"github.com/go-logr/logr"
	"k8s.io/klog/v2"
)

// Options are kube-proxy's logging settings.
type Options struct {
	JSON        bool
	SplitStream bool // only errors go to stderr
	Verbosity   int
	Files       []FileVerbosity
}

// FileVerbosity raises the verbosity of the source files whose name, without
// directory or ".go", matches a shell pattern. The first match counts.
type FileVerbosity struct {
	Pattern   string
	Verbosity int
}

// debugVerbosity is the verbosity from which slog.Debug shows.
const debugVerbosity = 2

var verbosity struct {
	general atomic.Int64
	files   atomic.Int64 // the highest of any file
}

// Setup directs both loggers.
func Setup(o Options, stdout, stderr io.Writer) {
	format := newTextHandler
	if o.JSON {
		format = newJSONHandler
	}
	h := handler{info: format(stderr), files: o.Files}
	h.errors = h.info
	if o.SplitStream {
		h.info = format(stdout)
	}
	highest := 0
	for _, file := range o.Files {
		highest = max(highest, file.Verbosity)
	}
	verbosity.files.Store(int64(highest))
	setVerbosity(o.Verbosity)

	klog.SetLoggerWithOptions(logr.FromSlogHandler(h), klog.ContextualLogger(true))
	h.own = true
	slog.SetDefault(slog.New(h))
}

func setVerbosity(v int) {
	verbosity.general.Store(int64(v))
	// klog drops what is above its own level before a handler sees it.
	_ = new(klog.Level).Set(strconv.Itoa(getMaxVerbosity()))
}

func getMaxVerbosity() int { return int(max(verbosity.general.Load(), verbosity.files.Load())) }

// VerbosityHandler serves /debug/flags/v: a PUT of a number sets the verbosity.
func VerbosityHandler() http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if r.Method != http.MethodPut {
			http.Error(w, "unsupported http method", http.StatusNotAcceptable)
			return
		}
		body, readErr := io.ReadAll(http.MaxBytesReader(w, r.Body, 32))
		v, err := strconv.ParseUint(strings.TrimSpace(string(body)), 10, 31)
		if readErr != nil || err != nil {
			http.Error(w, "the body must be a verbosity, such as 2", http.StatusBadRequest)
			return
		}
		setVerbosity(int(v))
		fmt.Fprintf(w, "successfully set klog.logging.verbosity to %d\n", v)
	})
}

// handler filters by verbosity, and passes records on with klog's V(n) as level -n.
type handler struct {
	info, errors slog.Handler
	files        []FileVerbosity
	own          bool // the records are Sluice's, with slog's levels
}

func (h handler) convertLevel(convertLevel slog.Level) slog.Level {
	if h.own && convertLevel < slog.LevelInfo {
		return min(convertLevel-slog.LevelDebug, 0) - debugVerbosity
	}
	return convertLevel
}

func (h handler) Enabled(_ context.Context, level slog.Level) bool {
	return int(-h.convertLevel(level)) <= getMaxVerbosity()
}

func (h handler) Handle(ctx context.Context, r slog.Record) error {
	r.Level = h.convertLevel(r.Level)
	if v := int(-r.Level); v > int(verbosity.general.Load()) && v > h.getFileVerbosity(r.PC) {
		return nil
	}
	if r.Level >= slog.LevelError {
		return h.errors.Handle(ctx, r)
	}
	return h.info.Handle(ctx, r)
}

func (h handler) getFileVerbosity(pc uintptr) int {
	frame, _ := runtime.CallersFrames([]uintptr{pc}).Next()
	name := strings.TrimSuffix(filepath.Base(frame.File), ".go")
	for _, file := range h.files {
		if matched, _ := filepath.Match(file.Pattern, name); matched {
			return file.Verbosity
		}
	}
	return 0
}

func (h handler) WithAttrs(attrs []slog.Attr) slog.Handler {
	h.info, h.errors = h.info.WithAttrs(attrs), h.errors.WithAttrs(attrs)
	return h
}

func (h handler) WithGroup(name string) slog.Handler {
	h.info, h.errors = h.info.WithGroup(name), h.errors.WithGroup(name)
	return h
}
