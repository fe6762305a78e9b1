//go:build linux

package ipvs

import (
	"log/slog"
	"math"
	"net/netip"
	"slices"

	"github.com/cloudflare/ipvs"
	"github.com/cloudflare/ipvs/netmask"

	"sluice/internal/linux/lvs"
	"sluice/internal/model"
	"sluice/internal/netutil"
)

const (
	// maxWeightError is the relative error that a weight may get so that all weights are small.
	maxWeightError = 0.02
	maxWeight      = math.MaxUint16
	// The scheduler mh keeps 6 bits of a weight. It fills its 4,093 slots in rounds
	// of the total weight, so that total must be small for the last, partial round not to matter.
	maxMaglevWeight, maxMaglevTotalWeight = 63, 512
)

// selectScheduler returns the scheduler for the virtual servers of f.
func (d *DataPlane) selectScheduler(f *model.Frontend) string {
	scheduler := d.options.Scheduler
	switch {
	case f.Algorithm == model.ConsistentHash:
		scheduler = "mh"
	case f.Algorithm == model.LeastConnections:
		scheduler = "wlc"
	// A range's server has the weighted variant from the start, since its replacement would lose session affinity.
	case f.IsRange() || f.Actions[model.FromNode].Backends.IsWeighted() || f.Actions[model.FromOutside].Backends.IsWeighted():
		scheduler = getWeightedVariant(scheduler)
	}
	if scheduler != d.options.Scheduler && !d.hasScheduler(scheduler) {
		return d.options.Scheduler
	}
	return scheduler
}

// getWeightedVariant returns the most similar scheduler that shares connections in proportion to weights at any load.
func getWeightedVariant(scheduler string) string {
	switch scheduler {
	case "lc", "wlc", "sed", "nq":
		return "wlc"
	case "sh", "mh":
		return "mh"
	}
	return "wrr"
}

// hasScheduler probes once for each full sync, so that a missing module does not fail the syncs of other Services.
func (d *DataPlane) hasScheduler(scheduler string) bool {
	isAvailable, isProbed := d.actual.schedulers[scheduler]
	if !isProbed {
		err := d.probeServer(d.desired.families[0], scheduler)
		if isAvailable = err == nil; !isAvailable {
			slog.Warn("An IPVS scheduler that a Service annotation requires is unavailable; using ipvs.scheduler", "module", "ip_vs_"+scheduler, "err", err)
		}
		d.actual.schedulers[scheduler] = isAvailable
	}
	return isAvailable
}

func (d *DataPlane) buildServerConfig(key netutil.Key, f *model.Frontend) ipvs.Service {
	config, bits := lvs.Server(key), key.Addr.BitLen()
	config.Scheduler, config.Netmask = d.selectScheduler(f), netmask.MaskFrom(bits, bits)
	if f.AffinityTimeout > 0 || f.IsRange() { // a server for all ports must be persistent
		config.Flags, config.Timeout = ipvs.ServicePersistent, max(1, toSeconds(f.AffinityTimeout))
	}
	// Without the fall-back, the hashing schedulers refuse the clients that hash to a backend of weight 0.
	const fallBack, hashPort = ipvs.ServiceSchedulerOpt1, ipvs.ServiceSchedulerOpt2
	if config.Scheduler == "sh" || config.Scheduler == "mh" {
		config.Flags |= fallBack
	}
	hashesPort := d.options.Scheduler == "mh"
	if f.Algorithm == model.ConsistentHash {
		// With persistence, the port of a client's first connection would decide, and that differs between nodes.
		hashesPort = f.HashKey == model.HashFlow && !f.IsRange()
	}
	if config.Scheduler == "mh" && hashesPort {
		config.Flags |= hashPort
	}
	return config
}

// reduceWeights returns backends with small weights in nearly the same proportions. wrr sends the
// difference between two weights to the heavier backend in one run, so with 950 and 53 the
// lighter one would get nothing for 897 connections. The result does not depend on the order of backends.
func reduceWeights(backends model.BackendSet, scheduler string) model.BackendSet {
	if !backends.IsWeighted() {
		return backends
	}
	lightest, heaviest := math.Inf(1), 0.0
	for _, backend := range backends {
		lightest, heaviest = min(lightest, float64(backend.Weight)), max(heaviest, float64(backend.Weight))
	}
	unit := lightest
	for divisor := 2.0; !isNearMultiple(backends, unit); divisor++ { // ends at 0.5/maxWeightError
		unit = lightest / divisor
	}
	unit = max(unit, heaviest/maxWeight)
	if scheduler == "mh" {
		// A set that is too large for the total keeps the proportions of its lightest backends.
		unit = max(unit, heaviest/maxMaglevWeight, min(lightest, float64(backends.SumWeights())/maxMaglevTotalWeight))
	}
	reduced := slices.Clone(backends)
	for i, backend := range reduced {
		reduced[i].Weight = max(1, uint32(math.Round(float64(backend.Weight)/unit)))
	}
	return reduced
}

func isNearMultiple(backends model.BackendSet, unit float64) bool {
	return !slices.ContainsFunc(backends, func(backend model.Backend) bool {
		exact := float64(backend.Weight) / unit
		return math.Abs(math.Round(exact)-exact) > maxWeightError*exact
	})
}

// normalizeBackends prepares backends for a dedicated server, and returns that server's port. The table of mh depends on the order
// of real servers and on their ports. So they are sorted, and if they have a common port it becomes the server's and theirs is 0, which keeps it.
func normalizeBackends(backends model.BackendSet) (normalized model.BackendSet, port uint16) {
	normalized = slices.Clone(backends)
	slices.SortFunc(normalized, func(a, b model.Backend) int { return a.Compare(b.AddrPort) })
	port = normalized[0].Port()
	if !slices.ContainsFunc(normalized, func(backend model.Backend) bool { return backend.Port() != port }) {
		for i, backend := range normalized {
			normalized[i].AddrPort = netip.AddrPortFrom(backend.Addr(), 0)
		}
	}
	return normalized, port
}
