//go:build linux

package ipvs

import (
	"errors"
	"net/netip"
	"os"
	"slices"

	"github.com/cloudflare/ipvs"

	"sluice/internal/linux/ipset"
	"sluice/internal/linux/lvs"
	"sluice/internal/model"
	"sluice/internal/netutil"
)

// kernelState is what the kernel holds of Sluice's.
type kernelState struct {
	servers      map[netutil.Key]*server
	serversAt    map[netip.Addr]int
	createdCount uint64
	oldestServer *server                 // a cache of findOldestServer
	draining     keySet                  // the servers that have backends of weight 0
	inherited    map[netip.Addr]struct{} // where kube-proxy's servers were

	entries         map[netutil.Key][]entry // by key
	sizes           [netutil.NumFamilies][numRoles]int
	routes          map[netip.Addr]netip.Addr // the source of each local route
	internalServers internalServers
	dedicated       dedicatedState
	schedulers      map[string]bool // whether the kernel has each that was probed
}

// readState reads all but the rules. A server is Sluice's if the sets say so, or if it is among those claimed.
func (d *DataPlane) readState(claimed []netutil.Key) (s kernelState, err error) {
	s = kernelState{
		servers: map[netutil.Key]*server{}, serversAt: map[netip.Addr]int{}, draining: keySet{},
		inherited: map[netip.Addr]struct{}{}, entries: map[netutil.Key][]entry{}, schedulers: map[string]bool{},
	}
	own := keySet{}
	for _, key := range claimed {
		if !key.IsRange() {
			own.add(key)
		}
	}
	for _, family := range d.desired.families {
		for role := range setRole(numRoles) {
			err := d.sets.List(role.set(family), func(e ipset.Entry, _ uint64) {
				s.entries[e.Key] = append(s.entries[e.Key], entry{role, e.Net})
				s.sizes[family][role]++
				if role == owned {
					own.add(e.Key)
				}
			})
			if err != nil && !errors.Is(err, os.ErrNotExist) {
				return s, err
			}
		}
	}
	s.routes, err = routeProtocol.List()
	if err != nil {
		return s, err
	}
	listed, err := d.conn.Servers()
	if err != nil {
		return s, err
	}
	return s, d.readServers(&s, own, listed)
}

// readServers looks up each of its own that the list lacks, since only that proves a server absent.
func (d *DataPlane) readServers(s *kernelState, own keySet, listed []ipvs.ServiceExtended) (err error) {
	for _, config := range listed {
		if key := lvs.KeyOf(config.Service); hasKey(own, key) || isReservedServer(key) {
			s.servers[key], err = d.readServer(config.Service)
			if err != nil {
				return err
			}
		}
	}
	for key := range own {
		if s.servers[key] != nil {
			continue
		}
		if missed, err := d.fetchServer(key); err != nil {
			return err
		} else if missed != nil {
			s.servers[key] = missed
		}
	}
	for key := range s.servers {
		addCount(s.serversAt, key.Addr, +1)
	}
	return nil
}

func (d *DataPlane) readServer(config ipvs.Service) (*server, error) {
	config.Flags &^= ipvs.ServiceHashed
	s := &server{config: config}
	backends, err := d.conn.Backends(config)
	for _, found := range slices.Backward(backends) { // the kernel lists the newest first
		switch backend := lvs.AddrOf(found.Destination); found.Destination {
		case lvs.Backend(backend, 0):
			s.draining = append(s.draining, backend)
		case lvs.Backend(backend, found.Weight):
			s.active = append(s.active, model.Backend{AddrPort: backend, Weight: found.Weight})
		default:
			s.stale = append(s.stale, backend)
		}
	}
	return s, err
}

// findOldestServer searches only when its previous result has been deleted. It returns nil if there is no server.
func (s *kernelState) findOldestServer() *server {
	if s.oldestServer == nil || s.servers[lvs.KeyOf(s.oldestServer.config)] != s.oldestServer {
		s.oldestServer = nil
		for _, candidate := range s.servers {
			if s.oldestServer == nil || candidate.serial < s.oldestServer.serial {
				s.oldestServer = candidate
			}
		}
	}
	return s.oldestServer
}

// addKeys adds everything that the kernel holds.
func (s *kernelState) addKeys(to keySet) {
	for key := range s.servers {
		to.add(key)
	}
	for key := range s.entries {
		to.add(key)
	}
	for addr := range s.routes {
		to.add(netutil.Key{Addr: addr})
	}
	for key := range s.internalServers.byOrigin {
		to.add(key)
	}
}
