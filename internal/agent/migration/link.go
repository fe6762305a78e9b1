//go:build linux

package migration

import (
	"encoding/binary"
	"encoding/hex"
	"errors"
	"fmt"
	"io/fs"
	"net/netip"
	"os"
	"slices"
	"strings"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"sluice/internal/linux/lvs"
	"sluice/internal/linux/rtnetlink"
	"sluice/internal/netutil"
)

// routeProtocol marks the routes of setSourceRoutes. It is unassigned in rt_protos.
const routeProtocol lvs.RouteProtocol = rtnetlink.MigrationRouteProtocol

func listBoundAddresses() (map[netip.Addr]bool, error) {
	link, err := lvs.FindLink()
	if link == nil {
		return nil, err
	}
	addrs, err := lvs.ListAddrs(link)
	bound := map[netip.Addr]bool{}
	for _, addr := range addrs {
		if addr != lvs.PlaceholderAddr && (!addr.IsLinkLocalUnicast() || addr.Is4()) {
			bound[addr] = true
		}
	}
	return bound, err
}

// setSourceRoutes makes the node dial the addresses of kube-ipvs0 from an address
// of its own. By the kernel's route it would dial each from that same address,
// which no backend can answer once kube-proxy's masquerade rules are gone, and
// the address could never be released.
func setSourceRoutes() error {
	if found, err := lvs.FindLink(); found == nil {
		return err
	}
	link, err := lvs.EnsureLink() // first: setting it up restores the kernel's own routes
	if err != nil {
		return err
	}
	if err := routeProtocol.MoveToLink(link); err != nil {
		return err
	}
	bound, err := listBoundAddresses()
	if err != nil {
		return err
	}
	sources, err := selectSourceAddresses(bound)
	if err != nil {
		return err
	}
	for addr := range bound {
		if source := sources[netutil.GetIPFamily(addr)]; source.IsValid() {
			if err := routeProtocol.Set(link, addr, source); err != nil {
				return err
			}
			if err := lvs.DeleteRoute(lvs.LocalRoute(addr, link.Index, unix.RTPROT_KERNEL)); err != nil {
				return err
			}
		}
	}
	return nil
}

func selectSourceAddresses(bound map[netip.Addr]bool) (sources [netutil.NumFamilies]netip.Addr, _ error) {
	addrs, err := lvs.ListAddrs(nil)
	own := slices.DeleteFunc(addrs, func(addr netip.Addr) bool { return bound[addr] })
	return [...]netip.Addr{lvs.Source(netutil.IPv4, own), lvs.Source(netutil.IPv6, own)}, err
}

func unbind(link netlink.Link, addr netip.Addr) error {
	if addr.Is4() { // it may be the last, and the routes of Sluice's IPVS mode would go with it
		if err := lvs.AddPlaceholderAddr(link); err != nil {
			return err
		}
	}
	if err := errors.Join(routeProtocol.Delete(addr), netlink.AddrDel(link, &netlink.Addr{IPNet: netlink.NewIPNet(addr.AsSlice())})); err != nil {
		return fmt.Errorf("unbinding %s: %w", addr, err)
	}
	return nil
}

// unbindAll is for Sluice's IPVS mode, whose own routes keep the addresses local.
func unbindAll(excluded []netip.Prefix) error {
	link, linkErr := lvs.FindLink()
	bound, err := listBoundAddresses()
	err = errors.Join(linkErr, err)
	for addr := range bound {
		if err == nil && !isWithin(excluded, addr) {
			err = unbind(link, addr)
		}
	}
	return err
}

// releaseAddresses unbinds the addresses that neither a virtual server nor a
// socket of the node's still uses, and returns how many sockets' addresses stay.
func releaseAddresses(serving map[netip.Addr]bool) (held int, _ error) {
	link, err := lvs.FindLink()
	if link == nil {
		return 0, err
	}
	bound, err := listBoundAddresses()
	if err != nil {
		return 0, err
	}
	dialing, err := listConnectedSources()
	if err != nil {
		return 0, err
	}
	for addr := range bound {
		if dialing[addr] {
			held++
		} else if !serving[addr] {
			if err := unbind(link, addr); err != nil {
				return 0, err
			}
		}
	}
	return held, nil
}

// listConnectedSources returns the local addresses of the node's connected sockets. It reads /proc, which unlike sock_diag needs no module.
//
// It skips the sockets that no process has open. If IPVS still has the connection of one, its virtual server keeps
// the address. Otherwise it retransmits its FIN for minutes, since the host rules drop the invalid reset that would end it.
func listConnectedSources() (map[netip.Addr]bool, error) {
	const localAddrField, stateField, inodeField = 1, 3, 9
	const unconnected, listening = "07", "0A"
	sources := map[netip.Addr]bool{}
	for _, name := range []string{"tcp", "tcp6", "udp", "udp6"} {
		table, err := os.ReadFile("/proc/thread-self/net/" + name)
		if err != nil && !errors.Is(err, fs.ErrNotExist) {
			return nil, err
		}
		for line := range strings.Lines(string(table)) {
			fields := strings.Fields(line)
			if len(fields) > inodeField && fields[inodeField] != "0" && fields[stateField] != unconnected && fields[stateField] != listening {
				sources[parseProcAddr(fields[localAddrField])] = true
			}
		}
	}
	return sources, nil
}

// parseProcAddr reads "ADDRESS:PORT", where the address is 32-bit words of host order in hexadecimal.
func parseProcAddr(field string) netip.Addr {
	digits, _, _ := strings.Cut(field, ":")
	ip, _ := hex.DecodeString(digits)
	for i := 0; i+4 <= len(ip); i += 4 {
		binary.NativeEndian.PutUint32(ip[i:], binary.BigEndian.Uint32(ip[i:]))
	}
	addr, _ := netip.AddrFromSlice(ip)
	return addr.Unmap()
}
