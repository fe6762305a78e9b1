//go:build !linux

package inventory

import (
	"errors"
)

// Read fails: only Linux has kernel state to count.
func Read() (Inventory, error) { return nil, errors.ErrUnsupported }
