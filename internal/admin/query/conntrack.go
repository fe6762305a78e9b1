package query

import (
	"context"
	"errors"
	"maps"
	"slices"

	"sluice/internal/linux/conntrack"
	"sluice/internal/netutil"
)

// maxScanCount bounds the filtered scans of one pass. Each walks the kernel's whole table.
const maxScanCount = 4

var errEventsLost = errors.New("conntrack's events came faster than they could be read")

// filterSet holds the filters that together select some entries.
type filterSet map[conntrack.Filter]bool

// reduce returns at most maxScanCount filters that select the same entries, and possibly more.
func (s filterSet) reduce() []conntrack.Filter {
	if len(s) <= maxScanCount {
		return slices.Collect(maps.Keys(s))
	}
	wider := filterSet{}
	for filter := range s {
		wider[conntrack.Filter{Family: filter.Family}] = true
	}
	return wider.reduce()
}

func getBackendKey(e *conntrack.Entry) backendKey {
	return backendKey{Address: e.ReplySource, Protocol: e.Protocol}
}

func getDestinationKey(e *conntrack.Entry) netutil.Key {
	return netutil.Key{Addr: e.Destination.Addr(), Port: e.Destination.Port(), Protocol: e.Protocol}
}

// startReceiving calls handle with conntrack's events, on another goroutine, until stop returns.
// An error from stop means that handle has missed some or all.
func startReceiving(ctx context.Context, withCreated bool, handle func(conntrack.Event, *conntrack.Entry)) (stop func() error) {
	subscription, err := conntrack.Subscribe(withCreated)
	if err != nil {
		return func() error { return err }
	}
	ctx, cancel := context.WithCancel(ctx)
	done := make(chan error, 1)
	go func() {
		isComplete, err := subscription.Receive(ctx, handle)
		if err == nil && !isComplete {
			err = errEventsLost
		}
		done <- errors.Join(err, subscription.Close())
	}()
	return func() error { cancel(); return <-done }
}
