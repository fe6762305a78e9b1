// Package api defines the requests and responses of the admin socket. Their JSON is also the output of `-o json`.
package api

import (
	"errors"
)

// Errors that the agent returns to clients.
var (
	ErrNotFound = errors.New("not found")
	ErrNotReady = errors.New("the agent has not synced yet; see sluice status")
)

// NotFoundError is an ErrNotFound with a specific message.
type NotFoundError string

func (e NotFoundError) Error() string { return string(e) }

// Is makes errors.Is match ErrNotFound.
func (NotFoundError) Is(target error) bool { return target == ErrNotFound }
