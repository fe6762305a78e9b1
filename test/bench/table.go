//go:build linux

package main

import (
	"cmp"
	"fmt"
	"io"
	"math"
	"slices"
	"strings"
	"text/tabwriter"
)

// table holds a cell for each figure and proxy.
type table struct {
	title            string
	columns, figures []string
	cells            map[[2]string]string
	first            map[string]float64 // the first proxy's numbers, which the others are compared with
}

func newTable(title string, columns []string) *table {
	return &table{title: title, columns: columns, cells: map[[2]string]string{}, first: map[string]float64{}}
}

func (t *table) set(figure, column, text string) {
	if !slices.Contains(t.figures, figure) {
		t.figures = append(t.figures, figure)
	}
	t.cells[[2]string{figure, column}] = text
}

func (t *table) setNumber(figure, column string, value float64) {
	text := fmt.Sprintf("%.2f", value)
	if column == t.columns[0] {
		t.first[figure] = value
	} else if first, ok := t.first[figure]; ok {
		text += fmt.Sprintf(" (%.1fx)", first/value)
	}
	t.set(figure, column, text)
}

func (t *table) write(to io.Writer) error {
	w := tabwriter.NewWriter(to, 0, 0, 2, ' ', 0)
	fmt.Fprintf(w, "%s\t%s\n", t.title, strings.Join(t.columns, "\t"))
	for _, figure := range t.figures {
		row := []string{figure}
		for _, column := range t.columns {
			row = append(row, cmp.Or(t.cells[[2]string{figure, column}], "-"))
		}
		fmt.Fprintln(w, strings.Join(row, "\t"))
	}
	return w.Flush()
}

func computeMedian(values []float64) float64 {
	return slices.Sorted(slices.Values(values))[len(values)/2]
}

// computeMedianInterval is the 95 % confidence interval of the median, from order
// statistics, so it assumes nothing of the noise but independence.
func computeMedianInterval(values []float64) (low, high float64) {
	sorted := slices.Sorted(slices.Values(values))
	reach := int(math.Ceil(1.96 * math.Sqrt(float64(len(sorted))) / 2))
	return sorted[max(len(sorted)/2-reach, 0)], sorted[min(len(sorted)/2+reach, len(sorted)-1)]
}
