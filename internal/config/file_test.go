package config

import (
	"bytes"
	"context"
	"log/slog"
	"os"
	"path/filepath"
	"reflect"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"golang.org/x/text/encoding/unicode"
)

func TestFileAsPeopleSaveIt(t *testing.T) {
	const clean = header + "mode: ipvs\niptables:\n  masqueradeBit: 3\n"
	const asJSON = "{\n\t\"apiVersion\": \"" + apiVersion + "\",\n\t\"kind\": \"" + kind + "\",\n\t\"mode\": \"ipvs\",\n\t\"iptables\": {\"masqueradeBit\": 3}\n}"
	wide, err := unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder().String(clean)
	if err != nil {
		t.Fatal(err)
	}
	expected := getEffectiveConfig(mustLoad(t, clean, ""))
	for name, file := range map[string]string{
		"CRLF":            strings.ReplaceAll("---\n"+clean+"---\n", "\n", "\r\n"),
		"BOM":             "\ufeff" + clean,
		"UTF-16":          wide,
		"JSON":            asJSON,
		"JSON with a BOM": "\ufeff" + asJSON,
		"JSON's escapes":  strings.NewReplacer("io/", `io\/`, `"mode"`, `"note": "\ud83d\ude00", "mode"`).Replace(asJSON),
		"accents":         "# Réglages ✅\n" + clean,
		"empty documents": "# ours\n---\n---\n" + clean + "--- # the end\n",
		"among others":    "kind: InitConfiguration\nmode: 3\n---\n" + clean,
		"a field twice":   header + "mode: ebpf\n" + strings.TrimPrefix(clean, header),
	} {
		if got := getEffectiveConfig(mustLoad(t, file, "")); !reflect.DeepEqual(got, expected) {
			t.Errorf("%s: got %+v, expected %+v", name, got, expected)
		}
	}
}

func TestRefusedFiles(t *testing.T) {
	for file, expected := range map[string]string{
		"\n":                                "no document has kind",
		"mode: ipvs":                        "no document has kind",
		"kind: " + kind:                     "apiVersion",
		header + "---\n" + header:           "second",
		header + "mode: [":                  "line 3",
		header + strings.Repeat("#", 1<<20): "larger than 1 MiB",
	} {
		if _, err := load(t, file, ""); err == nil || !strings.Contains(err.Error(), expected) || !strings.Contains(err.Error(), "config.conf") {
			t.Errorf("%.80q: got %v, expected the file's name and %q", file, err, expected)
		}
	}
}

func TestWatchReportsEachChangeOnce(t *testing.T) {
	var log bytes.Buffer
	defer slog.SetDefault(slog.Default())
	slog.SetDefault(slog.New(slog.NewTextHandler(&log, nil)))
	must := func(err error) {
		t.Helper()
		if err != nil {
			t.Fatal(err)
		}
	}
	// The kubelet's layout: config.conf -> ..data/config.conf, and ..data -> a directory for each version.
	dir := t.TempDir()
	path := filepath.Join(dir, "config.conf")
	publish := func(content string) {
		must(os.Symlink(filepath.Dir(writeFile(t, content)), dir+"/..data_tmp"))
		must(os.Rename(dir+"/..data_tmp", dir+"/..data"))
	}
	publish("first")
	must(os.Symlink("..data/config.conf", path))
	file, err := readFile(path)
	must(err)

	synctest.Test(t, func(t *testing.T) {
		ctx, cancel := context.WithCancel(t.Context())
		defer cancel()
		go file.Watch(ctx, time.Second)
		expect := func(step string, expected int) {
			time.Sleep(5 * time.Second)
			synctest.Wait()
			if got := strings.Count(log.String(), "restart to apply"); got != expected {
				t.Errorf("after %s: %d reports, expected %d", step, got, expected)
			}
		}
		publish("first")
		expect("a swap to the same content", 0)
		publish("second")
		expect("a swap", 1)
		must(os.WriteFile(path, []byte("third"), 0o644))
		expect("a write", 2)
		must(os.Rename(writeFile(t, "fourth"), path))
		expect("a rename", 3)
		must(os.WriteFile(path, []byte("first"), 0o644))
		expect("a revert", 3)
	})
}
