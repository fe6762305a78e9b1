//go:build linux

package attach

import (
	"errors"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/link"
	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

// Group identifies a pair of tc programs. Programs of different groups are attached side by side.
type Group struct {
	ingressPrefix, egressPrefix string // of their names, with tcx
	filterHandle                uint32 // with clsact
}

// The groups.
var (
	FlowCache = Group{"sluice_in_", "sluice_out_", 0x51cf}
	LegacyNAT = Group{"sluice_ingress", "sluice_egress", 0x51ce}
)

// Pair is the tc hooks of one interface.
type Pair struct{ Ingress, Egress Hook }

// HasTCX reports whether the kernel has tcx (Linux 6.6), and lets this process query it.
func HasTCX() bool {
	const loopbackIndex = 1
	_, err := link.QueryPrograms(link.QueryOptions{Target: loopbackIndex, Attach: ebpf.AttachTCXIngress})
	return err == nil
}

// GetHooks returns the tcx or clsact hooks of an interface.
func (g Group) GetHooks(index int, tcx bool) Pair {
	if tcx {
		return Pair{
			multiHook{target: index, attachType: ebpf.AttachTCXIngress, anchor: link.Head(), namePrefix: g.ingressPrefix},
			multiHook{target: index, attachType: ebpf.AttachTCXEgress, anchor: link.Head(), namePrefix: g.egressPrefix},
		}
	}
	device := &netlink.Device{LinkAttrs: netlink.LinkAttrs{Index: index}}
	return Pair{filter{device, netlink.HANDLE_MIN_INGRESS, g.filterHandle}, filter{device, netlink.HANDLE_MIN_EGRESS, g.filterHandle}}
}

// FindAttached returns the hooks of the interfaces that have a program of the group, as far as this process may query them.
func (g Group) FindAttached() (found []Pair, err error) {
	candidates, err := g.listHooks()
	for _, pair := range candidates {
		ingress, ingressErr := pair.Ingress.List()
		egress, egressErr := pair.Egress.List()
		if len(ingress)+len(egress) > 0 {
			found = append(found, pair)
		} else if listErr := errors.Join(ingressErr, egressErr); !IsInaccessible(listErr) {
			err = errors.Join(err, IgnoreDeleted(listErr))
		}
	}
	return found, err
}

func (g Group) listHooks() (pairs []Pair, err error) {
	if HasTCX() {
		links, err := ListLinks()
		for _, l := range links {
			pairs = append(pairs, g.GetHooks(l.Attrs().Index, true))
		}
		return pairs, err
	}
	qdiscs, err := retryDump(func() ([]netlink.Qdisc, error) { return netlink.QdiscList(nil) })
	for _, qdisc := range qdiscs {
		if qdisc.Type() == "clsact" {
			pairs = append(pairs, g.GetHooks(qdisc.Attrs().LinkIndex, false))
		}
	}
	return pairs, err
}

// DetachAll detaches all ingress programs, and then the egress programs, which complete their work.
func DetachAll(pairs []Pair) (err error) {
	for _, pair := range pairs {
		err = errors.Join(err, IgnoreDeleted(pair.Ingress.Detach()))
	}
	for _, pair := range pairs {
		err = errors.Join(err, IgnoreDeleted(pair.Egress.Detach()))
	}
	return err
}

// IgnoreDeleted returns nil if err means that the interface no longer exists.
func IgnoreDeleted(err error) error {
	if errors.Is(err, unix.ENODEV) {
		return nil
	}
	return err
}

// ListLinks returns a consistent list of the interfaces.
func ListLinks() ([]netlink.Link, error) { return retryDump(netlink.LinkList) }

func retryDump[T any](dump func() ([]T, error)) ([]T, error) {
	for {
		if all, err := dump(); !errors.Is(err, netlink.ErrDumpInterrupted) {
			return all, err
		}
	}
}
