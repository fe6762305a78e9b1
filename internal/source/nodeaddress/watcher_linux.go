package nodeaddress

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"time"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"sluice/internal/linux/rtnetlink"
	"sluice/internal/model"
)

const (
	eventBacklog = 256
	// relistDelay limits how often the kernel's tables are dumped during a burst of changes.
	relistDelay = 100 * time.Millisecond
)

// Run sends the node's addresses and routes, and again whenever they change, until ctx ends.
func (w *Watcher) Run(ctx context.Context, send func(model.Update)) error {
	for {
		err := w.listAndWatch(ctx, send)
		if err != nil && !errors.Is(err, netlink.ErrDumpInterrupted) && !errors.Is(err, unix.EAGAIN) {
			return fmt.Errorf("following the node's addresses and routes: %w", err)
		}
		select {
		case <-ctx.Done():
			return nil
		case <-time.After(relistDelay):
		}
	}
}

// listAndWatch returns nil if everything must be listed again, as after the kernel has dropped events.
func (w *Watcher) listAndWatch(ctx context.Context, send func(model.Update)) error {
	done := make(chan struct{})
	defer close(done)
	addrEvents, addrErr := subscribe(netlink.AddrSubscribe, done)
	routeEvents, routeErr := subscribe(netlink.RouteSubscribe, done)
	linkEvents, linkErr := subscribe(netlink.LinkSubscribe, done)
	if err := errors.Join(addrErr, routeErr, linkErr); err != nil {
		return err
	}
	state := hostState{addrs: map[interfaceAddr]struct{}{}}
	if err := errors.Join(state.listAddrs(), state.listRoutes(w.getServiceCIDRs())); err != nil {
		return err
	}
	for changed, valid := true, true; valid; {
		if changed {
			send(model.Update{Host: state.toRecord()})
		}
		select {
		case <-ctx.Done():
			return nil
		case <-w.cidrsChanged:
			if err := state.listRoutes(w.getServiceCIDRs()); err != nil {
				return err
			}
			changed = true
		// The kernel sends no event for the IPv4 routes that it removes with their address or interface.
		case event, open := <-addrEvents:
			valid = open && (event.NewAddr || !state.routes.mayUseLink(event.LinkIndex))
			changed = valid && state.applyAddrEvent(event)
		case event, open := <-linkEvents:
			changed, valid = false, open && (event.Flags&unix.IFF_UP != 0 || !state.routes.mayUseLink(int(event.Index)))
		// Another route may have the destination of one that is deleted or replaced.
		case event, open := <-routeEvents:
			removes := event.Type == unix.RTM_DELROUTE || event.Route.Type != unix.RTN_UNICAST && event.Route.Type != unix.RTN_LOCAL
			valid = open && (!removes || !state.routes.hasDestination(&event.Route))
			changed = valid && !removes && state.routes.add(&event.Route)
		}
	}
	return nil
}

func (w *Watcher) getServiceCIDRs() []netip.Prefix {
	w.mu.Lock()
	defer w.mu.Unlock()
	return w.serviceCIDRs
}

// subscribe returns a channel that is closed when events were lost. After done it
// drains the channel, so that the library's goroutine can exit.
func subscribe[Event any](start func(chan<- Event, <-chan struct{}) error, done <-chan struct{}) (<-chan Event, error) {
	events := make(chan Event, eventBacklog)
	if err := start(events, done); err != nil {
		return nil, err
	}
	go func() {
		<-done
		for open := true; open; {
			_, open = <-events
		}
	}()
	return events, nil
}

// interfaceAddr is an address on an interface, which may have it with several prefix lengths.
type interfaceAddr struct {
	linkIndex int
	prefix    netip.Prefix
}

type hostState struct {
	addrs    map[interfaceAddr]struct{}
	routes   *routeSet
	ipvsLink rtnetlink.IPVSLinkCache
}

func (s *hostState) listAddrs() error {
	addrs, err := netlink.AddrList(nil, netlink.FAMILY_ALL)
	for _, addr := range addrs {
		s.applyAddrEvent(netlink.AddrUpdate{LinkAddress: *addr.IPNet, LinkIndex: addr.LinkIndex, Flags: addr.Flags, NewAddr: true})
	}
	return err
}

func (s *hostState) listRoutes(scope []netip.Prefix) (err error) {
	s.routes, err = listRoutes(scope, &s.ipvsLink)
	return err
}

func (s *hostState) applyAddrEvent(event netlink.AddrUpdate) (changed bool) {
	addr := interfaceAddr{event.LinkIndex, toPrefix(&event.LinkAddress)}
	isUsable := event.NewAddr && event.Flags&(unix.IFA_F_TENTATIVE|unix.IFA_F_DADFAILED) == 0
	if _, exists := s.addrs[addr]; exists == isUsable {
		return false
	}
	if !isUsable {
		delete(s.addrs, addr)
		return true
	}
	if s.ipvsLink.HasIndex(addr.linkIndex) {
		return false
	}
	s.addrs[addr] = struct{}{}
	return true
}

func (s *hostState) toRecord() *model.Host {
	addrs := map[netip.Addr]struct{}{}
	for addr := range s.addrs {
		addrs[addr.prefix.Addr().Unmap()] = struct{}{}
	}
	return &model.Host{Addrs: slices.SortedFunc(maps.Keys(addrs), netip.Addr.Compare), Routes: s.routes.toRecord()}
}
