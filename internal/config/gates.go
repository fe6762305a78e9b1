package config

import (
	_ "embed"
	"log/slog"
	"maps"
	"slices"
	"strings"
)

// The feature gates of kube-proxy that have an effect in Sluice.
const (
	externalIPsGate        = "AllowServiceExternalIPs"
	localhostNodePortsGate = "KubeProxyNFTablesLocalhostNodePorts"
	allAlphaGate           = "AllAlpha" // the default of localhostNodePortsGate
)

// knownGates names the feature gates of kube-proxy, one a line.
//
//go:embed gates.txt
var knownGates string

func (l *loader) isGateEnabled(gate string, defaultValue bool) bool {
	if enabled, isSet := l.FeatureGates[gate]; isSet {
		return enabled
	}
	return defaultValue
}

// checkGates adds a notice for each gate that is unknown or has no effect.
func (l *loader) checkGates() {
	for _, gate := range slices.Sorted(maps.Keys(l.FeatureGates)) {
		switch {
		case gate == externalIPsGate || gate == localhostNodePortsGate || gate == allAlphaGate:
		case slices.Contains(strings.Fields(knownGates), gate):
			l.addNotice(slog.LevelInfo, NoEffect, "featureGates."+gate)
		default:
			l.addNotice(slog.LevelWarn, "Ignoring an unknown feature gate", "featureGates."+gate)
		}
	}
}
