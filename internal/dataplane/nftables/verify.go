//go:build linux

package nftables

import (
	"context"

	"sluice/internal/linux/nft"
	"sluice/internal/model"
	"sluice/internal/netutil"
)

// Verify compares each table with the transaction that would build it from nothing.
func (d *DataPlane) Verify(_ context.Context, p *model.Plan) (differences []string, err error) {
	var expected [netutil.NumFamilies]nft.Tx
	for _, t := range p.Frontends {
		d.addFrontendElements(&expected[t.New.Family()], t.New)
	}
	for _, addr := range p.ClusterIPs.Added {
		d.addClusterIP(&expected[netutil.GetIPFamily(addr)], addr)
	}
	for _, addr := range p.NodePortAddrs.Added {
		d.addNodePortAddr(&expected[netutil.GetIPFamily(addr)], addr)
	}
	for _, family := range p.Families {
		r, tx := d.rulesets[family], &expected[family]
		r.addSharedObjects(tx)
		found, err := d.conn.CompareTable(r.table, tx)
		if err != nil {
			return nil, err
		}
		differences = append(differences, found...)
	}
	return differences, nil
}

// VerifyFrontend looks up the frontend's elements, its template's chains and the chains that lead there.
func (d *DataPlane) VerifyFrontend(_ context.Context, f *model.Frontend) ([]string, error) {
	var tx nft.Tx
	r := d.getRuleset(f.Addr)
	r.addBaseObjects(&tx)
	r.templates.addExisting(&tx, newTemplate(getFrontendClass(f), f.ForwardingRule))
	if f.AffinityTimeout != 0 {
		r.timeouts.addExisting(&tx, getAffinityTimeout(f.ForwardingRule))
	}
	if isShared(f) {
		r.addGroupElements(&tx, r.groups.find(f.ForwardingRule))
	}
	d.addFrontendElements(&tx, f)
	return d.conn.ComparePart(r.table, &tx)
}

func (d *DataPlane) addFrontendElements(tx *nft.Tx, f *model.Frontend) {
	r, w := d.getRuleset(f.Addr), elementWriter{tx: tx, key: appendRuleKey(d.keyBuffer[:0], f.Key)}
	if f.IsRange() {
		tx.AddElement(r.ranges.frontends, newIntervalElement(f.Key))
	}
	if class := getFrontendClass(f); class != sharedClass {
		r.writeRuleElements(w, class, ruleElements{}, r.getRuleElements(class, f.ForwardingRule))
		return
	}
	w.writeID(r.shared.frontends, 0, r.groups.find(f.ForwardingRule).id, f.Owner.String())
}

func (r *ruleset) addGroupElements(tx *nft.Tx, g *group) {
	r.writeRuleElements(elementWriter{tx: tx, key: nft.Number(g.id)}, sharedClass, ruleElements{}, r.getRuleElements(sharedClass, g.rule))
}

// addSharedObjects adds all that is not stored under a frontend's own key.
func (r *ruleset) addSharedObjects(tx *nft.Tx) {
	r.addBaseObjects(tx)
	for template := range r.templates.entries {
		r.templates.addExisting(tx, template)
	}
	for timeout := range r.timeouts.entries {
		r.timeouts.addExisting(tx, timeout)
	}
	for _, groups := range r.groups.byRuleID {
		for _, g := range groups {
			r.addGroupElements(tx, g)
		}
	}
}

// addBaseObjects adds all that does not depend on a frontend.
func (r *ruleset) addBaseObjects(tx *nft.Tx) {
	r.addFixedObjects(tx)
	r.writeUnassignedChain(tx)
	r.addHooks(tx)
}
