package conntrack

import (
	"encoding/binary"
	"errors"
	"net/netip"
	"os"
	"slices"
	"sync"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"sluice/internal/async"
	"sluice/internal/linux/nfnetlink"
	"sluice/internal/netutil"
)

const (
	// maxKnownZones bounds the lookups for one flow.
	maxKnownZones = 16
	// Searches walk the whole table, so they get one part in searchTimeShare of the time, after a burst of searchBurst.
	searchTimeShare = 20
	searchBurst     = 5 * time.Second
)

// OriginalDstResolver finds the destination of a flow before DNAT, in any conntrack
// zone. It is safe for concurrent use, and the zero value is ready.
type OriginalDstResolver struct {
	mu             sync.Mutex
	conn           nfnetlink.Conn
	reply          [2048]byte
	zones          []uint16 // in which flows were found, the most recent first
	searchThrottle async.Throttle
}

// ResolveTCP takes an accepted TCP socket, and its client's address.
func (r *OriginalDstResolver) ResolveTCP(socket uintptr, client netip.AddrPort) (netip.AddrPort, error) {
	original, err := getOriginalDst(socket, netutil.GetIPFamily(client.Addr()))
	if !errors.Is(err, unix.ENOENT) { // the option looks only in the default zone
		return original, err
	}
	switch local, err := unix.Getsockname(int(socket)); local := local.(type) {
	case *unix.SockaddrInet4:
		return r.findOriginalDst(netutil.TCP, client, netip.AddrPortFrom(netip.AddrFrom4(local.Addr), uint16(local.Port)))
	case *unix.SockaddrInet6:
		return r.findOriginalDst(netutil.TCP, client, netip.AddrPortFrom(netip.AddrFrom16(local.Addr), uint16(local.Port)))
	default:
		return netip.AddrPort{}, os.NewSyscallError("getsockname", err)
	}
}

func getOriginalDst(socket uintptr, family netutil.IPFamily) (netip.AddrPort, error) {
	var sockaddr [unix.SizeofSockaddrInet6]byte
	level, size, address := uintptr(unix.IPPROTO_IP), uint32(len(sockaddr)), sockaddr[4:8]
	if family == netutil.IPv6 {
		level, address = unix.IPPROTO_IPV6, sockaddr[8:24]
	}
	// The option has the same number in both families.
	_, _, errno := unix.RawSyscall6(unix.SYS_GETSOCKOPT, socket, level, unix.SO_ORIGINAL_DST,
		uintptr(unsafe.Pointer(&sockaddr)), uintptr(unsafe.Pointer(&size)), 0)
	if errno != 0 {
		return netip.AddrPort{}, os.NewSyscallError("getsockopt", errno)
	}
	addr, _ := netip.AddrFromSlice(address)
	return netip.AddrPortFrom(addr, binary.BigEndian.Uint16(sockaddr[2:])), nil
}

// ResolveUDP takes the addresses that a UDP datagram arrived with.
func (r *OriginalDstResolver) ResolveUDP(client, local netip.AddrPort) (netip.AddrPort, error) {
	return r.findOriginalDst(netutil.UDP, client, local)
}

// replyTuple is the reply direction of a flow that reached this machine.
type replyTuple struct {
	Tuple
	protocol netutil.Protocol
	family   netutil.IPFamily
}

func (t replyTuple) newRequest() nfnetlink.Message {
	return newRequest(commandGet, t.family, nfnetlink.Attrs{}.Nested(attrReply, t.encode(t.protocol)))
}

func (t replyTuple) matches(entry nfnetlink.Attrs) bool {
	reply := entry.Get(attrReply)
	return reply.Get(tupleTransport).Get(transportProtocol).AsUint() == uint64(t.protocol) && parseTuple(reply, t.family) == t.Tuple
}

var errNotOriginator = errors.New("the client did not begin the flow")

func (r *OriginalDstResolver) findOriginalDst(protocol netutil.Protocol, client, local netip.AddrPort) (netip.AddrPort, error) {
	tuple := replyTuple{Tuple{local, netip.AddrPortFrom(client.Addr().WithZone(""), client.Port())}, protocol, netutil.GetIPFamily(local.Addr())}
	r.mu.Lock()
	defer r.mu.Unlock()
	entry, err := r.lookUpKnownZones(tuple)
	if errors.Is(err, unix.ENOENT) {
		entry, err = r.searchAllZones(tuple)
	}
	if err != nil {
		return netip.AddrPort{}, err
	}
	if !tuple.matches(entry) { // the kernel finds a tuple in either direction
		return netip.AddrPort{}, errNotOriginator
	}
	return parseTuple(entry.Get(attrOriginal), tuple.family).Destination, nil
}

// lookUpKnownZones tries the default zone first, and without naming it: a kernel without zones refuses the attribute.
func (r *OriginalDstResolver) lookUpKnownZones(tuple replyTuple) (nfnetlink.Attrs, error) {
	entry, err := r.conn.FetchInto(r.reply[:], tuple.newRequest())
	for i := 0; i < len(r.zones) && errors.Is(err, unix.ENOENT); i++ {
		request := tuple.newRequest()
		request.Attrs = request.Attrs.Bytes(attrZone, binary.BigEndian.AppendUint16(nil, r.zones[i]))
		entry, err = r.conn.FetchInto(r.reply[:], request)
		if err == nil {
			r.promoteZone(r.zones[i])
		}
	}
	return entry, err
}

// searchAllZones dumps the table, filtered by the tuple's ports, and remembers the zone of the flow.
func (r *OriginalDstResolver) searchAllZones(tuple replyTuple) (found nfnetlink.Attrs, _ error) {
	const filterReply, bySourcePort, tupleZone = 2, 1 << 4, 3
	start := time.Now()
	r.searchThrottle.TimeShare, r.searchThrottle.Burst = searchTimeShare, searchBurst // the zero resolver has no constructor
	if r.searchThrottle.GetDelay(start) > 0 {
		return nil, unix.ENOENT
	}
	request := tuple.newRequest()
	flags := binary.NativeEndian.AppendUint32(nil, byProtocol|bySourcePort|byDestPort)
	request.Attrs = request.Attrs.Nested(attrFilter, nfnetlink.Attrs{}.Bytes(filterReply, flags))
	err := r.conn.Dump(request, func(entry nfnetlink.Message) {
		if tuple.matches(entry.Attrs) {
			found = entry.Attrs
		}
	})
	r.searchThrottle.RecordRun(start, time.Since(start))
	if found == nil {
		return nil, errors.Join(unix.ENOENT, err)
	}
	// A zone for the reply direction alone is inside that tuple.
	r.promoteZone(uint16(max(found.Get(attrZone).AsUint(), found.Get(attrReply).Get(tupleZone).AsUint())))
	return found, nil
}

func (r *OriginalDstResolver) promoteZone(zone uint16) {
	r.zones = slices.Insert(slices.DeleteFunc(r.zones, func(known uint16) bool { return known == zone }), 0, zone)
	r.zones = r.zones[:min(len(r.zones), maxKnownZones)]
}

// Close closes the socket.
func (r *OriginalDstResolver) Close() error {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.conn.Close()
}
