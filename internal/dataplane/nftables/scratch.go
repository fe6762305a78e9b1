//go:build linux

package nftables

import (
	"math"
	"time"

	"sluice/internal/linux/nft"
)

// A rule cannot use one lookup's result as the key of the next, so that passes through
// the packet's priority; the packet's and the connection's marks belong to the CNI plugin.
// The priority is saved before the NAT chains run, and restored directly after them.
var (
	scratch      = nft.Priority
	scratchKey   = nft.Tuple{scratch}
	clearScratch = scratch.Set(nft.Constant(nft.Number(0)))

	// pending is in scratch while a packet for a forwarding frontend has not reached the dnat chain.
	// No ID and no hash of a backend has this value.
	pending      = nft.Number(math.MaxUint32)
	matchPending = scratch.Is(pending)
)

// Only priorities other than 0 are saved, and the kernel collects expired elements each second.
const (
	maxSavedPriorities   = 1 << 17
	savedPriorityTimeout = 100 * time.Millisecond
)

func (r *ruleset) savePriority() nft.Rule {
	return nft.All(scratch.IsNot(nft.Number(0)), r.savedPriorities.DynsetUpdateValue(r.savedPriorities.Key, scratch, savedPriorityTimeout))
}

func (r *ruleset) restorePriority() nft.Rule {
	return nft.All(clearScratch, scratch.SetFrom(r.savedPriorities, r.savedPriorities.Key))
}
