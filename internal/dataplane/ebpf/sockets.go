//go:build linux

package ebpf

import (
	"errors"
	"fmt"
	"io/fs"
	"net/netip"
	"os"
	"slices"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/link"
	"golang.org/x/sys/unix"

	"sluice/internal/dataplane"
	"sluice/internal/dataplane/ebpf/attach"
	"sluice/internal/dataplane/ebpf/bpf"
	"sluice/internal/model"
	"sluice/internal/netutil"
)

// socketLayer manages the cgroup programs. Its connect hooks end with the process, so that no socket
// follows an outdated table: nftables takes over. Its getpeername hooks stay, for the open sockets.
type socketLayer struct {
	options   Options
	root      *os.File // nil if the layer is off
	cgroupErr error    // why it is off, unless the options say so
	objects   *bpf.BPFObjects
	table     *serviceTable // nil if the layer is off
	links     []link.Link
}

var peerAttachTypes = []ebpf.AttachType{ebpf.AttachCgroupInet4GetPeername, ebpf.AttachCgroupInet6GetPeername}

func openSocketLayer(options Options) *socketLayer {
	s := &socketLayer{options: options}
	if options == (Options{}) {
		return s
	}
	s.root, s.cgroupErr = openCgroupRoot()
	if s.cgroupErr != nil {
		return s
	}
	s.cgroupErr = checkIsNodeRoot(s.root)
	if s.cgroupErr != nil {
		_ = s.root.Close() // it was only read
		s.root = nil
	}
	return s
}

// openCgroupRoot opens the top of the version 2 hierarchy, as this process sees it.
func openCgroupRoot() (*os.File, error) {
	for _, path := range []string{"/sys/fs/cgroup", "/sys/fs/cgroup/unified"} {
		var stat unix.Statfs_t
		if unix.Statfs(path, &stat) == nil && stat.Type == unix.CGROUP2_SUPER_MAGIC {
			return os.Open(path)
		}
	}
	return nil, errors.New("no cgroup v2 hierarchy is mounted at /sys/fs/cgroup")
}

// checkIsNodeRoot returns an error for a container's own cgroup, which has no child cgroups.
func checkIsNodeRoot(root *os.File) error {
	if _, err := os.Stat(root.Name() + "/cgroup.type"); errors.Is(err, fs.ErrNotExist) {
		return nil // only the machine's root cgroup lacks that file
	}
	children, err := os.ReadDir(root.Name())
	if err == nil && !slices.ContainsFunc(children, fs.DirEntry.IsDir) {
		return fmt.Errorf("%s is a container's own cgroup, not the node's", root.Name())
	}
	return err
}

// getLoadOptions returns options whose Peers map the caller must close.
func (s *socketLayer) getLoadOptions() (bpf.Options, error) {
	if s.root == nil {
		return bpf.Options{}, nil
	}
	peers, err := attach.OpenMap(attach.Cgroup(s.root, peerAttachTypes[0]), bpf.BPFMapSluice1Peers)
	return bpf.Options{TranslateHost: s.options.HostSockets, TranslatePods: s.options.PodSockets, Peers: peers}, err
}

// fullSync stops translating, and rewrites the table.
func (s *socketLayer) fullSync(p *model.Plan) error {
	if s.root == nil {
		return nil
	}
	s.detach()
	s.table = &serviceTable{entries: s.objects.SluiceServices, omitted: map[netutil.Key]struct{}{}}
	cidrs := [...]bpf.BPFPrefix{encodePrefix(p.LocalTraffic.CIDRs[netutil.IPv4]), encodePrefix(p.LocalTraffic.CIDRs[netutil.IPv6])}
	return errors.Join(s.objects.PodCidrs.Set(cidrs), s.table.clear(), s.table.apply(&p.Change))
}

// encodePrefix returns a prefix that matches no address if cidr is invalid.
func encodePrefix(cidr netip.Prefix) (prefix bpf.BPFPrefix) {
	if !cidr.IsValid() {
		prefix.Addr.Bytes[0] = 1
		return prefix
	}
	prefix.Addr = bpf.EncodeAddr(cidr.Masked().Addr())
	for bit := range cidr.Bits() + 128 - cidr.Addr().BitLen() {
		prefix.Mask.Bytes[bit/8] |= 0x80 >> (bit % 8)
	}
	return prefix
}

