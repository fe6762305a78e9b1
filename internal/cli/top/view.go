package top

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"sluice/internal/cli/terminal"
)

const (
	frameLineCount = 3 // summary, titles and keys
	minNumberWidth = 6
	minNameWidth   = 22 // an IPv4 address with its port
	maxTextWidth   = 24
)

// view is what the user has chosen to see.
type view struct {
	sample *Sample // nil until the selection has one
	err    error

	selection         Selection
	listNamespace     string // of the list of Services; empty for all
	orderIndex        int
	filter            string
	isTyping          bool
	selectedName      string // so that the cursor keeps its row as the order changes; empty for the first
	firstVisibleIndex int    // of the rows on the screen
}

func (v *view) showsServices() bool { return v.selection.Name == "" && !v.selection.ShowsClients }

func (v *view) getTable() ([]column, []Row) {
	columns, rows := cmp.Or(v.sample, &Sample{selection: v.selection}).getTable()
	rows = slices.DeleteFunc(slices.Clone(rows), func(r Row) bool { return v.showsServices() && !strings.Contains(r.Name, v.filter) })
	slices.SortFunc(rows, sortOrders[v.orderIndex].compare)
	return columns, rows
}

func (v *view) getSelectedIndex(rows []Row) int {
	return max(slices.IndexFunc(rows, func(r Row) bool { return r.Name == v.selectedName }), 0)
}

// handleKey returns false if the user quits.
func (v *view) handleKey(key string, height int) bool {
	if v.isTyping && key != ctrlC {
		v.editFilter(key)
		return true
	}
	_, rows := v.getTable()
	pageSize, before := height-frameLineCount, v.selection
	moves := map[string]int{up: -1, "k": -1, down: 1, "j": 1, pageUp: -pageSize, pageDown: pageSize, "g": -len(rows), "G": len(rows)}
	switch offset, isMove := moves[key]; {
	case key == "q", key == ctrlC:
		return false
	case isMove && len(rows) > 0:
		v.selectedName = rows[min(max(v.getSelectedIndex(rows)+offset, 0), len(rows)-1)].Name
	case key == "s":
		v.orderIndex, v.selectedName = (v.orderIndex+1)%len(sortOrders), ""
	case key == "/" && v.showsServices():
		v.isTyping = true
	case key == "c", (key == escape || key == left) && v.selection.ShowsClients:
		v.selection.ShowsClients = !v.selection.ShowsClients
	case (key == enter || key == right) && v.showsServices() && len(rows) > 0:
		v.selection.Namespace, v.selection.Name, _ = strings.Cut(rows[v.getSelectedIndex(rows)].Name, "/")
	case (key == escape || key == left) && v.selection.Name != "":
		v.selectedName, v.selection.Namespace, v.selection.Name = v.selection.String(), v.listNamespace, ""
	case key == escape:
		v.filter = ""
	}
	if v.selection != before {
		v.sample, v.err = nil, nil
	}
	return true
}

func (v *view) editFilter(key string) {
	switch {
	case key == enter:
		v.isTyping = false
	case key == escape:
		v.isTyping, v.filter = false, ""
	case key == backspace:
		v.filter = v.filter[:max(len(v.filter)-1, 0)]
	case len(key) == 1 && key[0] > ' ' && key[0] <= '~':
		v.filter += key
	}
}

// render returns a line for each row of the screen.
func (v *view) render(width, height int) []string {
	columns, rows := v.getTable()
	visibleCount, selectedIndex := max(height-frameLineCount, 1), v.getSelectedIndex(rows)
	v.firstVisibleIndex = max(min(v.firstVisibleIndex, selectedIndex, len(rows)-visibleCount), selectedIndex-visibleCount+1, 0)
	visible := rows[v.firstVisibleIndex:min(v.firstVisibleIndex+visibleCount, len(rows))]
	l := newLayout(columns, visible, width)

	lines := []string{truncateLine(v.formatSummary(rows), width), terminal.Paint(terminal.Bold, l.formatLine(listTitles(columns)))}
	for i := range visibleCount {
		switch {
		case i >= len(visible):
			lines = append(lines, "")
		case v.firstVisibleIndex+i == selectedIndex:
			lines = append(lines, terminal.Paint(terminal.Reverse, l.formatLine(formatCells(columns, visible[i]))))
		default:
			lines = append(lines, l.formatLine(formatCells(columns, visible[i])))
		}
	}
	return append(lines, terminal.Paint(terminal.Faint, truncateLine(v.formatKeyHelp(), width)))
}

func (v *view) formatSummary(rows []Row) string {
	switch {
	case v.err != nil:
		return v.err.Error()
	case v.sample == nil:
		return "Reading..."
	}
	var connectionRate, failureRate float64
	var connectionCount uint64
	for _, row := range v.sample.Services {
		connectionRate, failureRate, connectionCount = connectionRate+row.ConnectionsPerSecond, failureRate+row.sumFailureRates(), connectionCount+row.Connections
	}
	summary := fmt.Sprintf("%s connections/s, %s failures/s", formatRate(connectionRate), formatRate(failureRate))
	if v.selection.Name == "" {
		summary = fmt.Sprintf("Services with traffic: %d; %s", len(v.sample.Services), summary)
	} else {
		summary = v.sample.selection.String() + ": " + summary
	}
	switch {
	case v.sample.Warning != "":
		return summary + "; " + v.sample.Warning
	case !v.selection.ShowsClients && connectionCount > 0 && len(rows) > 0 && v.selection.Name != "" &&
		!slices.ContainsFunc(rows, func(r Row) bool { return r.Connections > 0 }):
		return summary + " (no connection counts by backend)"
	}
	return summary
}

func (v *view) formatKeyHelp() string {
	sort := "s sort: " + sortOrders[v.orderIndex].name
	switch {
	case v.isTyping:
		return "Filter: " + v.filter + "_"
	case v.selection.ShowsClients:
		return "q quit  Esc back  " + sort
	case v.selection.Name != "":
		return "q quit  Esc back  c clients  " + sort
	}
	return strings.TrimSuffix("q quit  Enter backends  c clients  "+sort+"  / filter: "+v.filter, ": ")
}

// layout has the columns that fit a screen. The name gets the width that the others leave.
type layout struct {
	columns     []column
	widths      []int
	screenWidth int
}

func newLayout(columns []column, rows []Row, screenWidth int) layout {
	l := layout{columns: columns, widths: []int{max(screenWidth, minNameWidth)}, screenWidth: screenWidth}
	for _, c := range columns[1:] {
		width := max(len(c.title), minNumberWidth)
		for _, row := range rows {
			width = min(max(width, len(c.format(row))), maxTextWidth)
		}
		if l.widths[0]-width-1 < minNameWidth {
			break
		}
		l.widths[0] -= width + 1
		l.widths = append(l.widths, width)
	}
	return l
}

func (l layout) formatLine(cells []string) string {
	padded := make([]string, len(l.widths))
	for i, width := range l.widths {
		if l.columns[i].isText {
			padded[i] = fmt.Sprintf("%-*s", width, truncateMiddle(cells[i], width))
		} else {
			padded[i] = fmt.Sprintf("%*s", width, cells[i])
		}
	}
	return truncateLine(strings.Join(padded, " "), l.screenWidth)
}

// truncateMiddle keeps both ends, since names that are alike differ at either.
func truncateMiddle(name string, width int) string {
	if len(name) <= width {
		return name
	}
	return name[:width/2] + "~" + name[len(name)-(width-width/2-1):]
}

func truncateLine(line string, width int) string {
	runes := []rune(terminal.Text(line))
	return string(runes[:min(len(runes), width)])
}
