package ownership

import (
	"fmt"
	"hash/crc32"
	"os"
	"strconv"
	"strings"

	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"
)

// The lock is a NETLINK_NETFILTER socket that subscribes to a set of unused multicast groups. Subscribing
// requires CAP_NET_ADMIN, /proc/net/netlink lists the groups to the whole network namespace, and the socket
// closes with its process. Every release must keep these masks.
const (
	memberGroups = 0x51c00000 // a process that takes the lock before it writes
	ownerGroups  = 0x51ce0000 // the process that has the lock

	// The lock of a --service-proxy-name has namedOwnerGroup, and a hash of the name in nameHashGroups.
	namedOwnerGroup = 0x80000000
	nameHashGroups  = 0x7ffff000
)

// Lock excludes other Sluice processes in the network namespace. Its methods are for one goroutine at a time.
type Lock struct {
	member, owner *netlink.Conn
	ownerGroups   uint32
}

// OpenLock returns an unlocked Lock. Until Close, no Detector reports this process.
// Each proxyName has a lock of its own; that of the node's default proxy is empty.
func OpenLock(proxyName string) (*Lock, error) {
	member, err := subscribeGroups(memberGroups)
	if err != nil {
		return nil, err
	}
	l := &Lock{member: member, ownerGroups: ownerGroups}
	if proxyName != "" {
		l.ownerGroups = namedOwnerGroup | crc32.ChecksumIEEE([]byte(proxyName))&nameHashGroups
	}
	return l, nil
}

func subscribeGroups(groups uint32) (*netlink.Conn, error) {
	conn, err := netlink.Dial(unix.NETLINK_NETFILTER, &netlink.Config{Groups: groups})
	if err != nil {
		return nil, fmt.Errorf("opening the node lock's netlink socket: %w", err)
	}
	return conn, nil
}

// TryLock reports whether this process has the lock. Two processes that try at the
// same moment can both fail, so callers retry after a random delay.
func (l *Lock) TryLock() (locked bool, err error) {
	if l.owner != nil {
		return true, nil
	}
	if owners, err := listSubscribers(l.ownerGroups); err != nil || len(owners) > 0 {
		return false, err
	}
	if l.owner, err = subscribeGroups(l.ownerGroups); err != nil {
		return false, err
	}
	owners, err := listSubscribers(l.ownerGroups)
	if err != nil || len(owners) > 1 {
		l.Unlock()
		return false, err
	}
	return true, nil
}

// Unlock releases the lock, if this process has it.
func (l *Lock) Unlock() {
	if l.owner != nil {
		_ = l.owner.Close()
		l.owner = nil
	}
}

// Close releases the lock and the membership.
func (l *Lock) Close() {
	l.Unlock()
	_ = l.member.Close()
}

// listSubscribers returns the inodes of the netfilter sockets that have exactly these groups.
func listSubscribers(groups uint32) (map[string]bool, error) {
	const protocolColumn, groupsColumn, inodeColumn = 1, 3, 9
	table, err := os.ReadFile("/proc/net/netlink")
	if err != nil {
		return nil, fmt.Errorf("reading the node lock: %w", err)
	}
	inodes, protocol, mask := map[string]bool{}, strconv.Itoa(unix.NETLINK_NETFILTER), fmt.Sprintf("%08x", groups)
	for line := range strings.Lines(string(table)) {
		if row := strings.Fields(line); len(row) > inodeColumn && row[protocolColumn] == protocol && row[groupsColumn] == mask {
			inodes[row[inodeColumn]] = true
		}
	}
	return inodes, nil
}
