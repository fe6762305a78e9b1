//go:build !linux

package l4proxy

func newEngine(bool) (engine, error) { return newPortable(), nil }
