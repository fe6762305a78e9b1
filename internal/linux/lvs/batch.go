//go:build linux

package lvs

import (
	"encoding/binary"
	"errors"
	"net/netip"
	"os"
	"slices"

	"github.com/cloudflare/ipvs"
	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"sluice/internal/linux/nfnetlink"
)

// From linux/ip_vs.h.
const (
	familyVersion, commandNewBackend = 1, 5
	attrServer, attrBackend          = 1, 2

	serverFamily, serverProtocol, serverAddress, serverPort   = 1, 2, 3, 4
	backendAddress, backendPort, backendMethod, backendWeight = 1, 2, 3, 4
	backendUpperLimit, backendLowerLimit                      = 5, 6
)

// batchSize leaves room in the socket for an error reply to each message.
const batchSize = 64

// batcher sends many requests in one call. The library waits for each one's answer, which is most of a start.
type batcher struct {
	fd     int
	family uint16
	buffer []byte
}

func newBatcher() (*batcher, error) {
	family, err := netlink.GenlFamilyGet("IPVS")
	if err != nil {
		return nil, err
	}
	fd, err := unix.Socket(unix.AF_NETLINK, unix.SOCK_RAW|unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK, unix.NETLINK_GENERIC)
	if err != nil {
		return nil, os.NewSyscallError("socket", err)
	}
	return &batcher{fd: fd, family: family.ID}, nil
}

func (b *batcher) close() error {
	if b == nil {
		return nil
	}
	return unix.Close(b.fd)
}

// AddBackends gives a virtual server real servers that are reached by address translation, and returns the errors of those that the kernel refuses.
func (c *Conn) AddBackends(server ipvs.Service, backends []ipvs.Destination) (rejected map[netip.AddrPort]error, err error) {
	if len(backends) > 0 && c.batcher == nil {
		c.batcher, err = newBatcher()
		if err != nil {
			return nil, err
		}
	}
	rejected = map[netip.AddrPort]error{}
	request := newBackendRequest(server)
	for chunk := range slices.Chunk(backends, batchSize) {
		if err := c.batcher.send(request, chunk); err != nil {
			return nil, errors.Join(err, c.Close())
		}
		if err := c.batcher.readErrors(func(i uint32, err error) { rejected[AddrOf(chunk[i])] = err }); err != nil {
			return nil, errors.Join(err, c.Close())
		}
	}
	return rejected, nil
}

var (
	hostOrder = binary.NativeEndian
	// backendSettings are the same for all. The method 0 is address translation.
	backendSettings = nfnetlink.Attrs{}.Bytes(backendMethod, make([]byte, 4)).Bytes(backendUpperLimit, make([]byte, 4)).Bytes(backendLowerLimit, make([]byte, 4))
)

// newBackendRequest is all of a request but its header and its backend.
func newBackendRequest(server ipvs.Service) nfnetlink.Attrs {
	return nfnetlink.Attrs{commandNewBackend, familyVersion, 0, 0}.Nested(attrServer, nfnetlink.Attrs{}.
		Bytes(serverFamily, hostOrder.AppendUint16(nil, uint16(server.Family))).
		Bytes(serverProtocol, hostOrder.AppendUint16(nil, uint16(server.Protocol))).
		Bytes(serverAddress, server.Address.AsSlice()).
		Bytes(serverPort, binary.BigEndian.AppendUint16(nil, server.Port)))
}

// send numbers each request by its backend's index. The kernel has done them all when the call returns.
func (b *batcher) send(request nfnetlink.Attrs, backends []ipvs.Destination) error {
	batch, backend := nfnetlink.Attrs(b.buffer[:0]), make(nfnetlink.Attrs, 0, 64)
	for i, destination := range backends {
		backend = append(backend[:0], backendSettings...).Bytes(backendWeight, hostOrder.AppendUint32(nil, destination.Weight)).
			Bytes(backendAddress, destination.Address.AsSlice()).Bytes(backendPort, binary.BigEndian.AppendUint16(nil, destination.Port))
		batch = hostOrder.AppendUint32(batch, uint32(unix.SizeofNlMsghdr+len(request)+unix.SizeofNlAttr+len(backend)))
		batch = hostOrder.AppendUint16(hostOrder.AppendUint16(batch, b.family), unix.NLM_F_REQUEST)
		batch = hostOrder.AppendUint32(hostOrder.AppendUint32(batch, uint32(i)), 0)
		batch = append(batch, request...).Nested(attrBackend, backend)
	}
	b.buffer = batch
	_, err := unix.Write(b.fd, batch)
	return os.NewSyscallError("write", err)
}

// readErrors reads all that the kernel has answered, which is only to requests that failed.
func (b *batcher) readErrors(rejected func(index uint32, err error)) error {
	const sequenceOffset = 8
	var reply [unix.SizeofNlMsghdr + 4]byte // the rest repeats the request
	for {
		if _, err := unix.Read(b.fd, reply[:]); errors.Is(err, unix.EAGAIN) {
			return nil
		} else if err != nil {
			return os.NewSyscallError("read", err)
		}
		rejected(hostOrder.Uint32(reply[sequenceOffset:]), unix.Errno(-int32(hostOrder.Uint32(reply[unix.SizeofNlMsghdr:]))))
	}
}
