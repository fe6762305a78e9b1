// Package source defines where the plan's input comes from, and converts
// Kubernetes objects to the plan's records.
package source

import (
	"cmp"
	"context"
	"maps"
	"slices"
	"sync"
	"time"

	"sluice/internal/model"
)

// Source follows Services, EndpointSlices and the Node.
type Source interface {
	// Run sends updates until ctx ends. Nothing is served until they have included
	// a snapshot of Services, a snapshot of slices and the Node, which may be
	// the zero Node. An error means that the source cannot go on.
	Run(ctx context.Context, updates chan<- *model.Update) error
	// RequestNodeAddrs asks for a snapshot of NodeAddrs and its later changes. It does not block, and may be called at any time.
	RequestNodeAddrs()
	// FetchDetails reads the details of some Services anew. It may be called at any time, and delays no update.
	FetchDetails(context.Context, DetailsQuery) (Details, error)
	// Name says what the source is, for operators.
	Name() string
	// Faults returns what keeps it from following its objects now. It may be called at any time.
	Faults() []Fault
	// DataAge is how long ago the source last knew that its objects were current. It may be called at any time.
	DataAge() time.Duration
}

// Fault is something that is wrong with one part of a source: a resource or a file.
type Fault struct {
	Since time.Time
	Err   error
}

// ErrorTracker keeps the current error of each part of a source. The zero value has none.
type ErrorTracker struct {
	mu     sync.Mutex
	faults map[string]Fault
}

// RecordResult sets the error of part, or clears it if err is nil.
func (t *ErrorTracker) RecordResult(part string, err error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if err == nil {
		delete(t.faults, part)
		return
	}
	if t.faults == nil {
		t.faults = map[string]Fault{}
	}
	t.faults[part] = Fault{cmp.Or(t.faults[part].Since, time.Now()), err}
}

// Faults returns the faults, the oldest first.
func (t *ErrorTracker) Faults() []Fault {
	t.mu.Lock()
	defer t.mu.Unlock()
	return slices.SortedFunc(maps.Values(t.faults), func(a, b Fault) int { return a.Since.Compare(b.Since) })
}

// DataAge is the age of the oldest fault, which suits a source that is current whenever it has none.
func (t *ErrorTracker) DataAge() time.Duration {
	if faults := t.Faults(); len(faults) > 0 {
		return time.Since(faults[0].Since)
	}
	return 0
}

// Send delivers an update, unless ctx ends first.
func Send(ctx context.Context, updates chan<- *model.Update, update model.Update) {
	update.ReceivedAt = time.Now()
	select {
	case updates <- &update:
	case <-ctx.Done():
	}
}
