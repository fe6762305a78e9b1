//go:build linux

package ipvs

import (
	"errors"
	"fmt"
	"log/slog"
	"net/netip"
	"slices"
	"time"

	"github.com/cloudflare/ipvs"
	"golang.org/x/sys/unix"

	"sluice/internal/linux/kernel"
	"sluice/internal/linux/lvs"
	"sluice/internal/model"
	"sluice/internal/netutil"
)

// minTCPTimeout outlasts Linux's default keepalive: two hours, and nine probes of 75 s.
// IPVS's own 15 minutes would expire an idle connection long before.
const minTCPTimeout = 2*time.Hour + 15*time.Minute

const maxBackendsForInlineGC = 64

// server is a virtual server as the kernel has it.
type server struct {
	serial   uint64 // the order of creation; 0 for those that a full sync has read
	config   ipvs.Service
	active   model.BackendSet
	draining []netip.AddrPort // of weight 0, which keep their connections and get no new one
	stale    []netip.AddrPort // any other, and those that are about to be draining
}

// getDesiredServer returns the frontend that a server is for, or nil, and the real servers that it should have.
func (d *DataPlane) getDesiredServer(key netutil.Key) (*model.Frontend, model.BackendSet) {
	if dedicated, exists := d.actual.dedicated.servers[key]; exists {
		return d.desired.findFrontend(dedicated.origin), dedicated.backends
	}
	client := model.FromOutside
	if isInternalServer(key) {
		key, client = d.actual.internalServers.origins[key], model.FromNode
	}
	f := d.desired.findPlainFrontend(key)
	if f == nil {
		return nil, nil
	}
	return f, reduceWeights(f.Actions[client].Backends, d.selectScheduler(f))
}

// addRealServers gives a server all that it should have, and takes nothing away.
func (d *DataPlane) addRealServers(key netutil.Key) error {
	f, backends := d.getDesiredServer(key)
	if f == nil {
		if s := d.actual.servers[key]; s != nil {
			s.active, s.stale = nil, slices.Concat(s.stale, s.active.ListAddrs())
		}
		return nil
	}
	if !isDedicatedAddr(key.Addr) { // its frontend's rules count
		d.owners.set(key, f.Key)
	}
	s, err := d.ensureServer(key, d.buildServerConfig(key, f))
	if err == nil {
		err = d.activateRealServers(s, backends)
	}
	return wrapServerError(key, err)
}

func wrapServerError(key netutil.Key, err error) error {
	if err != nil {
		return fmt.Errorf("virtual server %s: %w", key, err)
	}
	return nil
}

func (d *DataPlane) ensureServer(key netutil.Key, config ipvs.Service) (*server, error) {
	s := d.actual.servers[key]
	if s == nil {
		d.actual.createdCount++
		s = &server{serial: d.actual.createdCount, config: config}
		d.actual.servers[key] = s
		addCount(d.actual.serversAt, key.Addr, +1)
		return s, d.conn.AddServer(config)
	}
	if s.config == config {
		return s, nil
	}
	s.config = config
	return s, d.conn.SetServer(config)
}

// activateRealServers makes the backends active, and moves those that no longer should be to stale.
func (d *DataPlane) activateRealServers(s *server, backends model.BackendSet) error {
	if slices.Equal(s.active, backends) {
		return nil
	}
	weights := make(map[netip.AddrPort]uint32, len(s.active)) // of the real servers that backends lacks, after the loop below
	for _, addr := range slices.Concat(s.draining, s.stale) {
		weights[addr] = 0
	}
	for _, backend := range s.active {
		weights[backend.AddrPort] = backend.Weight
	}
	var missing []ipvs.Destination
	for _, backend := range backends {
		destination := lvs.Backend(backend.AddrPort, backend.Weight)
		if weight, exists := weights[backend.AddrPort]; !exists {
			missing = append(missing, destination)
		} else if weight != backend.Weight {
			if err := d.conn.SetBackend(s.config, destination); err != nil {
				return err
			}
		}
		delete(weights, backend.AddrPort)
	}
	refused, err := d.conn.AddBackends(s.config, missing)
	if err != nil {
		return err
	}
	accepted := backends
	for addr, err := range refused {
		if !errors.Is(err, unix.EINVAL) {
			return fmt.Errorf("backend %s: %w", addr, err)
		}
		// Such as a broadcast address, which must not block other Services.
		slog.Warn("IPVS refuses a backend", "frontend", lvs.KeyOf(s.config), "backend", addr)
		accepted = slices.DeleteFunc(slices.Clone(accepted), func(backend model.Backend) bool { return backend.AddrPort == addr })
	}
	isDesired := func(addr netip.AddrPort) bool { return !hasKey(weights, addr) }
	s.stale = slices.DeleteFunc(slices.Concat(s.stale, s.active.ListAddrs()), isDesired)
	s.active, s.draining = accepted, slices.DeleteFunc(s.draining, isDesired)
	return nil
}

