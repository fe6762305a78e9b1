//go:build !linux

package ownership

import (
	"context"
	"errors"
)

// Lock exists only on Linux.
type Lock struct{}

// OpenLock returns errors.ErrUnsupported.
func OpenLock(string) (*Lock, error) { return nil, errors.ErrUnsupported }

// TryLock always succeeds.
func (*Lock) TryLock() (bool, error) { return true, nil }

// Unlock does nothing.
func (*Lock) Unlock() {}

// Close does nothing.
func (*Lock) Close() {}

// Detector finds proxies only on Linux.
type Detector struct{}

// NewDetector returns a detector that finds nothing.
func NewDetector(string, ...string) *Detector { return &Detector{} }

// FindProxies finds nothing.
func (*Detector) FindProxies(context.Context) Proxies { return Proxies{} }
