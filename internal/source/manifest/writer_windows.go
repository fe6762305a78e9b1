package manifest

import (
	"errors"

	"golang.org/x/sys/windows"
)

// openForWriting opens the file without sharing it with writers, which fails while there is one.
func openForWriting(path string) (open, known bool) {
	name, err := windows.UTF16PtrFromString(path)
	if err != nil {
		return false, false
	}
	handle, err := windows.CreateFile(name, windows.GENERIC_READ, windows.FILE_SHARE_READ|windows.FILE_SHARE_DELETE,
		nil, windows.OPEN_EXISTING, windows.FILE_ATTRIBUTE_NORMAL, 0)
	if err != nil {
		open = errors.Is(err, windows.ERROR_SHARING_VIOLATION)
		return open, open
	}
	windows.Close(handle)
	return false, true
}
