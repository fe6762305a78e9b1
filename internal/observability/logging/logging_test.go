package logging

import (
	"bytes"
	"encoding/json"
	"errors"
	"log/slog"
	"net/http"
	"net/http/httptest"
	"reflect"
	"regexp"
	"strings"
	"testing"
	"time"

	"k8s.io/klog/v2"
)

func TestText(t *testing.T) {
	var log bytes.Buffer
	Setup(Options{}, nil, &log)
	slog.With("a", 1).Warn("Ours", "text", "\x1b[2J")
	klog.ErrorS(errors.New("bad"), "Theirs")
	klog.Infof("Plain %d", 3)
	const header = `\d{4} [\d:.]{15} +\d+ logging_test.go:\d+\] `
	expected := `^W` + header + `"Ours" a=1 text="\\x1b\[2J"\nE` + header + `"Theirs" err="bad"\nI` + header + `"Plain 3"\n$`
	if !regexp.MustCompile(expected).Match(log.Bytes()) {
		t.Errorf("got\n%s\nexpected\n%s", &log, expected)
	}
}

func TestSplitJSON(t *testing.T) {
	var stdout, stderr bytes.Buffer
	Setup(Options{JSON: true, SplitStream: true, Verbosity: 2}, &stdout, &stderr)
	slog.Debug("Ours", "took", time.Second)
	klog.ErrorS(errors.New("bad"), "Theirs")
	for stream, expected := range map[*bytes.Buffer]map[string]any{
		&stdout: {"msg": "Ours", "v": 2.0, "took": "1s"},
		&stderr: {"msg": "Theirs", "err": "bad"},
	} {
		var actual map[string]any
		if err := json.Unmarshal(stream.Bytes(), &actual); err != nil {
			t.Fatalf("%s: %v", stream, err)
		}
		millis, _ := actual["ts"].(float64)
		caller, _ := actual["caller"].(string)
		delete(actual, "ts")
		delete(actual, "caller")
		if time.Since(time.UnixMilli(int64(millis))).Abs() > time.Hour || !strings.HasPrefix(caller, "logging/logging_test.go:") || !reflect.DeepEqual(actual, expected) {
			t.Errorf("got %s, expected %v", stream, expected)
		}
	}
}

func listMessages(log *bytes.Buffer) string {
	log.Reset()
	slog.Debug("debug")
	klog.V(1).InfoS("one")
	klog.V(4).InfoS("four")
	klog.Background().V(4).Info("contextual")
	return strings.ReplaceAll(strings.Join(regexp.MustCompile(`"\w+"`).FindAllString(log.String(), -1), " "), `"`, "")
}

func TestVerbosity(t *testing.T) {
	for _, test := range []struct {
		options  Options
		expected string
	}{
		{Options{}, ""},
		{Options{Verbosity: 1}, "one"},
		{Options{Verbosity: 2}, "debug one"},
		{Options{Verbosity: 4}, "debug one four contextual"},
		{Options{Files: []FileVerbosity{{"other", 9}}}, ""},
		{Options{Files: []FileVerbosity{{"other", 9}, {"logging_*", 2}}}, "debug one"},
		{Options{Files: []FileVerbosity{{"logging_test", 4}}}, "debug one four contextual"},
	} {
		var log bytes.Buffer
		Setup(test.options, nil, &log)
		if actual := listMessages(&log); actual != test.expected {
			t.Errorf("%+v shows %q, expected %q", test.options, actual, test.expected)
		}
	}
}

func TestVerbosityHandler(t *testing.T) {
	var log bytes.Buffer
	Setup(Options{}, nil, &log)
	for _, step := range []struct {
		method, body string
		status       int
		expected     string
	}{
		{http.MethodGet, "4", http.StatusNotAcceptable, ""},
		{http.MethodPut, "2\n", http.StatusOK, "debug one"},
		{http.MethodPut, "-1", http.StatusBadRequest, "debug one"},
		{http.MethodPut, "0", http.StatusOK, ""},
	} {
		reply := httptest.NewRecorder()
		VerbosityHandler().ServeHTTP(reply, httptest.NewRequest(step.method, "/debug/flags/v", strings.NewReader(step.body)))
		if actual := listMessages(&log); reply.Code != step.status || actual != step.expected {
			t.Errorf("%+v: status %d, shows %q", step, reply.Code, actual)
		}
	}
}
