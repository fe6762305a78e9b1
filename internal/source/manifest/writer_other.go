//go:build !linux && !windows

package manifest

func openForWriting(string) (open, known bool) { return false, false }
