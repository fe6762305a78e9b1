package userspace

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"net"
	"net/netip"
	"os/exec"
	"slices"
	"strings"
	"time"

	"sluice/internal/model"
	"sluice/internal/netutil"
)

const netshTimeout = 30 * time.Second

// AliasStore remembers, from one process to the next, which addresses were added, and to which interface.
type AliasStore interface {
	Load() (map[netip.Addr]string, error)
	Record(addr netip.Addr, link string) error
	Erase(addr netip.Addr) error
}

// Aliases adds Service addresses to a Windows interface, so that sockets can be
// bound to them. It deletes only the addresses in Store. A nil *Aliases does nothing.
type Aliases struct {
	Interface string // if empty, addresses are only removed
	Store     AliasStore
	Netsh     func(ctx context.Context, args ...string) error

	frontendCounts map[netip.Addr]int    // frontends
	owned          map[netip.Addr]string // as in Store
	failed         map[netip.Addr]error  // could not be added or deleted
}

// Netsh runs the program of that name.
func Netsh(ctx context.Context, args ...string) error {
	ctx, cancel := context.WithTimeout(ctx, netshTimeout)
	defer cancel()
	if output, err := exec.CommandContext(ctx, "netsh", args...).CombinedOutput(); err != nil {
		return fmt.Errorf("netsh %s: %w: %s", strings.Join(args, " "), err, strings.TrimSpace(string(output)))
	}
	return nil
}

func (a *Aliases) canAdd() bool { return a != nil && a.Interface != "" }

// loadOwned loads the addresses that earlier processes added.
func (a *Aliases) loadOwned() error {
	if a == nil || a.frontendCounts != nil {
		return nil
	}
	owned, err := a.Store.Load()
	if err != nil {
		return fmt.Errorf("reading the list of added addresses: %w", err)
	}
	a.frontendCounts, a.owned, a.failed = map[netip.Addr]int{}, owned, map[netip.Addr]error{}
	return nil
}

func (a *Aliases) isOwned(addr netip.Addr) bool { return a != nil && a.owned[addr] != "" }

func (a *Aliases) getError(addr netip.Addr) error {
	if a == nil {
		return nil
	}
	return a.failed[addr]
}

// updateFrontendCounts returns the addresses that got their first frontend or lost their last, and those that
// were added and have vanished, as they do when an adapter is reset.
func (a *Aliases) updateFrontendCounts(c *model.Change) []netip.Addr {
	if a == nil {
		return nil
	}
	changed := map[netip.Addr]struct{}{}
	for _, t := range c.Frontends {
		key := t.Key()
		if key.IsNodePort() || key.Addr.IsLoopback() || key.Protocol == netutil.SCTP || t.Old != nil && t.New != nil {
			continue
		}
		if t.New != nil {
			a.frontendCounts[key.Addr]++
			if a.frontendCounts[key.Addr] == 1 {
				changed[key.Addr] = struct{}{}
			}
			continue
		}
		a.frontendCounts[key.Addr]--
		if a.frontendCounts[key.Addr] == 0 {
			delete(a.frontendCounts, key.Addr)
			changed[key.Addr] = struct{}{}
		}
	}
	for _, addr := range c.NodeAddrs.Removed {
		if a.isOwned(addr) {
			changed[addr] = struct{}{}
		}
	}
	return slices.SortedFunc(maps.Keys(changed), netip.Addr.Compare)
}

// addAddrs adds those of the addresses that have users and that the machine lacks.
func (a *Aliases) addAddrs(ctx context.Context, addrs []netip.Addr) {
	if !a.canAdd() || len(addrs) == 0 {
		return
	}
	local := listLocalAddrs()
	for _, addr := range addrs {
		delete(a.failed, addr)
		if _, present := local[addr]; present || a.frontendCounts[addr] == 0 {
			continue
		}
		if err := a.addAddr(ctx, addr); err != nil {
			a.failed[addr] = err
		}
	}
}

// addAddr writes Store first, so that a crash leaves no address behind.
func (a *Aliases) addAddr(ctx context.Context, addr netip.Addr) error {
	if err := a.Store.Record(addr, a.Interface); err != nil {
		return fmt.Errorf("adding an address takes an administrator: %w", err)
	}
	a.owned[addr] = a.Interface
	// A host address, which brings no route, ends at a reboot, and is never the source of a connection.
	address := netip.PrefixFrom(addr, addr.BitLen()).String()
	err := a.Netsh(ctx, append(buildNetshArgs("add", addr, a.Interface), "address="+address, "store=active", "skipassource=true")...)
	// A netsh that was killed may have added the address.
	if _, present := listLocalAddrs()[addr]; err != nil && !present {
		return errors.Join(err, a.eraseRecord(addr))
	}
	return nil
}

func buildNetshArgs(verb string, addr netip.Addr, link string) []string {
	if addr.Is4() {
		return []string{"interface", "ipv4", verb, "address", "name=" + link}
	}
	return []string{"interface", "ipv6", verb, "address", "interface=" + link}
}

// removeAddrs deletes those of the addresses that were added and have no users.
func (a *Aliases) removeAddrs(ctx context.Context, addrs []netip.Addr) {
	for _, addr := range addrs {
		if a.frontendCounts[addr] > 0 {
			continue
		}
		reported := a.failed[addr] != nil
		delete(a.failed, addr)
		if !a.isOwned(addr) {
			continue
		}
		if err := a.removeAddr(ctx, addr); err != nil {
			a.failed[addr] = err
			if !reported {
				slog.Warn("Could not delete a Service's address", "address", addr, "err", err)
			}
		}
	}
}

func (a *Aliases) removeAddr(ctx context.Context, addr netip.Addr) error {
	if err := a.Netsh(ctx, append(buildNetshArgs("delete", addr, a.owned[addr]), "address="+addr.String(), "store=active")...); err != nil {
		if _, present := listLocalAddrs()[addr]; present { // or else a reboot has removed it
			return err
		}
	}
	return a.eraseRecord(addr)
}

func (a *Aliases) eraseRecord(addr netip.Addr) error {
	err := a.Store.Erase(addr)
	if err == nil {
		delete(a.owned, addr)
	}
	return err
}

// removeUnused deletes all that was added and has no users.
func (a *Aliases) removeUnused(ctx context.Context) (err error) {
	if a == nil {
		return nil
	}
	a.removeAddrs(ctx, slices.SortedFunc(maps.Keys(a.owned), netip.Addr.Compare))
	for addr := range a.owned {
		err = errors.Join(err, a.failed[addr])
	}
	return err
}

// retryFailed stops at the first failure, since they mostly have one cause and netsh is slow.
func (a *Aliases) retryFailed(ctx context.Context) {
	if a == nil {
		return
	}
	for _, addr := range slices.Collect(maps.Keys(a.failed)) {
		if one := []netip.Addr{addr}; a.frontendCounts[addr] > 0 {
			a.addAddrs(ctx, one)
		} else {
			a.removeAddrs(ctx, one)
		}
		if a.failed[addr] != nil {
			return
		}
	}
}

// listLocalAddrs returns the machine's addresses, or none after an error.
func listLocalAddrs() map[netip.Addr]struct{} {
	found, _ := net.InterfaceAddrs()
	addrs := make(map[netip.Addr]struct{}, len(found))
	for _, addr := range found {
		if prefix, err := netip.ParsePrefix(addr.String()); err == nil {
			addrs[prefix.Addr()] = struct{}{}
		}
	}
	return addrs
}
