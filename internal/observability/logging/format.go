package logging

import (
	"fmt"
	"io"
	"log/slog"
	"path"
	"time"

	"github.com/go-logr/logr"
	"k8s.io/klog/v2/textlogger"
)

// newTextHandler writes klog's lines: I0102 15:04:05.000000 PID file.go:12] "message" key="value".
func newTextHandler(w io.Writer) slog.Handler {
	return logr.ToSlogHandler(textlogger.NewLogger(textlogger.NewConfig(textlogger.Output(w))))
}

// newJSONHandler writes the objects of Kubernetes components: ts in milliseconds,
// caller, msg, and v on all but errors.
func newJSONHandler(w io.Writer) slog.Handler {
	return slog.NewJSONHandler(w, &slog.HandlerOptions{AddSource: true, ReplaceAttr: replaceJSONAttr})
}

func replaceJSONAttr(groups []string, attr slog.Attr) slog.Attr {
	switch value := attr.Value.Any().(type) {
	case time.Time:
		if attr.Key == slog.TimeKey && len(groups) == 0 {
			return slog.Float64("ts", float64(value.UnixMicro())/1e3)
		}
	case slog.Level:
		if value >= slog.LevelError {
			return slog.Attr{}
		}
		return slog.Int("v", max(0, int(-value)))
	case *slog.Source:
		directory, file := path.Split(value.File)
		return slog.String("caller", fmt.Sprintf("%s/%s:%d", path.Base(directory), file, value.Line))
	case fmt.Stringer:
		return slog.String(attr.Key, fmt.Sprint(value)) // which survives a nil pointer
	}
	return attr
}
