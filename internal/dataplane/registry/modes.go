// Package registry knows which data planes there are, and chooses what runs on this machine.
package registry

import (
	"context"
	"errors"
	"fmt"
	"runtime"
	"slices"

	"sluice/internal/config"
	"sluice/internal/dataplane"
	"sluice/internal/linux/rtnetlink"
	"sluice/internal/netutil"
)

// Plane is a data plane with its name for logs and metrics.
type Plane struct {
	dataplane.DataPlane
	Name string
	// Note is a limit that operators should know of.
	Note string
	// Relay is nil unless connections pass through the process.
	Relay Relay
	// Enabled is true for an auxiliary data plane that the configuration requires.
	Enabled bool
}

// Selection is what runs on this machine.
type Selection struct {
	Mode     config.Mode // never Auto
	Spec     ModeSpec
	Reason   string
	Families []netutil.IPFamily
	NoIPv6   error // why Families lacks IPv6, though the host has it

	Main        Plane
	Auxiliaries []Plane // they get the same plan, for what Main cannot give
	Inactive    []Plane // whatever they left is to be removed

	tableSuffix string
}

// All returns every data plane that this system has: the modes, then the auxiliary ones.
func All(cfg *config.Config) []Plane {
	return append(Modes(cfg, func() {}), newAuxiliaryPlanes(cfg, &modeSpecs[0], false)...)
}

// listCandidates returns the modes to try, in order, and why it omits any that would come first.
func listCandidates(cfg *config.Config) (modes []config.Mode, omitted error) {
	modes = []config.Mode{cfg.Mode}
	if cfg.Mode == config.Auto {
		modes, omitted = listAutoModes()
	}
	if cfg.ProxyName != "" {
		return filterCoexistingModes(modes, omitted)
	}
	return modes, omitted
}

func describeSelection(cfg *config.Config, modeErrors error) string {
	switch {
	case cfg.Mode != config.Auto:
		return "the settings name it"
	case modeErrors != nil:
		return fmt.Sprint("no mode is set, and ", modeErrors)
	}
	return "no mode is set, and it is the first choice"
}

// Select picks the mode. A named mode that cannot run is an error; there is no fall-back from it.
// The main data plane may call onDrift to request a drift check of all active data planes.
func Select(ctx context.Context, cfg *config.Config, onDrift func()) (*Selection, error) {
	candidates, modeErrors := listCandidates(cfg)
	planes := Modes(cfg, onDrift)
	for _, mode := range candidates {
		i := findPlane(planes, mode)
		if i < 0 {
			return nil, errors.Join(modeErrors, fmt.Errorf("mode %s does not exist on %s", mode, runtime.GOOS))
		}
		if relay := planes[i].Relay; relay != nil {
			relay.Init(ctx)
		}
		prerequisites := planes[i].CheckPrerequisites(ctx)
		if err := dataplane.JoinUnmet(prerequisites, netutil.IPv4); err != nil {
			modeErrors = errors.Join(modeErrors, fmt.Errorf("mode %s %w", mode, err))
			continue
		}
		selection := &Selection{Mode: mode, Spec: GetSpec(mode), Reason: describeSelection(cfg, modeErrors), Main: planes[i], tableSuffix: getTableSuffix(cfg)}
		selection.setFamilies(prerequisites)
		auxiliaries := newAuxiliaryPlanes(cfg, selection.getTranslatingMode(), selection.IsRelayed())
		selection.setOtherPlanes(selection.filterOtherPlanes(cfg, slices.Concat(planes[:i], planes[i+1:], auxiliaries)))
		return selection, nil
	}
	return nil, modeErrors
}

// findPlane returns the index of a mode's data plane, or -1.
func findPlane(planes []Plane, mode config.Mode) int {
	return slices.IndexFunc(planes, func(p Plane) bool { return p.Name == string(mode) })
}

// IsRelayed reports whether connections pass through the process.
func (s *Selection) IsRelayed() bool { return s.Main.Relay != nil }

// Inspector returns the main data plane's Inspector.
func (s *Selection) Inspector() dataplane.Inspector { return s.Main.GetFeatures().Inspector }

func (s *Selection) setFamilies(prerequisites []dataplane.Prerequisite) {
	s.Families = []netutil.IPFamily{netutil.IPv4}
	if !rtnetlink.HasIPv6() {
		return
	}
	s.NoIPv6 = dataplane.JoinUnmet(prerequisites, netutil.IPv6)
	if s.NoIPv6 == nil {
		s.Families = append(s.Families, netutil.IPv6)
	}
}

func (s *Selection) setOtherPlanes(planes []Plane) {
	for _, p := range planes {
		if p.Enabled {
			s.Auxiliaries = append(s.Auxiliaries, p)
		} else if p.Name != string(s.Spec.includes) {
			s.Inactive = append(s.Inactive, p)
		}
	}
}

// ReplaceDataPlanes leaves the selection with main alone. It must precede the first sync.
func (s *Selection) ReplaceDataPlanes(main dataplane.DataPlane) {
	s.Main, s.Auxiliaries, s.Inactive = Plane{Name: s.Main.Name, DataPlane: main}, nil, nil
}

// ActivePlanes returns the main data plane and the auxiliary ones.
func (s *Selection) ActivePlanes() []Plane { return append([]Plane{s.Main}, s.Auxiliaries...) }

// NeedsDrain reports whether DrainAndCleanup may have to wait for connections.
func (p Plane) NeedsDrain() bool { return p.GetFeatures().Drainer != nil }

// DrainAndCleanup is Remove for a node on which another mode serves. It may last as long as connections do.
func DrainAndCleanup(ctx context.Context, p Plane) error {
	if drainer := p.GetFeatures().Drainer; drainer != nil {
		if err := drainer.Drain(ctx); err != nil {
			return errors.Join(fmt.Errorf("draining %s: %w", p.Name, err), p.Close())
		}
	}
	return Remove(ctx, []Plane{p})
}

// Remove deletes whatever the data planes left in the kernel.
func Remove(ctx context.Context, planes []Plane) error {
	var failures error
	for _, p := range planes {
		if err := errors.Join(p.Remove(ctx), p.Close()); err != nil {
			failures = errors.Join(failures, fmt.Errorf("removing the state of %s: %w", p.Name, err))
		}
	}
	return failures
}
