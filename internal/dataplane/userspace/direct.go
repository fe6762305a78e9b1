package userspace

import (
	"context"
	"errors"
	"log/slog"
	"net/netip"
	"time"

	"sluice/internal/dataplane/userspace/l4proxy"
	"sluice/internal/model"
	"sluice/internal/netutil"
)

const (
	// maxWarnings bounds the warnings of one change: a whole cluster's ClusterIPs may be non-local.
	maxWarnings = 100
	// maxDirectRangeLength bounds the sockets of one port range.
	maxDirectRangeLength = 1024
	// A predecessor's port, or an address that was just added, is usually there within these.
	minRetryDelay, maxRetryDelay = 250 * time.Millisecond, 8 * time.Second
)

var errNotLocal = errors.New("the address is not one of this machine's")

// directListeners keeps a socket at each address and port that forwards, and is not
// redirected. The others have none, so the system refuses their clients.
// Its keys are those of sockets: a NodePort has one for each of the node's addresses.
type directListeners struct {
	plane          *DataPlane
	open           map[netutil.Key]*l4proxy.Listener
	failed         map[netutil.Key]error
	retrying       map[netutil.Key]struct{} // the failed ones that do not just wait for their address
	waitingForAddr map[netip.Addr]map[netutil.Key]struct{}

	suppressedCount int // failures beyond maxWarnings
	warningCount    int
	retryDelay      time.Duration
	timer           *time.Timer
}

func newDirectListeners(d *DataPlane) directListeners {
	return directListeners{
		plane: d, open: map[netutil.Key]*l4proxy.Listener{}, failed: map[netutil.Key]error{},
		retrying: map[netutil.Key]struct{}{}, waitingForAddr: map[netip.Addr]map[netutil.Key]struct{}{},
	}
}

// applyChange opens and closes listeners for c, which the table has applied.
func (s *directListeners) applyChange(ctx context.Context, c *model.Change, changedAddrs []netip.Addr) {
	s.warningCount, s.suppressedCount = 0, 0
	aliases := s.plane.options.Aliases
	changed := aliases.updateFrontendCounts(c)
	aliases.addAddrs(ctx, changed)
	for _, t := range c.Frontends {
		for _, key := range s.listSocketKeys(t.Key()) {
			s.syncListener(key)
		}
	}
	for _, addr := range changedAddrs {
		s.syncAddr(addr)
	}
	aliases.removeAddrs(ctx, changed)
	if s.suppressedCount > 0 {
		slog.Warn("Cannot serve further frontends; -v=4 names them", "frontends", s.suppressedCount)
	}
	if s.warningCount > 0 {
		s.scheduleRetry(minRetryDelay)
	}
}

// listSocketKeys expands a NodePort to its addresses, and a range to its ports.
func (s *directListeners) listSocketKeys(key netutil.Key) (keys []netutil.Key) {
	if !key.IsRange() {
		return s.plane.table.index.ListDestinations(key)
	}
	for port := int(key.Port); port <= int(key.LastPort) && !s.plane.isRedirectedAddr(key.Addr); port++ {
		keys = append(keys, netutil.Key{Addr: key.Addr, Port: uint16(port), Protocol: key.Protocol})
	}
	return keys
}

func (s *directListeners) syncAddr(addr netip.Addr) {
	if s.plane.isRedirectedAddr(addr) {
		return
	}
	for key := range s.plane.table.index.Frontends {
		if key.Addr == addr || key.Addr == netutil.GetIPFamily(addr).Unspecified() {
			key.Addr = addr
			for _, socketKey := range s.listSocketKeys(key) {
				s.syncListener(socketKey)
			}
		}
	}
	for key := range s.open { // of NodePorts that went with the address
		if key.Addr == addr {
			s.syncListener(key)
		}
	}
}

func (s *directListeners) getDesiredFrontend(key netutil.Key) *model.Frontend {
	if s.plane.isRedirectedAddr(key.Addr) {
		return nil
	}
	if f := s.plane.table.find(key); isForwarded(f) {
		return f
	}
	return nil
}

