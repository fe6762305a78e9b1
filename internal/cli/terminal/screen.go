// Package terminal writes text and tables for people.
package terminal

import (
	"bytes"
	"io"
	"os"
	"slices"
	"strings"
	"unicode"
	"unicode/utf8"

	"golang.org/x/term"
)

// Style is a terminal's code for a look.
type Style string

// The styles.
const (
	Plain   Style = ""
	Bold    Style = "1"
	Faint   Style = "2"
	Reverse Style = "7"
	Bad     Style = "31"
	Good    Style = "32"
	Caution Style = "33"
)

// Text keeps a name or a message from moving the cursor or starting a line.
func Text(s string) string {
	if !slices.ContainsFunc([]byte(s), func(c byte) bool { return c < ' ' || c > '~' }) {
		return s
	}
	return strings.Map(func(r rune) rune {
		switch {
		case unicode.IsGraphic(r):
			return r
		case unicode.IsSpace(r):
			return ' '
		}
		return unicode.ReplacementChar
	}, s)
}

// Lines is Text for a message of several lines.
func Lines(s string) string {
	lines := strings.Split(s, "\n")
	for i, line := range lines {
		lines[i] = Text(line)
	}
	return strings.Join(lines, "\n")
}

// IsTerminal reports whether a stream is one.
func IsTerminal(stream io.Writer) bool {
	file, ok := stream.(*os.File)
	return ok && term.IsTerminal(int(file.Fd()))
}

// Page gathers lines.
type Page struct {
	bytes.Buffer
	IsWide bool // for -o wide: tables have all columns, and lists all items
	colour bool
}

// NewPage has colour only if it is for a terminal whose user has not declined that.
func NewPage(destination io.Writer) *Page {
	return &Page{colour: IsTerminal(destination) && os.Getenv("NO_COLOR") == "" && os.Getenv("TERM") != "dumb"}
}

// Line adds a line.
func (p *Page) Line(style Style, text string) {
	if style != Plain && p.colour {
		p.WriteString(Paint(style, Text(text)))
	} else {
		p.WriteString(Text(text))
	}
	p.WriteByte('\n')
}

// Paint gives text a style.
func Paint(style Style, text string) string { return "\x1b[" + string(style) + "m" + text + "\x1b[m" }

// Row is a line of a table.
type Row struct {
	Style Style
	Cells []string
}

// Table aligns rows. The zero Table is empty.
type Table struct {
	Rows        []Row
	IsWide      bool  // tells the code that fills the table to list all items
	WideColumns []int // the indices, in ascending order, of the columns that only a wide page has
}

// Add adds a row.
func (t *Table) Add(style Style, cells ...string) { t.Rows = append(t.Rows, Row{style, cells}) }

const gap = 2

// Table adds a table, which it may modify. A row's last cell takes no part in the alignment.
func (p *Page) Table(indent string, t *Table) {
	for i := 0; i < len(t.Rows) && !p.IsWide; i++ {
		for _, column := range slices.Backward(t.WideColumns) {
			t.Rows[i].Cells = slices.Delete(t.Rows[i].Cells, column, column+1)
		}
	}
	var widths []int
	size := 0
	for _, row := range t.Rows {
		size += len(indent) + len(row.Cells[len(row.Cells)-1]) + 1
		for i, cell := range row.Cells[:len(row.Cells)-1] {
			if i == len(widths) {
				widths = append(widths, 0)
			}
			widths[i] = max(widths[i], utf8.RuneCountInString(cell))
		}
	}
	for _, width := range widths {
		size += (width + gap) * len(t.Rows)
	}
	p.Grow(size)
	var line []byte
	for _, row := range t.Rows {
		line = append(line[:0], indent...)
		last := len(row.Cells) - 1
		for i, cell := range row.Cells[:last] {
			line = append(append(line, cell...), strings.Repeat(" ", widths[i]+gap-utf8.RuneCountInString(cell))...)
		}
		p.Line(row.Style, strings.TrimRight(string(append(line, row.Cells[last]...)), " "))
	}
}
