//go:build !linux

package conntrack

import "errors"

// Table is a stub: only Linux has conntrack.
type Table struct{}

// Close does nothing.
func (*Table) Close() {}

// DeleteFlows fails.
func (*Table) DeleteFlows(Scope, uint16, func(Flow) bool) (int, error) {
	return 0, errors.ErrUnsupported
}
