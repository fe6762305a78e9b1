//go:build linux

package scenario

import (
	"flag"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/rogpeppe/go-internal/txtar"

	_ "sluice/internal/cli" // so that go test does not reuse a result from before the product changed

	"sluice/test/framework/sandbox"
)

var allModes = flag.Bool("all-modes", false, "run every test in the variants of each mode too")

func TestMain(m *testing.M) { os.Exit(sandbox.MainWithSluice(m)) }

func TestScenarios(t *testing.T) {
	paths, _ := filepath.Glob("testdata/*.txtar")
	if len(paths) == 0 {
		t.Fatal("no scenarios in testdata")
	}
	forModes(t, modes, func(t *testing.T, m mode) {
		for _, path := range paths {
			name := strings.TrimSuffix(filepath.Base(path), ".txtar")
			if !*allModes && !regexp.MustCompile(m.subset).MatchString(name) {
				continue
			}
			t.Run(name, func(t *testing.T) {
				t.Parallel()
				runScenario(t, m, path)
			})
		}
	})
}

func forEachMode(t *testing.T, test func(*testing.T, mode)) { forModes(t, listGeneralModes(), test) }

func listGeneralModes() []mode {
	return slices.DeleteFunc(slices.Clone(modes), func(m mode) bool { return m.subset != "" && !*allModes })
}

func forModes(t *testing.T, selected []mode, test func(*testing.T, mode)) {
	for _, m := range selected {
		t.Run(m.name, func(t *testing.T) {
			for _, name := range append([]string{"br_netfilter"}, m.requirements...) {
				sandbox.Require(t, name, facilities[name]())
			}
			test(t, m)
		})
	}
}

// line is a step or an expectation.
type line struct {
	location string // file:number
	words    []string
}

func (l line) String() string { return l.location + ": " + strings.Join(l.words, " ") }

func (l line) isExpectation() bool { return steps[l.words[0]] == nil && slices.Contains(l.words, "=>") }

func readLines(path string, script []byte) (lines []line) {
	for i, text := range strings.Split(string(script), "\n") {
		text, _, _ = strings.Cut(text, "#")
		if words := strings.Fields(text); len(words) > 0 {
			lines = append(lines, line{fmt.Sprintf("%s:%d", path, i+1), words})
		}
	}
	return lines
}

func runScenario(t *testing.T, m mode, path string) {
	archive, err := txtar.ParseFile(path)
	sandbox.RequireNoError(t, err)
	lines := readLines(path, archive.Comment)
	if !slices.ContainsFunc(lines, line.isExpectation) {
		t.Fatal("the scenario expects no traffic")
	}
	if lines[0].words[0] == "requires" {
		checkRequirements(t, m, lines[0].words[1:])
		lines = lines[1:]
	}
	w := newTestEnv(t, m, archive.Files)
	w.runLines(lines)
	if len(w.loadGenerators) > 0 && !t.Failed() {
		t.Error("a load generator is still running: stop-load is missing")
	}
	if !t.Failed() {
		sandbox.RequireNoError(t, w.verifyKernelState())
	}
}

func (w *testEnv) runLines(lines []line) {
	for len(lines) > 0 && !w.t.Failed() {
		count := slices.IndexFunc(lines, func(l line) bool { return !l.isExpectation() })
		switch count {
		case 0:
			w.runStep(lines[0])
			count = 1
		case -1:
			count = len(lines)
			fallthrough
		default:
			w.expectAll(lines[:count])
		}
		lines = lines[count:]
	}
}

func checkRequirements(t *testing.T, m mode, needs []string) {
	for _, need := range needs {
		need, negated := strings.CutPrefix(need, "!")
		if !slices.Contains(traits, trait(need)) {
			t.Fatalf("unknown trait %q, expected one of %v", need, traits)
		}
		if has := slices.Contains(m.traits, trait(need)); has == negated {
			t.Skipf("mode %s: the trait %q is %t", m.name, need, has)
		}
		if probe := facilities[need]; probe != nil {
			sandbox.Require(t, need, probe())
		}
	}
}

func (w *testEnv) runStep(l line) {
	step := steps[l.words[0]]
	switch {
	case step == nil:
		w.t.Fatalf("%s\nis neither a step nor an expectation", l)
	case len(l.words)-1 < step.minWords:
		w.t.Fatalf("%s\nhas too few arguments", l)
	}
	if err := step.run(w, l.words[1:]); err != nil {
		w.t.Fatalf("%s\n%v", l, err)
	}
}

// expectAll checks expectations concurrently, so that their waits for drops overlap.
func (w *testEnv) expectAll(lines []line) {
	if err := w.sync(); err != nil {
		w.t.Fatalf("before %s\n%v", lines[0], err)
	}
	var running sync.WaitGroup
	for _, l := range lines {
		checks, err := w.parseExpectation(l.words)
		if err != nil {
			w.t.Errorf("%s\n%v", l, err)
		}
		for _, check := range checks {
			running.Go(func() {
				if err := check(); err != nil {
					w.t.Errorf("%s\n%v", l, err)
				}
			})
		}
	}
	running.Wait()
}
