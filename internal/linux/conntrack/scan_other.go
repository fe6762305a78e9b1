//go:build !linux

package conntrack

import (
	"context"
	"errors"
)

var errNoConntrack = errors.New("only Linux has conntrack")

// Scan fails.
func Scan(context.Context, Filter, func(*Entry)) error { return errNoConntrack }

// Subscription is a stub.
type Subscription struct{}

// Subscribe fails.
func Subscribe(bool) (*Subscription, error) { return nil, errNoConntrack }

// Receive fails.
func (*Subscription) Receive(context.Context, func(Event, *Entry)) (bool, error) {
	return false, errNoConntrack
}

// Close does nothing.
func (*Subscription) Close() error { return nil }