// syncListener opens or closes one socket.
func (s *directListeners) syncListener(key netutil.Key) {
	f, listener, reported := s.getDesiredFrontend(key), s.open[key], s.failed[key] != nil
	if listener != nil {
		if f == nil {
			listener.Close()
			delete(s.open, key)
		}
		return
	}
	s.clearFailure(key)
	if f == nil {
		return
	}
	switch err := s.listen(key); {
	case err != nil && !reported:
		s.logFailure(f, key, err)
		fallthrough
	case err != nil:
		s.recordFailure(key, err)
	case reported:
		slog.Info("Serving a frontend after all", "service", f.Owner, "frontend", key)
	}
}

func (s *directListeners) listen(key netutil.Key) error {
	aliasErr := s.plane.options.Aliases.getError(key.Addr)
	listener, err := s.plane.relay.Load().Listen(key.Protocol, netip.AddrPortFrom(key.Addr, key.Port), s.resolve)
	switch {
	case err == nil:
		s.open[key] = listener
	case aliasErr != nil:
		return aliasErr
	case errors.Is(err, errNoSuchAddress):
		return errNotLocal
	}
	return err
}

func (s *directListeners) resolve(flow l4proxy.Flow) (l4proxy.Route, bool) {
	t := &s.plane.table
	f := t.find(netutil.Key{Addr: flow.Local.Addr(), Port: flow.Local.Port(), Protocol: flow.Protocol})
	if f == nil {
		return l4proxy.Route{}, false
	}
	source := t.classifySource(flow.Client.Addr().WithZone(""), flow.Local.Addr())
	return l4proxy.Route{Key: f.Key, Source: source, Destination: flow.Local}, true
}

func (s *directListeners) logFailure(f *model.Frontend, key netutil.Key, err error) {
	level := slog.LevelWarn
	if s.warningCount < maxWarnings {
		s.warningCount++
	} else {
		s.suppressedCount++
		level = slog.LevelDebug
	}
	slog.Log(context.Background(), level, "Cannot serve a frontend; will keep trying", "service", f.Owner, "frontend", key, "err", err)
}

func (s *directListeners) recordFailure(key netutil.Key, err error) {
	s.failed[key] = err
	if !errors.Is(err, errNotLocal) || s.plane.options.Aliases.isOwned(key.Addr) {
		s.retrying[key] = struct{}{}
		return
	}
	if s.waitingForAddr[key.Addr] == nil {
		s.waitingForAddr[key.Addr] = map[netutil.Key]struct{}{}
	}
	s.waitingForAddr[key.Addr][key] = struct{}{}
}

func (s *directListeners) clearFailure(key netutil.Key) {
	delete(s.failed, key)
	delete(s.retrying, key)
	delete(s.waitingForAddr[key.Addr], key)
	if len(s.waitingForAddr[key.Addr]) == 0 {
		delete(s.waitingForAddr, key.Addr)
	}
}

// retryFailed tries the failed sockets again, but not those whose address is still missing.
func (s *directListeners) retryFailed(ctx context.Context) {
	s.plane.options.Aliases.retryFailed(ctx)
	var keys []netutil.Key
	for key := range s.retrying {
		keys = append(keys, key)
	}
	if len(s.waitingForAddr) > 0 {
		for addr := range listLocalAddrs() {
			for key := range s.waitingForAddr[addr] {
				keys = append(keys, key)
			}
		}
	}
	for _, key := range keys {
		s.syncListener(key)
	}
	if s.retryDelay > 0 {
		s.scheduleRetry(2 * s.retryDelay)
	}
}

func (s *directListeners) scheduleRetry(delay time.Duration) {
	s.cancelRetry()
	s.retryDelay = 0
	if len(s.retrying) > 0 && delay <= maxRetryDelay && s.plane.options.RequestDriftCheck != nil {
		s.retryDelay, s.timer = delay, time.AfterFunc(delay, s.plane.options.RequestDriftCheck)
	}
}

func (s *directListeners) cancelRetry() {
	if s.timer != nil {
		s.timer.Stop()
	}
}
