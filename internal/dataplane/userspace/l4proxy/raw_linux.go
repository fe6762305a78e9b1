package l4proxy

import (
	"net/netip"
	"unsafe"

	"golang.org/x/sys/unix"

	"sluice/internal/linux/kernel"
)

// None of a connection's calls blocks, so the scheduler need not know of them. It would hand
// the processor to another thread during a longer one, and then watch for more every 20 µs.

func asError(errno unix.Errno) error {
	if errno == 0 {
		return nil
	}
	return errno
}

func accept(listener int) (int, netip.AddrPort, error) {
	var sa unix.RawSockaddrInet6
	size := uint32(unsafe.Sizeof(sa))
	fd, _, errno := unix.RawSyscall6(unix.SYS_ACCEPT4,
		uintptr(listener), uintptr(unsafe.Pointer(&sa)), uintptr(unsafe.Pointer(&size)), unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, 0, 0)
	addr := netip.AddrFrom16(sa.Addr)
	if sa.Family == unix.AF_INET {
		addr = netip.AddrFrom4((*unix.RawSockaddrInet4)(unsafe.Pointer(&sa)).Addr)
	}
	return int(fd), netip.AddrPortFrom(addr, kernel.SwapPort(sa.Port)), asError(errno)
}

// connect does not wait for the answer.
func connect(fd int, to netip.AddrPort) error {
	sa := unix.RawSockaddrInet6{Family: unix.AF_INET6, Port: kernel.SwapPort(to.Port()), Addr: to.Addr().As16()}
	if to.Addr().Is4() {
		*(*unix.RawSockaddrInet4)(unsafe.Pointer(&sa)) = unix.RawSockaddrInet4{Family: unix.AF_INET, Port: sa.Port, Addr: to.Addr().As4()}
	}
	_, _, errno := unix.RawSyscall(unix.SYS_CONNECT, uintptr(fd), uintptr(unsafe.Pointer(&sa)), unsafe.Sizeof(sa))
	if errno == unix.EINPROGRESS {
		return nil
	}
	return asError(errno)
}

func setOption[T int32 | unix.Linger](fd, level, name int, value T) error {
	_, _, errno := unix.RawSyscall6(unix.SYS_SETSOCKOPT,
		uintptr(fd), uintptr(level), uintptr(name), uintptr(unsafe.Pointer(&value)), unsafe.Sizeof(value), 0)
	return asError(errno)
}

// transfer is recv or send.
func transfer(call uintptr, fd int, data []byte, flags uintptr) (int, unix.Errno) {
	n, _, errno := unix.RawSyscall6(call, uintptr(fd), uintptr(unsafe.Pointer(&data[0])), uintptr(len(data)), flags, 0, 0)
	return int(n), errno
}

func splice(from, to, limit int) (int, unix.Errno) {
	n, _, errno := unix.RawSyscall6(unix.SYS_SPLICE, uintptr(from), 0, uintptr(to), 0, uintptr(limit), unix.SPLICE_F_NONBLOCK)
	return int(n), errno
}

// closeWrite fails only on a reset socket, whose event follows.
func closeWrite(fd int) { _, _, _ = unix.RawSyscall(unix.SYS_SHUTDOWN, uintptr(fd), unix.SHUT_WR, 0) }

func closeStream(fd int, reset bool) {
	if reset {
		_ = setOption(fd, unix.SOL_SOCKET, unix.SO_LINGER, unix.Linger{Onoff: 1}) // at worst the peer sees a FIN
	}
	_, _, _ = unix.RawSyscall(unix.SYS_CLOSE, uintptr(fd), 0, 0)
}
