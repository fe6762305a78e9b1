package manifest

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"time"
)

// writeSettleTimeout is how long a file must stay unmodified after a write, where the
// operating system does not report whether the writer has closed it.
const writeSettleTimeout = time.Second

var errBusy = errors.New("still being written")

// isBeingWritten reports whether a writer may not have finished. written is when it was
// last seen to be written in place, if ever.
func isBeingWritten(path string, written time.Time) bool {
	if open, known := openForWriting(path); known {
		return open
	}
	return time.Since(written) < writeSettleTimeout
}

// readFile returns the content that a file had when it was found, or errBusy.
func readFile(f foundFile, written time.Time) ([]byte, error) {
	if f.err != nil {
		return nil, f.err
	}
	if f.info.Size() > maxFileSize {
		return nil, fmt.Errorf("%s: larger than %d MiB", f.path, maxFileSize>>20)
	}
	if isBeingWritten(f.path, written) {
		return nil, errBusy
	}
	data := make([]byte, f.info.Size())
	file, err := os.Open(f.path)
	if err == nil {
		_, err = io.ReadFull(file, data)
		file.Close()
	}
	if after, _ := os.Stat(f.path); !isUnchanged(f.info, after) {
		return nil, errBusy
	}
	if err != nil {
		return nil, fmt.Errorf("%s: %w", f.path, err)
	}
	return data, nil
}

func isUnchanged(a, b fs.FileInfo) bool {
	return a != nil && b != nil && a.Size() == b.Size() && a.ModTime().Equal(b.ModTime()) && a.Mode() == b.Mode() && os.SameFile(a, b)
}
