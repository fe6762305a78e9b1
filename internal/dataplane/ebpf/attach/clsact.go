//go:build linux

package attach

import (
	"errors"
	"slices"
	"strings"

	"github.com/cilium/ebpf"
	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

// ErrOccupied means that other software has configured an interface's ingress in a way that cannot be shared.
var ErrOccupied = errors.New("another program's ingress qdisc or first filter excludes Sluice's filter")

const (
	// Filters of one kind share a priority, and the newest runs first. The handle distinguishes Sluice's.
	priority   = 1
	filterName = "sluice_tc"
)

// filter is one direction of an interface's clsact qdisc, for kernels without tcx.
type filter struct {
	link           netlink.Link
	parent, handle uint32
}

func (f filter) getAttrs() netlink.FilterAttrs {
	return netlink.FilterAttrs{LinkIndex: f.link.Attrs().Index, Parent: f.parent, Handle: f.handle, Priority: priority, Protocol: unix.ETH_P_ALL}
}

func (f filter) List() (ids []ebpf.ProgramID, err error) {
	filters, err := netlink.FilterList(f.link, f.parent)
	for _, found := range filters {
		if bpf, ok := found.(*netlink.BpfFilter); ok && bpf.Handle == f.handle && strings.HasPrefix(bpf.Name, filterName) {
			ids = append(ids, ebpf.ProgramID(bpf.Id))
		}
	}
	return ids, err
}

func (f filter) Attach(program *ebpf.Program) error {
	if err := f.addQdisc(); err != nil {
		return err
	}
	err := netlink.FilterReplace(&netlink.BpfFilter{FilterAttrs: f.getAttrs(), Fd: program.FD(), Name: filterName, DirectAction: true})
	if errors.Is(err, unix.EINVAL) { // the priority has filters of another kind
		return ErrOccupied
	}
	return err
}

// addQdisc fails if an ingress qdisc has clsact's handle: it would run an egress filter at ingress.
func (f filter) addQdisc() error {
	err := netlink.QdiscAdd(&netlink.Clsact{QdiscAttrs: netlink.QdiscAttrs{
		LinkIndex: f.link.Attrs().Index, Parent: netlink.HANDLE_CLSACT, Handle: netlink.MakeHandle(0xffff, 0),
	}})
	if !errors.Is(err, unix.EEXIST) {
		return err
	}
	qdiscs, err := netlink.QdiscList(f.link)
	if err == nil && !slices.ContainsFunc(qdiscs, func(q netlink.Qdisc) bool { return q.Type() == "clsact" }) {
		return ErrOccupied
	}
	return err
}

// Detach leaves the qdisc, to which another program may be about to add a filter.
func (f filter) Detach() error {
	if ids, err := f.List(); err != nil || len(ids) == 0 {
		return err
	}
	return netlink.FilterDel(&netlink.BpfFilter{FilterAttrs: f.getAttrs(), Fd: -1})
}
