//go:build !windows

package winservice

import (
	"context"
	"errors"

	"sluice/internal/observability/logging"
)

// Run fails: only Windows has the service manager.
func Run(context.Context, logging.Options, func(context.Context) error) error {
	return errors.ErrUnsupported
}
