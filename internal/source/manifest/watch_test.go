package manifest

import (
	"context"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"runtime"
	"strings"
	"testing"
	"time"

	"sluice/internal/model"
)

// watchFixture is a watched directory, with the source's updates and error logs.
type watchFixture struct {
	*testing.T
	dir     string
	updates chan *model.Update
	logs    chan string
}

func newWatchFixture(t *testing.T) *watchFixture {
	return &watchFixture{t, filepath.Join(t.TempDir(), "manifests"), make(chan *model.Update), make(chan string, 100)}
}

func (f *watchFixture) Write(line []byte) (int, error) {
	f.logs <- string(line)
	return len(line), nil
}

func (f *watchFixture) path(name string) string { return filepath.Join(f.dir, name) }

func (f *watchFixture) write(name, text string) {
	ok(f.T, os.MkdirAll(filepath.Dir(f.path(name)), 0o700))
	ok(f.T, os.WriteFile(f.path(name), []byte(text), 0o600))
}

func (f *watchFixture) start(name, expected string) {
	f.Helper()
	logger := slog.Default()
	slog.SetDefault(slog.New(slog.NewTextHandler(f, &slog.HandlerOptions{Level: slog.LevelError})))
	done := make(chan error, 1)
	go func() { done <- New(f.path(name), "here", "").Run(f.Context(), f.updates) }()
	f.Cleanup(func() {
		ok(f.T, <-done)
		slog.SetDefault(logger)
	})
	f.expect(expected)
}

// expect checks the next update, which must come before the periodic scan would bring it.
func (f *watchFixture) expect(expected string) {
	f.Helper()
	select {
	case u := <-f.updates:
		var got []string
		for _, s := range u.Services.Set {
			got = append(got, fmt.Sprintf("%s:%d", s.Name.Name, s.Ports[0].Port))
		}
		for _, s := range u.Slices.Set {
			got = append(got, s.Name.Name)
		}
		for _, name := range append(u.Services.Deleted, u.Slices.Deleted...) {
			got = append(got, "-"+name.Name)
		}
		if strings.Join(got, " ") != expected {
			f.Fatalf("got update %q, expected %q", got, expected)
		}
	case <-time.After(rescanInterval - time.Second):
		f.Fatalf("no update; expected %q", expected)
	}
}

func (f *watchFixture) expectLog(expected string) {
	f.Helper()
	select {
	case line := <-f.logs:
		if !strings.Contains(line, expected) {
			f.Fatalf("logged %s, expected %q", line, expected)
		}
	case <-time.After(rescanInterval):
		f.Fatalf("nothing logged; expected %q", expected)
	}
}

func TestOnlyChangesAreSent(t *testing.T) {
	f := newWatchFixture(t)
	f.write("a.yaml", join(service("a", 1), service("b", 1)))
	for _, name := range []string{".a.yaml", "a.yaml~", "#a.yaml", "a.yaml.swp", ".git/x.json", "README.md"} {
		f.write(name, "[")
	}
	f.start("", "a:1 b:1")
	f.write("a.yaml", join(service("a", 2), service("b", 1)))
	f.expect("a:2")
	f.write("sub/deep/c.yml", service("c", 1))
	f.expect("c:1")
	ok(t, os.Rename(f.path("sub"), f.path("moved")))
	f.write("moved/deep/c.yml", service("c", 2))
	f.expect("c:2")
	f.write("moved/deep/c.yml", service("c", 3))
	f.expect("c:3")
	ok(t, os.Remove(f.path("a.yaml")))
	f.write("b.yaml", service("b", 1))
	f.expect("-a")
}

func TestABrokenFileKeepsServingAndIsLoggedOnce(t *testing.T) {
	f := newWatchFixture(t)
	f.write("a.yaml", service("a", 1))
	f.start("", "a:1")
	for i, c := range []struct{ text, log string }{{service("a", 0), "spec.ports[0].port"}, {"", "is empty"}} {
		f.write("a.yaml", c.text)
		f.expectLog(c.log)
		f.write("b.yaml", service("b", i+1))
		f.expect(fmt.Sprint("b:", i+1))
	}
	f.write("a.yaml", "# nothing\n")
	f.expect("-a")
	if len(f.logs) > 0 {
		t.Error(<-f.logs)
	}
}