// removeRealServers closes a server's other backends to new connections, and deletes those
// that have none left. A server that has no frontend goes with its last backend.
func (d *DataPlane) removeRealServers(key netutil.Key, isPartialSync bool) error {
	s := d.actual.servers[key]
	if s == nil {
		return nil
	}
	f, _ := d.getDesiredServer(key)
	if f == nil && isDedicatedAddr(key.Addr) { // mh would rebuild its table for each deletion
		s.draining, s.stale = nil, nil
	}
	err := d.drainRealServers(s, f)
	// The kernel tells of connections only for all backends at once, so a large server waits for CollectGarbage.
	if err == nil && len(s.draining) > 0 && (!isPartialSync || len(s.active) <= maxBackendsForInlineGC) {
		err = d.deleteIdleRealServers(s)
	}
	if err != nil {
		return wrapServerError(key, err)
	}
	d.actual.draining.add(key)
	if len(s.draining) > 0 {
		return nil
	}
	delete(d.actual.draining, key)
	if f != nil {
		return nil
	}
	delete(d.actual.servers, key)
	addCount(d.actual.serversAt, key.Addr, -1)
	d.owners.delete(key)
	return wrapServerError(key, d.conn.DeleteServer(s.config))
}

// drainRealServers makes the stale backends draining, and deletes those that may not drain.
func (d *DataPlane) drainRealServers(s *server, f *model.Frontend) (err error) {
	drainingCount, leaving := len(s.draining), slices.Concat(s.draining, s.stale)
	s.draining, s.stale = nil, nil
	for i, backend := range leaving {
		if !s.mayDrain(backend, f) {
			err = errors.Join(err, d.conn.DeleteBackend(s.config, lvs.Backend(backend, 0)))
			continue
		}
		s.draining = append(s.draining, backend)
		if i >= drainingCount {
			err = errors.Join(err, d.conn.SetBackend(s.config, lvs.Backend(backend, 0)))
		}
	}
	return err
}

// deleteIdleRealServers deletes the draining backends that have no connection.
func (d *DataPlane) deleteIdleRealServers(s *server) error {
	all, err := d.conn.Backends(s.config)
	s.draining = nil
	for _, found := range all {
		switch {
		case found.Weight > 0:
		case lvs.Busy(found):
			s.draining = append(s.draining, lvs.AddrOf(found.Destination))
		default:
			err = errors.Join(err, d.conn.DeleteBackend(s.config, found.Destination))
		}
	}
	return err
}

// mayDrain reports whether a backend that gets no new connections may keep its old ones.
func (s *server) mayDrain(backend netip.AddrPort, f *model.Frontend) bool {
	switch {
	case s.config.Scheduler == "dh" && len(s.active) > 0: // it has no fall-back, and might refuse every client meanwhile
		return false
	case isDedicatedAddr(s.config.Address): // its connections do not depend on it
		return false
	case s.config.Protocol != ipvs.UDP:
		return true
	case f == nil:
		return false
	}
	return f.IsServing(backend, f.Port)
}

func toSeconds(d time.Duration) uint32 { return uint32(kernel.RoundUpToSeconds(d)) }

func (d *DataPlane) setTimeouts() error {
	current, err := d.conn.Timeouts()
	if err != nil {
		return err
	}
	expected := ipvs.Config{
		TCPTimeout: toSeconds(d.options.TCPTimeout), TCPFinTimeout: toSeconds(d.options.TCPFinTimeout), UDPTimeout: toSeconds(d.options.UDPTimeout),
	}
	if expected.TCPTimeout == 0 {
		expected.TCPTimeout = max(current.TCPTimeout, toSeconds(minTCPTimeout))
	}
	return d.conn.SetTimeouts(expected)
}

// checkServers reads a random sample, since the kernel reports no changes,
// and the oldest server, which any flush since the start of the full sync has removed.
func (d *DataPlane) checkServers() error {
	keys := takeSample(d.actual.servers)
	if oldest := d.actual.findOldestServer(); oldest != nil {
		keys = append(keys, lvs.KeyOf(oldest.config))
	}
	for _, key := range keys {
		found, err := d.fetchServer(key)
		if err != nil {
			return err
		}
		if differences := compareServers(key, d.actual.servers[key], found); len(differences) > 0 {
			return errors.New(differences[0])
		}
	}
	return nil
}

// fetchServer returns nil if the kernel has no such server.
func (d *DataPlane) fetchServer(key netutil.Key) (*server, error) {
	config, exists, err := d.conn.Server(key)
	if !exists {
		return nil, wrapServerError(key, err)
	}
	return d.readServer(config)
}
