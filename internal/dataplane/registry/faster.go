package registry

import (
	"context"
	"fmt"
	"slices"

	"sluice/internal/config"
	"sluice/internal/dataplane"
)

// SuggestFasterMode returns advice if cfg names a mode that is slower than one this node could run, or "".
// It probes the kernel.
func (s *Selection) SuggestFasterMode(ctx context.Context, cfg *config.Config) string {
	if modes, _ := listAutoModes(); cfg.Mode == config.Auto || !slices.Contains(modes, s.Spec.fasterMode) {
		return ""
	}
	planes := Modes(cfg, func() {})
	i := findPlane(planes, s.Spec.fasterMode)
	if i < 0 {
		return ""
	}
	defer planes[i].Close()
	prerequisites := planes[i].CheckPrerequisites(ctx)
	for _, family := range s.Families {
		if dataplane.JoinUnmet(prerequisites, family) != nil {
			return ""
		}
	}
	return fmt.Sprintf("mode %s is slower than %s, which this node can run; SLUICE_PROXY_MODE=auto selects it", s.Mode, s.Spec.fasterMode)
}
