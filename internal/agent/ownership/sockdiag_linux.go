package ownership

import (
	"encoding/binary"
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"time"

	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"
)

// From linux/inet_diag.h and linux/unix_diag.h.
const (
	inetRequestSize, inetReplySize = 56, 72
	unixRequestSize, unixReplySize = 24, 16

	inetPortOffset, inetAddressOffset, inetUIDOffset, inetInodeOffset = 4, 8, 64, 68
	statesOffset, unixShowOffset, unixInodeOffset                     = 4, 12, 4

	showName, showUID = 0x01, 0x40
	attrName, attrUID = 0, 7
	stateListen       = 10
)

const dumpTimeout = 30 * time.Second

// listener is a listening socket of this network namespace.
type listener struct {
	address netip.AddrPort // of a TCP socket
	path    string         // of a Unix socket
	uid     int            // -1 if the kernel does not report it
	inode   string
}

// listTCPListeners does not read /proc/net/tcp, which walks the table of all connections.
func listTCPListeners() (listeners []listener, _ error) {
	for family, addressSize := range map[uint8]int{unix.AF_INET: 4, unix.AF_INET6: 16} {
		request := make([]byte, inetRequestSize)
		request[0], request[1] = family, unix.IPPROTO_TCP
		replies, err := dumpListeners(request, inetReplySize)
		if err != nil {
			return nil, fmt.Errorf("listing TCP listeners: %w", err)
		}
		for _, reply := range replies {
			addr, _ := netip.AddrFromSlice(reply[inetAddressOffset:][:addressSize])
			listeners = append(listeners, listener{
				address: netip.AddrPortFrom(addr.Unmap(), binary.BigEndian.Uint16(reply[inetPortOffset:])),
				uid:     int(binary.NativeEndian.Uint32(reply[inetUIDOffset:])),
				inode:   fmt.Sprint(binary.NativeEndian.Uint32(reply[inetInodeOffset:])),
			})
		}
	}
	slices.SortFunc(listeners, func(a, b listener) int { return a.address.Compare(b.address) })
	return listeners, nil
}

// listUnixListeners includes sockets whose files are in other containers. Kernels before 5.3 report no UID.
func listUnixListeners() (listeners []listener, _ error) {
	request := make([]byte, unixRequestSize)
	request[0] = unix.AF_UNIX
	binary.NativeEndian.PutUint32(request[unixShowOffset:], showName|showUID)
	replies, err := dumpListeners(request, unixReplySize)
	for _, reply := range replies {
		found := listener{uid: -1, inode: fmt.Sprint(binary.NativeEndian.Uint32(reply[unixInodeOffset:]))}
		attributes, decodeErr := netlink.NewAttributeDecoder(reply[unixReplySize:])
		for decodeErr == nil && attributes.Next() {
			switch attributes.Type() {
			case attrName:
				found.path = strings.TrimRight(string(attributes.Bytes()), "\x00")
			case attrUID:
				found.uid = int(attributes.Uint32())
			}
		}
		listeners = append(listeners, found)
	}
	return listeners, err
}

func dumpListeners(request []byte, minReplySize int) (replies [][]byte, _ error) {
	conn, err := netlink.Dial(unix.NETLINK_SOCK_DIAG, nil)
	if err != nil {
		return nil, err
	}
	defer conn.Close()
	if err := conn.SetDeadline(time.Now().Add(dumpTimeout)); err != nil {
		return nil, err
	}
	binary.NativeEndian.PutUint32(request[statesOffset:], 1<<stateListen)
	messages, err := conn.Execute(netlink.Message{
		Header: netlink.Header{Type: unix.SOCK_DIAG_BY_FAMILY, Flags: netlink.Request | netlink.Dump}, Data: request,
	})
	for _, message := range messages {
		if len(message.Data) >= minReplySize {
			replies = append(replies, message.Data)
		}
	}
	return replies, err
}
