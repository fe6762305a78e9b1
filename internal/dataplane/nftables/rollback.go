//go:build linux

package nftables

import (
	"errors"
	"syscall"
	"time"

	"sluice/internal/linux/nft"
	"sluice/internal/netutil"
)

// flagKey is the one key of a set that stands for a boolean.
var flagKey = nft.Tuple{nft.IPFamily}

// rollbackFlags record what packets have shown of a returning kube-proxy, so that the rules
// stop with no agent running. Package hostfirewall writes the markers that report it through
// the marks of a pending packet:
//
//	service mark cleared:  kube-proxy has synced
//	masquerade mark set:   kube-proxy's nftables mode has started, and may not have synced
//	unchanged:             no kube-proxy, or no markers
type rollbackFlags struct {
	superseded *nft.Set // the rules decide no connection
	starting   *nft.Set // the first frontend that another program translates sets superseded
	suspended  *nft.Set // no packet sets superseded
}

func newRollbackFlags(table nft.Table) rollbackFlags {
	newFlag := func(name string) *nft.Set {
		return &nft.Set{Table: table, Name: name, Key: flagKey, DynamicSize: 1, NoTimeout: true}
	}
	return rollbackFlags{
		superseded: newFlag("superseded"), starting: newFlag("kube-proxy-starting"),
		suspended: &nft.Set{Table: table, Name: "rollback-suspended", Key: flagKey, DynamicSize: 2}, // a flushed element counts until its commit
	}
}

func (f rollbackFlags) listSets() []*nft.Set {
	return []*nft.Set{f.superseded, f.starting, f.suspended}
}

func (r *ruleset) returnIfSuperseded() nft.Rule {
	return nft.All(r.rollback.superseded.Lookup(flagKey), nft.Return())
}

// buildMarkerRules read the markers' answer from a pending packet that Sluice is about to translate.
func (r *ruleset) buildMarkerRules() []nft.Rule {
	return []nft.Rule{
		nft.All(nft.Mark.HasExactly(r.serviceMark, 0), nft.Return()),
		nft.All(nft.Mark.Has(r.masqueradeMark), r.rollback.starting.DynsetAdd(flagKey)),
		nft.All(clearScratch, nft.Mark.ClearBits(r.serviceMark|r.masqueradeMark)),
	}
}

// buildBypassedRules are for a packet that is still pending after the NAT chains: the
// markers have stopped it, or another program has translated it first.
func (r *ruleset) buildBypassedRules() []nft.Rule {
	supersede := nft.All(r.rollback.suspended.LookupInverted(flagKey), r.rollback.superseded.DynsetAdd(flagKey))
	return []nft.Rule{
		nft.All(nft.Mark.HasExactly(r.serviceMark, 0), supersede),
		nft.All(r.rollback.starting.Lookup(flagKey), supersede),
		nft.Mark.ClearBits(r.serviceMark),
		r.restorePriority(),
	}
}

// maxSuspension ends a suspension if its process is killed.
const maxSuspension = time.Minute

// WithoutRollbackFlags calls writeMarkers while the flags of a table are clear and no packet can set them.
// The markers report an earlier kube-proxy up to the commit that replaces its rules, and from then on the table must serve.
func WithoutRollbackFlags(tableName string, writeMarkers func() error) error {
	var conn nft.Conn
	defer conn.Close()
	resetFlags := func(suspend bool) (failures error) {
		for family := range netutil.IPFamily(netutil.NumFamilies) {
			table := nft.TableOf(tableName, family)
			if exists, err := conn.HasTable(table); !exists {
				failures = errors.Join(failures, err)
				continue
			}
			var tx nft.Tx
			flags := newRollbackFlags(table)
			for _, flag := range flags.listSets() {
				tx.FlushSet(flag)
			}
			if suspend {
				tx.AddElement(flags.suspended, nft.Element{Key: []byte{byte(table.Family)}, Timeout: maxSuspension})
			}
			if err := conn.Commit(&tx); !errors.Is(err, syscall.ENOENT) { // a table of an earlier release has no flags
				failures = errors.Join(failures, err)
			}
		}
		return failures
	}
	return errors.Join(resetFlags(true), writeMarkers(), resetFlags(false))
}

// clear commits nothing unless superseded or starting is set.
func (f rollbackFlags) clear(conn *nft.Conn) error {
	var tx nft.Tx
	for _, flag := range []*nft.Set{f.superseded, f.starting} {
		if err := conn.Entries(flag, func(nft.Entry) { tx.FlushSet(flag) }); err != nil {
			return err
		}
	}
	return conn.Commit(&tx)
}