func (s *socketLayer) getPrograms() map[ebpf.AttachType]*ebpf.Program {
	return map[ebpf.AttachType]*ebpf.Program{
		ebpf.AttachCgroupInet4GetPeername: s.objects.SluicePeer4, ebpf.AttachCGroupInet4Connect: s.objects.SluiceConnect4,
		ebpf.AttachCgroupInet6GetPeername: s.objects.SluicePeer6, ebpf.AttachCGroupInet6Connect: s.objects.SluiceConnect6,
	}
}

// attach starts translating. After an error the layer is off.
func (s *socketLayer) attach() (err error) {
	if s.root == nil {
		return s.cgroupErr
	}
	defer func() {
		if err != nil {
			s.detach()
		}
	}()
	byType := s.getPrograms()
	for _, attachType := range peerAttachTypes {
		if err := attach.Cgroup(s.root, attachType).Attach(byType[attachType]); err != nil {
			return err
		}
	}
	for _, attachType := range []ebpf.AttachType{ebpf.AttachCGroupInet4Connect, ebpf.AttachCGroupInet6Connect} {
		attached, err := link.AttachRawLink(link.RawLinkOptions{Target: int(s.root.Fd()), Attach: attachType, Program: byType[attachType]})
		if err != nil {
			return err
		}
		s.links = append(s.links, attached)
	}
	return s.probeConnectHook()
}

// probeConnectHook connects a datagram socket, which sends nothing, to port 0, which the hook counts.
func (s *socketLayer) probeConnectHook() error {
	fd, err := unix.Socket(unix.AF_INET, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return err
	}
	defer unix.Close(fd)
	_ = unix.Connect(fd, &unix.SockaddrInet4{Addr: [4]byte{127, 0, 0, 1}}) // the hook runs before any failure
	var probeCount uint32
	if err := s.objects.ConnectProbeCount.Get(&probeCount); err != nil || probeCount > 0 {
		return err
	}
	return errors.New("the connect hook does not run for this process, so the cgroup is not the node's")
}

// verifyHooks describes the programs that have been detached.
func (s *socketLayer) verifyHooks() (differences []string, err error) {
	if len(s.links) == 0 {
		return nil, nil
	}
	for attachType, program := range s.getPrograms() {
		id, err := attach.GetID(program)
		if err != nil {
			return nil, err
		}
		if attached, err := attach.IsAttached(attach.Cgroup(s.root, attachType), id); err != nil {
			return nil, err
		} else if !attached {
			differences = append(differences, fmt.Sprintf("program %v is missing from the cgroup", program))
		}
	}
	return differences, nil
}

// addCounts merges the layer's counters into counts.
func (s *socketLayer) addCounts(counts []dataplane.Count) ([]dataplane.Count, error) {
	indices := make(map[dataplane.Count]int, len(counts))
	for i, count := range counts {
		indices[dataplane.Count{Key: count.Key, Backend: count.Backend}] = i
	}
	err := bpf.ReadMap(s.objects.SluiceCounters, func(key *bpf.BPFCounterKey, counter *bpf.BPFCounter) {
		frontend := bpf.DecodeAddrPort(key.Frontend.Addr.Bytes, key.Frontend.Port)
		count := dataplane.Count{
			Key:     netutil.Key{Addr: frontend.Addr(), Port: frontend.Port(), Protocol: netutil.TCP},
			Backend: bpf.DecodeAddrPort(key.Backend.Addr.Bytes, key.Backend.Port),
		}
		index, found := indices[count]
		if !found {
			index, counts = len(counts), append(counts, count)
		}
		counts[index].Connections += counter.ConnectionCount
	})
	return counts, err
}

func (s *socketLayer) detach() {
	for _, attached := range s.links {
		attached.Close()
	}
	s.links = nil
}

func (s *socketLayer) close() error {
	s.detach()
	if s.root == nil {
		return nil
	}
	return s.root.Close()
}

// removePeerPrograms detaches the getpeername programs of any process.
func removePeerPrograms() (err error) {
	root, openErr := openCgroupRoot()
	if openErr != nil {
		return nil // without a cgroup hierarchy there is nothing to detach
	}
	defer root.Close()
	for _, attachType := range peerAttachTypes {
		if detachErr := attach.Cgroup(root, attachType).Detach(); !attach.IsInaccessible(detachErr) {
			err = errors.Join(err, detachErr)
		}
	}
	return err
}
