//go:build linux

package hostfirewall

import (
	"errors"
	"fmt"
	"log/slog"
	"slices"

	"sluice/internal/dataplane"
	"sluice/internal/linux/nft"
	"sluice/internal/netutil"
)

// KubeProxyTableName is the table of kube-proxy's nftables mode. Sluice keeps a marker in its place:
// Calico's Felix changes its data plane when the table has no chain, and kube-proxy's first sync flushes the marker.
const KubeProxyTableName = "kube-proxy"

const (
	// flushedChain is one that kube-proxy fills only with drops, which it applies before DNAT anyway.
	flushedChain = "firewall-check"
	// markerPriority is directly after the nftables data plane has set the service mark.
	markerPriority = -198
)

var markerChains = map[nft.Hook]string{nft.Prerouting: "sluice-marker-prerouting", nft.Output: "sluice-marker-output"}

// addTableMarker adds rules that clear the service mark once kube-proxy has synced.
func (fw *firewall) addTableMarker(tx *nft.Tx, table nft.Table) {
	mark, flushed := dataplane.GetServiceMark(fw.MasqueradeBit), nft.Chain{Table: table, Name: flushedChain}
	tx.AddChain(flushed, nft.Accept())
	for hook, name := range markerChains {
		tx.AddNATChain(nft.Chain{Table: table, Name: name}, hook, markerPriority,
			nft.All(nft.Mark.Has(mark), flushed.Jump().Rule()),
			nft.All(nft.Mark.Has(mark), nft.Mark.ClearBits(mark)))
	}
}

// writeTableMarkers replaces each table in one transaction, so Felix never sees it without a chain.
func (fw *firewall) writeTableMarkers(families []netutil.IPFamily) error {
	fw.markedTables = nil
	var tx nft.Tx
	var replaced []nft.Table
	for family := range netutil.IPFamily(netutil.NumFamilies) {
		table := nft.TableOf(KubeProxyTableName, family)
		state, exists, err := ReadTableMarker(&fw.conn, family)
		if err != nil {
			return err
		}
		if exists && state != MarkerIntact {
			replaced = append(replaced, table)
		}
		if exists || fw.CreateKubeProxyTable && slices.Contains(families, family) {
			tx.ResetTable(table)
			fw.addTableMarker(&tx, table)
			fw.markedTables = append(fw.markedTables, table)
		}
	}
	err := fw.conn.Commit(&tx)
	if err == nil && len(replaced) > 0 {
		slog.Info("Removed what kube-proxy left", "tables", replaced)
	}
	return err
}

func (fw *firewall) checkTableMarkers() error {
	for family := range netutil.IPFamily(netutil.NumFamilies) {
		table := nft.TableOf(KubeProxyTableName, family)
		if slices.Contains(fw.markedTables, table) {
			var tx nft.Tx
			fw.addTableMarker(&tx, table)
			if err := fw.conn.CheckPart(table, &tx); err != nil {
				return err
			}
		} else if exists, err := fw.conn.HasTable(table); exists || err != nil {
			return errors.Join(fmt.Errorf("nftables table %s has appeared", table), err)
		}
	}
	return nil
}

// ReadTableMarker returns the state of kube-proxy's table in a family, and whether the table exists.
func ReadTableMarker(conn *nft.Conn, family netutil.IPFamily) (state MarkerState, exists bool, err error) {
	table := nft.TableOf(KubeProxyTableName, family)
	exists, err = conn.HasTable(table)
	if !exists {
		return NoMarker, false, err
	}
	hasMarker, markerErr := conn.HasChain(nft.Chain{Table: table, Name: markerChains[nft.Prerouting]})
	hasKubeProxy, kubeProxyErr := conn.HasChain(nft.Chain{Table: table, Name: "nat-prerouting"})
	switch {
	case hasMarker && hasKubeProxy:
		state = MarkerOverwritten
	case hasMarker:
		state = MarkerIntact
	}
	return state, true, errors.Join(markerErr, kubeProxyErr)
}

// removeTableMarkers leaves a table that kube-proxy has taken back.
func (fw *firewall) removeTableMarkers() error {
	var tx nft.Tx
	for family := range netutil.IPFamily(netutil.NumFamilies) {
		table := nft.TableOf(KubeProxyTableName, family)
		switch state, _, err := ReadTableMarker(&fw.conn, family); {
		case err != nil:
			return err
		case state == MarkerIntact:
			tx.DeleteTable(table)
		case state == MarkerOverwritten:
			for _, name := range markerChains {
				tx.DeleteChains(nft.Chain{Table: table, Name: name})
			}
		}
	}
	return fw.conn.Commit(&tx)
}
