package netutil

import "golang.org/x/sys/windows"

// ErrRefused is the error of a connection that the peer has refused.
const ErrRefused = windows.WSAECONNREFUSED