func TestConflictingDefinitionWaitsForOtherFile(t *testing.T) {
	f := newWatchFixture(t)
	f.write("z.yaml", service("a", 1))
	f.start("", "a:1")
	f.write("b.yaml", service("a", 2))
	f.expectLog("defined twice")
	f.write("z.yaml", join(service("a", 1), service("z", 1)))
	f.expect("z:1")
	f.write("z.yaml", service("z", 1))
	f.expect("a:2")
}

func TestAnOpenFileIsLeftAlone(t *testing.T) {
	f := newWatchFixture(t)
	f.write("a.yaml", join(service("a", 1), service("b", 1)))
	if _, known := openForWriting(f.path("a.yaml")); !known {
		t.Skip("this system does not tell whether a file is open for writing")
	}
	f.start("", "a:1 b:1")
	file := must(os.Create(f.path("a.yaml")))
	must(file.WriteString(service("a", 2)))
	f.write("c.yaml", service("c", 1))
	f.expect("c:1")
	must(file.WriteString("---\n" + service("b", 1)))
	f.write("c.yaml", service("c", 2))
	f.expect("c:2")
	ok(t, file.Close())
	f.expect("a:2")
}

func TestDirectoryMayBeReplaced(t *testing.T) {
	f := newWatchFixture(t)
	f.write("a.yaml", service("a", 1))
	f.start("", "a:1")
	ok(t, os.RemoveAll(f.dir))
	f.expectLog("manifests")
	f.write("b.yaml", service("a", 2))
	f.expect("a:2")
	f.write("../next/b.yaml", service("a", 3))
	ok(t, os.Rename(f.dir, f.path("../old")))
	ok(t, os.Rename(f.path("../next"), f.dir))
	f.expect("a:3")
	f.write("b.yaml", service("a", 4))
	f.expect("a:4")
}

func TestConfigMapVolume(t *testing.T) {
	if runtime.GOOS == "windows" {
		t.Skip("symbolic links need a privilege")
	}
	for _, watched := range []string{"", "a.yaml"} {
		t.Run(watched, func(t *testing.T) {
			f := newWatchFixture(t)
			swap := func(version int) {
				f.write(fmt.Sprintf("..%d/a.yaml", version), service("a", version))
				ok(t, os.Symlink(fmt.Sprint("..", version), f.path("..data_tmp")))
				ok(t, os.Rename(f.path("..data_tmp"), f.path("..data")))
			}
			swap(1)
			ok(t, os.Symlink("..data/a.yaml", f.path("a.yaml")))
			ok(t, os.Symlink(".", f.path("loop")))
			f.start(watched, "a:1")
			for version := 2; version < 5; version++ {
				swap(version)
				f.expect(fmt.Sprint("a:", version))
			}
			f.write("..4/a.yaml", service("a", 5))
			f.expect("a:5")
		})
	}
}

func TestEndpointsReturnWhenTheControllersSliceGoes(t *testing.T) {
	f := newWatchFixture(t)
	f.write("e.yaml", endpoints)
	f.write("s.yaml", controlledSlice)
	f.start("", "web-1")
	ok(t, os.Remove(f.path("s.yaml")))
	f.expect("web:0:IPv4 web:0:IPv6 -web-1")
}

func TestBadInputAtTheStartIsFatal(t *testing.T) {
	f := newWatchFixture(t)
	f.write("a.yaml", service("a", 0))
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	defer cancel()
	for _, name := range []string{"a.yaml", "missing"} {
		if err := New(f.path(name), "here", "").Run(ctx, f.updates); err == nil || !strings.Contains(err.Error(), name) {
			t.Errorf("%s: got %v", name, err)
		}
	}
}
