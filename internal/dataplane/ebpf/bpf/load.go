//go:build linux

package bpf

import (
	"errors"
	"fmt"
	"net/netip"
	"time"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/btf"
	"golang.org/x/sys/unix"

	"sluice/internal/linux/kernel"
)

// Options are compiled into the programs as they load.
type Options struct {
	TranslateHost, TranslatePods bool // whose sockets the socket layer translates
	// Peers, unless nil, is an earlier process's map of the destinations that open sockets asked for.
	Peers *ebpf.Map
}

// Load creates the maps and has the kernel verify the programs. It attaches nothing.
func Load(options Options) (*BPFObjects, error) {
	spec, err := LoadBPF()
	if err != nil {
		return nil, err
	}
	if err := setConstants(spec, options); err != nil {
		return nil, err
	}
	if !options.TranslateHost && !options.TranslatePods {
		spec.Maps[BPFMapSluiceServices].MaxEntries, spec.Maps[BPFMapSluiceCounters].MaxEntries = 1, 1
	}
	// Without KernelTypes, the library would also search every module for the fields that the programs read.
	collection := &ebpf.CollectionOptions{Cache: btf.NewCache()}
	if collection.Programs.KernelTypes, err = collection.Cache.Kernel(); err != nil {
		return nil, err
	}
	if options.Peers != nil {
		collection.MapReplacements = map[string]*ebpf.Map{BPFMapSluice1Peers: options.Peers}
	}
	objects := &BPFObjects{}
	if err := spec.LoadAndAssign(objects, collection); err != nil {
		return nil, err
	}
	return objects, nil
}

func setConstants(spec *ebpf.CollectionSpec, options Options) error {
	var jiffy unix.Timespec
	if err := unix.ClockGetres(unix.CLOCK_MONOTONIC_COARSE, &jiffy); err != nil {
		return err
	}
	cookie, err := getNetnsCookie()
	return errors.Join(err,
		spec.Variables["jiffies_per_second"].Set(uint32((time.Second.Nanoseconds()+jiffy.Nano()/2)/jiffy.Nano())),
		spec.Variables["host_netns_cookie"].Set(cookie),
		spec.Variables["translate_host"].Set(options.TranslateHost),
		spec.Variables["translate_pods"].Set(options.TranslatePods))
}

func getNetnsCookie() (uint64, error) {
	fd, err := unix.Socket(unix.AF_INET, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return 0, err
	}
	defer unix.Close(fd)
	return unix.GetsockoptUint64(fd, unix.SOL_SOCKET, unix.SO_NETNS_COOKIE)
}

// ReadMap passes all entries of m to visit.
func ReadMap[K, V any](m *ebpf.Map, visit func(*K, *V)) error {
	const batchSize = 2048
	keys, values := make([]K, batchSize), make([]V, batchSize)
	var cursor ebpf.MapBatchCursor
	for {
		count, err := m.BatchLookup(&cursor, keys, values, nil)
		for i := range count {
			visit(&keys[i], &values[i])
		}
		if errors.Is(err, ebpf.ErrKeyNotExist) {
			return nil
		} else if err != nil {
			return fmt.Errorf("reading %v: %w", m, err)
		}
	}
}

// EncodeAddr returns addr as the programs store it.
func EncodeAddr(addr netip.Addr) BPFAddr { return BPFAddr{Bytes: addr.As16()} }

// DecodeAddrPort converts a stored address and a port in network byte order.
func DecodeAddrPort(addr [16]byte, port uint16) netip.AddrPort {
	return netip.AddrPortFrom(netip.AddrFrom16(addr).Unmap(), kernel.SwapPort(port))
}
