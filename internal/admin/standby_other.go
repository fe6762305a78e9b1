//go:build !linux

package admin

import (
	"context"
	"errors"
	"net"
)

// ListenStandby fails: only on Linux does an agent wait for another proxy.
func ListenStandby(string) (net.Listener, error) { return nil, errors.ErrUnsupported }

func dialStandby(context.Context, string) (net.Conn, error) { return nil, errors.ErrUnsupported }
