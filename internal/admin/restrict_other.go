//go:build !linux

package admin

import "syscall"

// restrictSocketMode does nothing: the socket's directory is private to the user.
func restrictSocketMode(string, string, syscall.RawConn) error { return nil }
