package kubectlplugin

import (
	"fmt"
	"io"

	"sluice/internal/cli/terminal"
)

// progressLine counts the nodes that have finished. It prints only to a terminal.
type progressLine struct {
	out                                  io.Writer
	nodeCount, doneCount, unhealthyCount int
}

func newProgressLine(out io.Writer, nodeCount int) *progressLine {
	if !terminal.IsTerminal(out) {
		out = io.Discard
	}
	p := &progressLine{out: out, nodeCount: nodeCount}
	p.print()
	return p
}

func (p *progressLine) advance(isHealthy bool) {
	p.doneCount++
	if !isHealthy {
		p.unhealthyCount++
	}
	p.print()
}

func (p *progressLine) print() {
	_, _ = fmt.Fprintf(p.out, "%d of %d nodes done, %d unhealthy", p.doneCount, p.nodeCount, p.unhealthyCount)
}

func (p *progressLine) clear() { _, _ = io.WriteString(p.out, "\r\x1b[K") }
