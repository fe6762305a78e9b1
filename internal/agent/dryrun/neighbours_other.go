//go:build !linux

package dryrun

import "context"

func findNeighbours(context.Context) (neighbours, error) { return neighbours{}, nil }
