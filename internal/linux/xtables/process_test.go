//go:build linux

package xtables

import (
	"context"
	"errors"
	"io"
	"os"
	"path/filepath"
	"testing"
	"time"
)

func TestHungProcessIsKilledAtTimeout(t *testing.T) {
	directory := t.TempDir()
	tool := Tool{Backend: NFT}
	if err := os.WriteFile(filepath.Join(directory, tool.String()+"-save"), []byte("#!/bin/sh\nexec sleep 600\n"), 0o700); err != nil {
		t.Fatal(err)
	}
	t.Setenv("PATH", directory+":"+os.Getenv("PATH"))
	err := tool.runCommand(t.Context(), command{verb: "save", stdout: io.Discard, timeout: 50 * time.Millisecond})
	if !errors.Is(err, context.DeadlineExceeded) {
		t.Errorf("got error %v, expected a timeout", err)
	}
}
