//go:build linux

package lvs

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"strings"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"sluice/internal/linux/rtnetlink"
)

const (
	// LinkName is the dummy interface to which kube-proxy binds Service addresses. Calico takes it as
	// the sign of IPVS mode, and takes the destination of a local route on any other interface for a host address.
	LinkName = rtnetlink.IPVSLinkName
	// DisableIPv6Sysctl is the file that turns IPv6 off on the interface.
	DisableIPv6Sysctl = "/proc/sys/net/ipv6/conf/" + LinkName + "/disable_ipv6"
	// OwnServers is the ipset that exists for as long as Sluice has virtual servers of its own.
	OwnServers = "SLUICE-SERVERS"

	addrGenModeNone = 1 // IN6_ADDR_GEN_MODE_NONE
)

// PlaceholderAddr stays on the interface when kube-proxy's addresses go, because the kernel
// deletes all IPv4 routes of an interface with its last IPv4 address. It is in the IPVS mode's reserved range.
var PlaceholderAddr = netip.AddrFrom4([4]byte{169, 254, 85, 0})

// Link is the interface, ready for local routes.
type Link struct {
	Index   int
	HasIPv6 bool // false if disable_ipv6 is set or the kernel lacks IPv6
}

// CanRoute reports whether the interface accepts a route to addr.
func (l Link) CanRoute(addr netip.Addr) bool { return addr.Is4() || l.HasIPv6 }

// FindLink returns nil if there is no such interface.
func FindLink() (netlink.Link, error) {
	link, err := netlink.LinkByName(LinkName)
	if _, absent := errors.AsType[netlink.LinkNotFoundError](err); absent {
		return nil, nil
	}
	return link, err
}

// DescribeLink returns the interface's current state.
func DescribeLink(link netlink.Link) Link {
	disabled, _ := os.ReadFile(DisableIPv6Sysctl)
	return Link{Index: link.Attrs().Index, HasIPv6: strings.TrimSpace(string(disabled)) == "0"}
}

// EnsureLink creates the interface unless it exists. Where it has IPv6 it is set up, or it would accept no IPv6 route.
func EnsureLink() (Link, error) {
	if err := netlink.LinkAdd(&netlink.Dummy{LinkAttrs: netlink.LinkAttrs{Name: LinkName}}); err != nil && !errors.Is(err, unix.EEXIST) {
		return Link{}, fmt.Errorf("creating the dummy interface %s: %w", LinkName, err)
	}
	found, err := netlink.LinkByName(LinkName)
	if err != nil {
		return Link{}, fmt.Errorf("reading the interface %s: %w", LinkName, err)
	}
	link := DescribeLink(found)
	if link.HasIPv6 && found.Attrs().Flags&net.FlagUp == 0 {
		if err := errors.Join(netlink.LinkSetIP6AddrGenMode(found, addrGenModeNone), netlink.LinkSetUp(found)); err != nil {
			return Link{}, fmt.Errorf("setting the interface %s up: %w", LinkName, err)
		}
	}
	return link, nil
}

// AddPlaceholderAddr binds PlaceholderAddr to the interface. With host scope it is never chosen as a source.
func AddPlaceholderAddr(link netlink.Link) error {
	if err := netlink.AddrReplace(link, &netlink.Addr{IPNet: netlink.NewIPNet(PlaceholderAddr.AsSlice()), Scope: unix.RT_SCOPE_HOST}); err != nil {
		return fmt.Errorf("binding %s to %s: %w", PlaceholderAddr, LinkName, err)
	}
	return nil
}

// DeleteLink removes the interface and its routes, if it exists.
func DeleteLink() error {
	link, err := FindLink()
	if link == nil {
		return err
	}
	return netlink.LinkDel(link)
}

// ListAddrs returns the addresses of link, or of all interfaces if link is nil.
func ListAddrs(link netlink.Link) (addrs []netip.Addr, _ error) {
	found, err := retryDump(func() ([]netlink.Addr, error) { return netlink.AddrList(link, netlink.FAMILY_ALL) })
	for _, addr := range found {
		addrs = append(addrs, toAddr(addr.IP))
	}
	return addrs, err
}

// retryDump repeats a dump that a concurrent change has interrupted.
func retryDump[T any](dump func() (T, error)) (result T, err error) {
	const maxAttempts = 10
	for range maxAttempts {
		result, err = dump()
		if !errors.Is(err, netlink.ErrDumpInterrupted) {
			break
		}
	}
	return result, err
}

func toAddr(ip net.IP) netip.Addr {
	addr, _ := netip.AddrFromSlice(ip)
	return addr.Unmap()
}
