package top

import (
	"cmp"
	"strconv"

	"sluice/internal/cli/terminal"
)

// column is a column of a table. A narrow screen drops the last ones, and the first is the row's name.
type column struct {
	title  string
	format func(Row) string
	isText bool // it is aligned left
}

var (
	connectionRateColumn = column{title: "CONN/S", format: func(r Row) string { return formatRate(r.ConnectionsPerSecond) }}
	refusalRateColumn    = column{title: "REFUSED/S", format: func(r Row) string { return formatRate(r.RefusalsPerSecond) }}
	unansweredColumn     = column{title: "UNANSWERED", format: func(r Row) string { return strconv.Itoa(r.Unanswered) }}
	connectionsColumn    = column{title: "CONNS", format: func(r Row) string { return formatTotal(r.Connections) }}
	nodeColumn           = column{"NODE", func(r Row) string { return cmp.Or(r.Node, terminal.None) }, true}

	serviceColumns = []column{
		newNameColumn("SERVICE"), connectionRateColumn,
		{title: "REJ/S", format: func(r Row) string { return formatRate(r.RejectionsPerSecond) }},
		{title: "DROP/S", format: func(r Row) string { return formatRate(r.DropsPerSecond) }},
		refusalRateColumn, unansweredColumn,
		{title: "READY", format: func(r Row) string { return strconv.Itoa(r.Ready) }},
		connectionsColumn,
		{title: "REJECTS", format: func(r Row) string { return formatTotal(r.Rejections) }},
		{title: "DROPS", format: func(r Row) string { return formatTotal(r.Drops) }},
	}
	backendColumns = []column{
		newNameColumn("BACKEND"), {"POD", func(r Row) string { return cmp.Or(r.Pod, terminal.None) }, true},
		connectionRateColumn, refusalRateColumn, unansweredColumn, connectionsColumn,
		{title: "IN USE", format: func(r Row) string { return [...]string{"no", "yes"}[r.Ready] }},
		nodeColumn,
	}
	clientColumns = []column{
		newNameColumn("CLIENT"), {"POD", func(r Row) string { return cmp.Or(r.FormatPod(), terminal.None) }, true},
		connectionRateColumn, {title: "OPEN", format: func(r Row) string { return strconv.Itoa(r.Open) }}, nodeColumn,
	}
)

func newNameColumn(title string) column {
	return column{title, func(r Row) string { return r.Name }, true}
}

// getTable returns the rows that the sample's selection shows.
func (s *Sample) getTable() ([]column, []Row) {
	switch {
	case s.selection.ShowsClients:
		return clientColumns, s.Clients
	case s.selection.Name != "":
		return backendColumns, s.Backends
	}
	return serviceColumns, s.Services
}

func formatRate(rate float64) string {
	if rate > 0 && rate < 10 {
		return strconv.FormatFloat(rate, 'f', 1, 64)
	}
	return strconv.FormatFloat(rate, 'f', 0, 64)
}

// formatTotal returns at most seven characters.
func formatTotal(n uint64) string {
	unit := 0
	for ; n >= 1e7 || unit > 0 && n >= 1e6; unit++ {
		n /= 1000
	}
	return strconv.FormatUint(n, 10) + [...]string{"", "k", "M", "G", "T", "P"}[unit]
}

// Print writes a sample as a table.
func Print(page *terminal.Page, s *Sample) {
	columns, rows := s.getTable()
	var t terminal.Table
	t.Add(terminal.Bold, listTitles(columns)...)
	for _, row := range rows {
		t.Add(terminal.Plain, formatCells(columns, row)...)
	}
	page.Table("", &t)
	if s.Warning != "" {
		page.Line(terminal.Caution, "Warning: "+s.Warning)
	}
}

func listTitles(columns []column) []string {
	titles := make([]string, len(columns))
	for i, c := range columns {
		titles[i] = c.title
	}
	return titles
}

func formatCells(columns []column, row Row) []string {
	cells := make([]string, len(columns))
	for i, c := range columns {
		cells[i] = c.format(row)
	}
	return cells
}

type sortOrder struct {
	name    string
	compare func(a, b Row) int
}

var sortOrders = []sortOrder{
	{"connections", func(a, b Row) int {
		return cmp.Or(cmp.Compare(b.ConnectionsPerSecond, a.ConnectionsPerSecond), cmp.Compare(b.Connections, a.Connections),
			cmp.Compare(b.Open, a.Open), cmp.Compare(a.Name, b.Name))
	}},
	{"failures", func(a, b Row) int {
		return cmp.Or(cmp.Compare(b.sumFailureRates(), a.sumFailureRates()), cmp.Compare(b.Unanswered, a.Unanswered),
			cmp.Compare(b.Rejections+b.Drops, a.Rejections+a.Drops), cmp.Compare(a.Name, b.Name))
	}},
	{"name", func(a, b Row) int { return cmp.Compare(a.Name, b.Name) }},
}

func (r *Row) sumFailureRates() float64 {
	return r.RejectionsPerSecond + r.DropsPerSecond + r.RefusalsPerSecond
}
