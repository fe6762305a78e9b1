package registry

import (
	"regexp"
	"slices"

	"sluice/internal/config"
	"sluice/internal/linux/nft"
)

// namedTable matches the tables of every process with a ProxyName. Its group is getTableSuffix's result.
var namedTable = regexp.MustCompile(`^sluice(?:-localhost|-failover)?(/.+)$`)

// RemoveNamedProxies deletes the tables of cfg.ProxyName, or of every name if that is empty.
func RemoveNamedProxies(cfg *config.Config) error {
	if Unprivileged(cfg) {
		return nil
	}
	var conn nft.Conn
	defer conn.Close()
	tables, err := conn.ListTables()
	if err != nil {
		return err
	}
	return conn.DeleteTables(slices.DeleteFunc(tables, func(table nft.Table) bool {
		match := namedTable.FindStringSubmatch(table.Name)
		return match == nil || cfg.ProxyName != "" && match[1] != getTableSuffix(cfg)
	})...)
}
