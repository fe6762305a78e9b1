package registry

import (
	"context"
	"slices"
	"time"

	"sluice/internal/config"
	"sluice/internal/dataplane/userspace"
	"sluice/internal/dataplane/userspace/l4proxy"
	"sluice/internal/netutil"
)

// relayDrainTimeout is well within a pod's default termination grace period of 30 s.
const relayDrainTimeout = 10 * time.Second

// Relay is the part of a data plane that carries connections through the process.
type Relay interface {
	// Init selects the kernel mode, if any, that redirects traffic to the relay. It precedes the other methods.
	Init(ctx context.Context)
	// Redirector returns the name of that mode, or "".
	Redirector() string
	// Observe sets the relay's hooks, before the first sync.
	Observe(tracer l4proxy.Tracer, onDial func(l4proxy.Dial))
	// Stats returns the relay's counters. Any goroutine may call it.
	Stats() l4proxy.Stats
}

// Modes returns a data plane for each mode.
func Modes(cfg *config.Config, onDrift func()) []Plane {
	kernel := newKernelPlanes(cfg, onDrift)
	return append(kernel, newUserspacePlane(cfg, onDrift, kernel))
}

// newUserspacePlane has its traffic redirected by the mode that would run if none were set.
func newUserspacePlane(cfg *config.Config, onDrift func(), kernel []Plane) Plane {
	options := userspace.Options{
		Relay:        l4proxy.Options{SessionIdleTimeout: cfg.Userspace.UDPIdleTimeout},
		DrainTimeout: relayDrainTimeout, Localhost: cfg.LocalhostNodePorts[netutil.IPv4], RequestDriftCheck: onDrift,
		FirstPort: cfg.Userspace.Ports.First, LastPort: cfg.Userspace.Ports.Last,
	}
	if Unprivileged(cfg) {
		kernel = nil
	} else {
		options.Aliases = userspace.SystemAliases()
	}
	redirectors, _ := listAutoModes()
	for _, mode := range redirectors {
		if i := findPlane(kernel, mode); i >= 0 {
			options.Redirectors = append(options.Redirectors, userspace.Redirector{DataPlane: kernel[i].DataPlane, Name: kernel[i].Name})
		}
	}
	relay := userspace.New(options)
	return Plane{
		Name: string(config.Userspace), DataPlane: relay, Relay: relay,
		Note: "connections are relayed, so they end with the process, and reach backends from the node's address, which NetworkPolicy trusts",
	}
}

// getTranslatingMode returns the mode whose rules match Service packets, or nil if the relay only listens.
func (s *Selection) getTranslatingMode() *ModeSpec {
	switch {
	case s.Main.Relay == nil:
		return &s.Spec
	case s.Main.Relay.Redirector() == "":
		return nil
	}
	return new(GetSpec(config.Mode(s.Main.Relay.Redirector())))
}

// filterOtherPlanes returns those of the planes that the chosen mode runs beside, or removes.
func (s *Selection) filterOtherPlanes(cfg *config.Config, planes []Plane) []Plane {
	switch {
	case s.Main.Relay == nil:
		return planes
	case Unprivileged(cfg):
		return nil
	}
	return slices.DeleteFunc(planes, func(p Plane) bool { return p.Name == s.Main.Relay.Redirector() })
}
