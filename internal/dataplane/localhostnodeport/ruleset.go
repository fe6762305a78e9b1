//go:build linux

package localhostnodeport

import (
	"net/netip"

	"golang.org/x/sys/unix"

	"sluice/internal/linux/kernel"
	"sluice/internal/linux/nft"
	"sluice/internal/model"
	"sluice/internal/netutil"
)

// The kernel looks a route up again inside the output hook's NAT step, at priority -100,
// and for a reply between the prerouting and input hooks.
const (
	priorityBeforeNAT = -101
	priorityAfterNAT  = -98 // and after the nftables data plane has recorded affinity for the substitute address
	priorityFirst     = -300
)

const directionOriginal, directionReply = 0, 1

// ruleset is one family's table.
type ruleset struct {
	table          nft.Table
	loopback       netip.Prefix
	masqueradeMark uint32
	// substitute replaces the source during NAT. It is an address of the node, so the data plane still sees the node as the client.
	substitute  netip.Addr
	nodePorts   *nft.Set // those that forward; a rejection must quote the real source
	connections *nft.Set
}

func newRuleset(family netutil.IPFamily, options Options) *ruleset {
	table := options.getTable(family)
	return &ruleset{
		table: table, loopback: family.Loopback(), masqueradeMark: 1 << options.MasqueradeBit,
		nodePorts:   &nft.Set{Table: table, Name: "nodeports", Key: nft.Tuple{nft.Protocol, nft.DestPort}},
		connections: &nft.Set{Table: table, Name: "connections", Key: nft.Tuple{nft.IPFamily}, DynamicSize: 1, NoTimeout: true},
	}
}

func (r *ruleset) chain(name string) nft.Chain { return nft.Chain{Table: r.table, Name: name} }

func (r *ruleset) substituteChain() nft.Chain { return r.chain("substitute-source") }

// addObjects adds all but the NodePorts. Every packet meets the base chains, so each has one rule whose first test rarely matches.
func (r *ruleset) addObjects(tx *nft.Tx) {
	family, hide, restore := r.table.Family, r.chain("hide-source"), r.chain("restore-source")
	fromLoopback := family.OriginalSource().Within(r.loopback)
	isOriginal, isReply := nft.Direction.Is([]byte{directionOriginal}), nft.Direction.Is([]byte{directionReply})
	isFirstPacket := nft.Status.HasExactly(kernel.StatusConfirmed, 0)
	substitute := r.substituteChain().Goto().Rule()

	tx.AddSet(r.nodePorts)
	tx.AddSet(r.connections)
	tx.AddChain(r.substituteChain(), r.buildSubstituteRules()...)
	tx.AddChain(hide,
		nft.All(nft.Status.Has(kernel.StatusDNAT), substitute),
		nft.All(isFirstPacket, r.nodePorts.Lookup(r.nodePorts.Key), r.connections.DynsetCount(r.connections.Key), substitute))
	tx.AddChain(restore,
		// The substitute may be in the pod range, where the data plane would not masquerade it.
		nft.All(isFirstPacket, nft.DestType.IsNot(nft.Number(unix.RTN_LOCAL)), nft.Mark.SetBits(r.masqueradeMark)),
		family.Source().Set(family.OriginalSource()))

	tx.AddFilterChain(r.chain("request-before-nat"), nft.Output, priorityBeforeNAT,
		nft.All(family.Dest().Within(r.loopback), fromLoopback, isOriginal, hide.Goto().Rule()))
	tx.AddFilterChain(r.chain("request-after-nat"), nft.Output, priorityAfterNAT,
		nft.All(fromLoopback, isOriginal, family.Source().Outside(r.loopback), restore.Goto().Rule()))
	tx.AddFilterChain(r.chain("reply-before-routing"), nft.Prerouting, priorityAfterNAT,
		nft.All(family.Dest().Within(r.loopback), isReply, nft.Status.Has(kernel.StatusSNAT), family.Dest().Set(family.ReplyDest())))
	tx.AddFilterChain(r.chain("reply-after-routing"), nft.Input, priorityFirst,
		nft.All(fromLoopback, isReply, family.Dest().Outside(r.loopback), family.Dest().Set(family.OriginalSource())))
}

func (r *ruleset) buildSubstituteRules() []nft.Rule {
	if !r.substitute.IsValid() {
		return nil
	}
	return []nft.Rule{r.table.Family.Source().Set(nft.Constant(r.substitute.AsSlice()))}
}

func (r *ruleset) setSubstitute(tx *nft.Tx, addr netip.Addr) {
	if addr != r.substitute {
		r.substitute = addr
		tx.FlushChain(r.substituteChain())
		tx.AddRules(r.substituteChain(), r.buildSubstituteRules()...)
	}
}

func (r *ruleset) writeNodePort(tx *nft.Tx, t model.FrontendChange) {
	forwards := func(f *model.Frontend) bool { return f != nil && f.Actions[model.FromNode].Verdict == model.Forward }
	key := nft.AppendPort([]byte{byte(t.Key().Protocol), 0, 0, 0}, t.Key().Port)
	switch before, after := forwards(t.Old), forwards(t.New); {
	case before && !after:
		tx.DeleteElement(r.nodePorts, key)
	case after && !before:
		tx.AddElement(r.nodePorts, nft.Element{Key: key})
	}
}
