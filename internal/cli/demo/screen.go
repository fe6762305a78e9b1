package demo

import (
	"fmt"
	"io"
	"os"
	"runtime"
	"strings"

	"golang.org/x/term"
)

// screen prints the demo. A terminal gets emphasis, and charts that grow.
type screen struct {
	out      io.Writer
	terminal bool
}

func newScreen(out io.Writer) screen {
	s := screen{out: out}
	if file, ok := out.(*os.File); ok && os.Getenv("TERM") != "dumb" {
		s.terminal = term.IsTerminal(int(file.Fd())) && runtime.GOOS != "windows" // whose console may print the escapes
	}
	return s
}

func (s screen) printTitle(format string, args ...any) {
	if s.terminal {
		format = "\x1b[1m" + format + "\x1b[0m"
	}
	fmt.Fprintf(s.out, "\n"+format+"\n", args...)
}

func (s screen) printLine(format string, args ...any) { fmt.Fprintf(s.out, "   "+format+"\n", args...) }

type bar struct {
	label string
	count int
}

// drawChart is called after each of a number of requests, and draws over its last picture.
func (s screen) drawChart(bars []bar, done, total int) {
	const width = 60
	if s.terminal && done > 1 {
		fmt.Fprintf(s.out, "\x1b[%dA", len(bars))
	}
	if s.terminal || done == total {
		for _, b := range bars {
			s.printLine("  %s %4d %s", b.label, b.count, strings.Repeat("■", (b.count*width+total-1)/total))
		}
	}
}
