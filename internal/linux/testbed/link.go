//go:build linux

package testbed

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"slices"
	"strings"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

// uplink is every host's interface towards the switch.
const uplink = "eth0"

// hostSysctls make a host answer at once and the same way each time, whatever
// the new namespace inherited from the machine.
var hostSysctls = map[string]string{
	"net.ipv4.ip_forward":                    "0",
	"net.ipv4.icmp_ratemask":                 "0",
	"net.ipv4.conf.all.rp_filter":            "0",
	"net.ipv4.conf.default.rp_filter":        "0",
	"net.ipv4.conf.all.send_redirects":       "0",
	"net.ipv4.conf.default.send_redirects":   "0",
	"net.ipv6.icmp.ratemask":                 "\n",
	"net.ipv6.conf.all.accept_dad":           "0",
	"net.ipv6.conf.default.accept_dad":       "0",
	"net.ipv6.conf.default.accept_redirects": "0",
}

// Sysctl sets network sysctls in the calling thread's namespace.
func Sysctl(values map[string]string) error {
	for name, value := range values {
		if err := os.WriteFile("/proc/sys/"+strings.ReplaceAll(name, ".", "/"), []byte(value), 0); err != nil {
			return err
		}
	}
	return nil
}

// addBridge runs inside a host. The fixed hardware address keeps neighbours'
// caches right: otherwise a bridge takes the lowest among its ports.
func addBridge(name string, number int, addrs Addrs, subnet Prefixes) error {
	attrs := netlink.NewLinkAttrs()
	attrs.Name, attrs.HardwareAddr = name, net.HardwareAddr{2, 0, 0, 0, 0, byte(number)}
	if err := netlink.LinkAdd(&netlink.Bridge{LinkAttrs: attrs, MulticastSnooping: new(false)}); err != nil {
		return fmt.Errorf("adding bridge %s: %w", name, err)
	}
	return configureLink(name, addrs, subnet)
}

// addVethPair runs inside a host, and joins it to the uplink of another.
func addVethPair(name string, number int, peer *Host, bridge string) (netlink.Link, error) {
	attrs := netlink.NewLinkAttrs()
	// If both ends had one index, the kernel would take up to a second to notice the carrier.
	attrs.Name, attrs.Index, attrs.Flags = name, 1000+number, net.FlagUp
	if bridge != "" {
		master, err := netlink.LinkByName(bridge)
		if err != nil {
			return nil, err
		}
		attrs.MasterIndex = master.Attrs().Index
	}
	veth := netlink.NewVeth(attrs)
	veth.PeerName, veth.PeerNamespace = uplink, netlink.NsFd(peer.namespaces["net"].Fd())
	if err := netlink.LinkAdd(veth); err != nil {
		return nil, fmt.Errorf("adding link %s: %w", name, err)
	}
	return veth, nil
}

// configureLink runs inside a host. It assigns an interface its addresses and brings it up.
func configureLink(name string, addrs Addrs, subnet Prefixes) error {
	link, err := netlink.LinkByName(name)
	if err != nil {
		return err
	}
	for f, addr := range addrs {
		address := &netlink.Addr{IPNet: ipNet(netip.PrefixFrom(addr, subnet[f].Bits())), Flags: unix.IFA_F_NODAD}
		if err := netlink.AddrAdd(link, address); err != nil {
			return fmt.Errorf("adding %s to %s: %w", addr, name, err)
		}
	}
	return netlink.LinkSetUp(link)
}

// addRoute runs inside a host. Without gateways, the destination is on the link.
func addRoute(name string, to Prefixes, via Addrs) error {
	link, err := netlink.LinkByName(name)
	if err != nil {
		return err
	}
	for f, prefix := range to {
		route := &netlink.Route{LinkIndex: link.Attrs().Index, Dst: ipNet(prefix), Gw: via[f].AsSlice()}
		if !via[f].IsValid() {
			route.Scope = netlink.SCOPE_LINK
		}
		if err := netlink.RouteAdd(route); err != nil {
			return fmt.Errorf("adding a route to %s: %w", prefix, err)
		}
	}
	return nil
}

// waitForLinks waits until interfaces carry packets. IPv6 starts on a link some time
// after its carrier, and a neighbour solicitation lost until then costs a second.
func (h *Host) waitForLinks(names ...string) error {
	return WaitUntil(func() error {
		return h.runInline(func() (err error) {
			for _, name := range names {
				err = errors.Join(err, checkLinkReady(name))
			}
			return err
		})
	})
}

func checkLinkReady(name string) error {
	link, err := netlink.LinkByName(name)
	if err != nil {
		return err
	}
	addrs, err := netlink.AddrList(link, netlink.FAMILY_V6)
	if err != nil {
		return err
	}
	linkLocal := func(a netlink.Addr) bool { return a.IP.IsLinkLocalUnicast() }
	tentative := func(a netlink.Addr) bool { return a.Flags&unix.IFA_F_TENTATIVE != 0 }
	if !slices.ContainsFunc(addrs, linkLocal) || slices.ContainsFunc(addrs, tentative) {
		return fmt.Errorf("link %s is not up", name)
	}
	return nil
}

func ipNet(p netip.Prefix) *net.IPNet {
	return &net.IPNet{IP: p.Addr().AsSlice(), Mask: net.CIDRMask(p.Bits(), p.Addr().BitLen())}
}

// toHostPrefixes returns the prefixes that hold only these addresses.
func (a Addrs) toHostPrefixes() Prefixes {
	return Prefixes{netip.PrefixFrom(a[IPv4], 32), netip.PrefixFrom(a[IPv6], 128)}
}
