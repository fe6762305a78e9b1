package dataplane

import "context"

// TableReporter is a data plane that has tables of bounded size. The agent logs,
// counts and shows each table that is full.
type TableReporter interface {
	// TableUsage is called every sync period and for `sluice status`, one call at a time, from
	// another goroutine than the data plane's other methods. It must not delay those.
	TableUsage(ctx context.Context) ([]TableUsage, error)
}

// TableUsage is one reading of a bounded table.
type TableUsage struct {
	Name        string // a metric label, unique in the data plane, such as "IPv4 affinity"
	Used, Limit int
	// Overflows is a running total of the entries that were refused or evicted
	// for lack of space. It stays 0 where the data plane cannot count them.
	Overflows uint64
	// Effect says what happens while the table is full, such as "new clients are served without affinity".
	Effect string
}
