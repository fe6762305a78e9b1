//go:build linux

package nftables

import (
	"math"
	"slices"

	"sluice/internal/linux/kernel"
	"sluice/internal/linux/nft"
)

// A data plane with Options.Lease runs beside the node's own proxy. It cannot have iptables' nat table skip
// its packets, so it translates before that table, but only while the agent renews a lease. Afterwards only
// the refuse chain translates, and the other proxy wins at any frontend that has since become its own.
//
// The other proxy may be Sluice. A pending packet is that one's, and so are the service mark and the rollback flags.
const (
	priorityLeasedTranslate = -101
	priorityLeasedRefuse    = math.MaxInt32 - 1 // before the other Sluice drops the address as unassigned
)

// maxLeaseElements leaves room for the flushed and expired elements that the kernel has not freed yet.
const maxLeaseElements = 8

// writeCoexistingRules is writeLookupRules for a ruleset with a lease. It drops no unassigned address.
func (r *ruleset) writeCoexistingRules(h dnatHook, write func(nft.Chain, ...nft.Rule)) {
	skipPending := nft.All(matchPending, nft.Return())
	first := []nft.Rule{skipPending, r.savePriority()}
	if h.hook == nft.Output {
		// While kube-proxy's IPVS mode also has the Service, the node connects from the ClusterIP, to which no backend can reply.
		first = append(first, nft.All(r.clusterIPs.Lookup(r.clusterIPs.Key), nft.DestType.Is(localType), nft.Mark.SetBits(r.masqueradeMark)))
	}
	write(r.hookChain("dnat", h), slices.Concat(
		first, []nft.Rule{nft.All(r.lease.LookupInverted(flagKey), nft.Return())}, r.buildLookupRules(h, chainForward, false))...)
	write(r.hookChain("refuse", h), slices.Concat(
		[]nft.Rule{skipPending}, r.buildLookupRules(h, chainRetryOrDrop, true), []nft.Rule{r.rejectOtherPorts()})...)
	write(r.hookChain("post-dnat", h), append([]nft.Rule{
		nft.All(nft.Status.Has(kernel.StatusConfirmed), nft.Return()),
		skipPending,
		nft.All(nft.Status.HasExactly(kernel.StatusDNAT, 0), nft.Return()),
	}, r.buildOriginalLookupRules(h)...)...)
}

// renewLeases adds nothing to tx unless the data plane has Options.Lease.
func (d *DataPlane) renewLeases(tx *nft.Tx) {
	for _, r := range d.rulesets {
		if r.lease != nil {
			tx.FlushSet(r.lease)
			tx.AddElement(r.lease, nft.Element{Key: []byte{byte(r.table.Family)}, Timeout: d.options.Lease})
		}
	}
}
