//go:build linux

package migration

import (
	"errors"

	"sluice/internal/dataplane/hostfirewall"
	"sluice/internal/linux/nft"
	"sluice/internal/netutil"
)

func findNFTables() (tables []nft.Table, failures error) {
	var conn nft.Conn
	defer conn.Close()
	for family := range netutil.IPFamily(netutil.NumFamilies) {
		marker, exists, err := hostfirewall.ReadTableMarker(&conn, family)
		if exists && marker != hostfirewall.MarkerIntact {
			tables = append(tables, nft.TableOf(hostfirewall.KubeProxyTableName, family))
		}
		failures = errors.Join(failures, err)
	}
	return tables, failures
}

func (s kubeProxyState) deleteNFTables() error {
	var conn nft.Conn
	defer conn.Close()
	return conn.DeleteTables(s.nftables...)
}
