package manifest

import (
	"errors"

	"golang.org/x/sys/unix"
)

// openForWriting asks for a read lease, which the kernel refuses while anyone has
// the file open for writing. It takes the file's owner or CAP_LEASE.
func openForWriting(path string) (open, known bool) {
	fd, err := unix.Open(path, unix.O_RDONLY|unix.O_CLOEXEC|unix.O_NONBLOCK, 0)
	if err != nil {
		return false, false
	}
	defer unix.Close(fd)
	if _, err = unix.FcntlInt(uintptr(fd), unix.F_SETLEASE, unix.F_RDLCK); err == nil {
		// Closing is not enough: a child between fork and exec would keep the lease, and writers waiting.
		_, _ = unix.FcntlInt(uintptr(fd), unix.F_SETLEASE, unix.F_UNLCK)
		return false, true
	}
	var stat unix.Statfs_t
	if !errors.Is(err, unix.EAGAIN) || unix.Fstatfs(fd, &stat) != nil {
		return false, false
	}
	switch uint32(stat.Type) {
	case unix.NFS_SUPER_MAGIC, unix.CIFS_SUPER_MAGIC, unix.SMB2_SUPER_MAGIC:
		return false, false // these also refuse when their server has delegated nothing
	}
	return true, true
}
