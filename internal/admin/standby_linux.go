package admin

import (
	"context"
	"errors"
	"fmt"
	"hash/crc32"
	"net"
	"os"

	"golang.org/x/sys/unix"
)

// getStandbyAddress returns an abstract socket's name. It has the mount namespace
// in it, so that only commands in the same container find it, as they would the file.
func getStandbyAddress(path string) (string, error) {
	namespace, err := os.Readlink("/proc/self/ns/mnt")
	return fmt.Sprintf("@sluice/standby/%s/%08x", namespace, crc32.ChecksumIEEE([]byte(path))), err
}

// ListenStandby opens a socket that a Client uses if no agent listens on the path.
// It is for an agent that waits for another proxy, and creates no file.
func ListenStandby(path string) (net.Listener, error) {
	address, err := getStandbyAddress(path)
	if err != nil {
		return nil, err
	}
	listener, err := net.ListenUnix("unix", &net.UnixAddr{Name: address})
	if err != nil {
		return nil, err
	}
	return trustedListener{listener}, nil
}

// trustedListener checks each peer, since an abstract socket has no permissions.
type trustedListener struct{ *net.UnixListener }

func (l trustedListener) Accept() (net.Conn, error) {
	for {
		conn, err := l.AcceptUnix()
		if err != nil {
			return nil, err
		}
		if checkPeer(conn) == nil {
			return conn, nil
		}
		_ = conn.Close()
	}
}

func dialStandby(ctx context.Context, path string) (net.Conn, error) {
	address, err := getStandbyAddress(path)
	if err != nil {
		return nil, err
	}
	conn, err := new(net.Dialer).DialUnix(ctx, "unix", nil, &net.UnixAddr{Name: address, Net: "unix"})
	if err != nil {
		return nil, err
	}
	if err := checkPeer(conn); err != nil {
		return nil, errors.Join(err, conn.Close())
	}
	return conn, nil
}

// checkPeer admits root and this user, in this PID namespace. Other pods on the host network are often root too.
func checkPeer(conn *net.UnixConn) error {
	raw, err := conn.SyscallConn()
	if err != nil {
		return err
	}
	var peer *unix.Ucred
	var peerErr error
	err = raw.Control(func(fd uintptr) { peer, peerErr = unix.GetsockoptUcred(int(fd), unix.SOL_SOCKET, unix.SO_PEERCRED) })
	if err = errors.Join(err, peerErr); err != nil {
		return err
	}
	if peer.Pid == 0 || peer.Uid != 0 && int(peer.Uid) != os.Geteuid() {
		return fmt.Errorf("the peer with UID %d and PID %d is not trusted", peer.Uid, peer.Pid)
	}
	return nil
}
