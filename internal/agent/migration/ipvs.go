//go:build linux

package migration

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"net/netip"
	"slices"

	"github.com/cloudflare/ipvs"

	"sluice/internal/async"
	"sluice/internal/linux/ipset"
	"sluice/internal/linux/lvs"
	"sluice/internal/netutil"
)

// findIPVS looks for the link and the ipsets. They are the record of which
// virtual servers are kube-proxy's, and so they are the last to go.
func findIPVS() (bool, error) {
	if !lvs.Loaded() {
		return false, nil
	}
	names, err := listIPSetNames()
	if len(parseIPSets(names)) > 0 || err != nil {
		return err == nil, err
	}
	if slices.Contains(names, lvs.OwnServers) { // then the link is Sluice's, unless it has addresses
		bound, err := listBoundAddresses()
		return len(bound) > 0, err
	}
	link, err := lvs.FindLink()
	return link != nil, err
}

func listIPSetNames() ([]string, error) {
	var conn ipset.Conn
	defer conn.Close()
	names, err := conn.Names()
	if errors.Is(err, fs.ErrPermission) {
		return nil, nil
	}
	return names, err
}

func removeIPVS(ctx context.Context, o Options) error {
	if o.AdoptIPVS {
		if err := unbindAll(o.ExcludeCIDRs); err != nil {
			return err
		}
		return destroyIPSets()
	}
	if err := removeServers(ctx, o); err != nil {
		return err
	}
	if err := errors.Join(routeProtocol.DeleteAll(), releaseLink(o)); err != nil {
		return err
	}
	if o.Drain {
		s, err := findState(ctx) // the chains that were kept
		if err := errors.Join(err, s.deleteJumpRules(ctx, nil), s.deleteChains(ctx, nil)); err != nil {
			return err
		}
	}
	return destroyIPSets()
}

// releaseLink deletes kube-ipvs0, unless the routes of a draining Sluice IPVS mode are on it.
func releaseLink(o Options) error {
	names, err := listIPSetNames()
	switch {
	case err != nil:
		return err
	case o.Drain && slices.Contains(names, lvs.OwnServers):
		return unbindAll(nil)
	}
	return lvs.DeleteLink()
}

// virtualServers is kube-proxy's share of the kernel's virtual servers.
type virtualServers struct {
	table    lvs.Conn
	listed   map[netutil.Key]bool
	excluded []netip.Prefix
}

// IPVSServers lists the virtual servers that kube-proxy's link or ipsets claim, but for the excluded ones.
func IPVSServers(excluded []netip.Prefix) (keys []netutil.Key, _ error) {
	if found, err := findIPVS(); !found {
		return nil, err
	}
	listed, err := listIPSetFrontends()
	if err != nil {
		return nil, err
	}
	s := virtualServers{listed: listed, excluded: excluded}
	defer s.table.Close()
	_, err = s.forEachServer(func(server ipvs.Service) (bool, error) {
		keys = append(keys, lvs.KeyOf(server))
		return true, nil
	})
	return keys, err
}

func removeServers(ctx context.Context, o Options) error {
	listed, err := listIPSetFrontends()
	if err != nil {
		return err
	}
	s := virtualServers{listed: listed, excluded: o.ExcludeCIDRs}
	defer s.table.Close()
	if o.Drain {
		return s.drain(ctx)
	}
	_, err = s.forEachServer(func(server ipvs.Service) (bool, error) { return false, s.table.DeleteServer(server) })
	return err
}

// drain needs no rule to turn new connections away from IPVS: the data plane translates them before IPVS sees them.
func (s *virtualServers) drain(ctx context.Context) error {
	backoff := lvs.NewDrainBackoff()
	for isLogged := false; ; isLogged = true {
		if err := async.Sleep(ctx, backoff.NextDelay()); err != nil {
			return err
		}
		draining := 0
		serving, err := s.forEachServer(func(server ipvs.Service) (bool, error) {
			stays, err := s.drainServer(server)
			if stays {
				draining++
			}
			return stays, err
		})
		if err != nil {
			return err
		}
		held, err := releaseAddresses(serving)
		if err != nil || draining+held == 0 {
			return err
		}
		if !isLogged {
			slog.Info("Waiting for the connections that kube-proxy's IPVS mode set up to end", "virtualServers", draining, "addresses", held)
		}
	}
}

// forEachServer calls visit with each of kube-proxy's servers, and returns the addresses of all that stay.
func (s *virtualServers) forEachServer(visit func(ipvs.Service) (stays bool, _ error)) (map[netip.Addr]bool, error) {
	bound, err := listBoundAddresses()
	if err != nil {
		return nil, err
	}
	all, err := s.table.Servers()
	if err != nil {
		return nil, err
	}
	serving := map[netip.Addr]bool{}
	for _, server := range all {
		stays := true
		if key := lvs.KeyOf(server.Service); server.FWMark == 0 && s.owns(key, bound) {
			if stays, err = visit(server.Service); err != nil {
				return nil, fmt.Errorf("virtual server %s: %w", key, err)
			}
		}
		serving[server.Address] = serving[server.Address] || stays
	}
	return serving, nil
}

func (s *virtualServers) owns(key netutil.Key, bound map[netip.Addr]bool) bool {
	nodePort := netutil.Key{Addr: key.Family().Unspecified(), Port: key.Port, Protocol: key.Protocol}
	return !isWithin(s.excluded, key.Addr) && (bound[key.Addr] || s.listed[key] || s.listed[nodePort])
}

func isWithin(prefixes []netip.Prefix, addr netip.Addr) bool {
	return slices.ContainsFunc(prefixes, func(p netip.Prefix) bool { return p.Contains(addr) })
}

// drainServer closes a server to new connections, and deletes it if it has none. A
// UDP server goes at once: its flows might never end, and the data plane takes them over.
func (s *virtualServers) drainServer(server ipvs.Service) (stays bool, _ error) {
	backends, err := s.table.Backends(server)
	if err != nil {
		return true, err
	}
	if server.Protocol == ipvs.UDP || !slices.ContainsFunc(backends, lvs.Busy) {
		return false, s.table.DeleteServer(server)
	}
	for _, backend := range backends {
		if backend.Weight > 0 {
			backend.Weight = 0
			if err := s.table.SetBackend(server, backend.Destination); err != nil {
				return true, err
			}
		}
	}
	return true, nil
}
