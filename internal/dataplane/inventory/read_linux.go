package inventory

import (
	"errors"
	"fmt"
	"strings"

	"golang.org/x/sys/unix"

	"sluice/internal/dataplane/ebpf/attach"
	"sluice/internal/linux/ipset"
	"sluice/internal/linux/lvs"
	"sluice/internal/linux/nfnetlink"
	"sluice/internal/linux/rtnetlink"
	"sluice/internal/linux/xtables"
)

// The names of Sluice's objects begin with these.
const tablePrefix, chainAndSetPrefix = "sluice", "SLUICE-"

// Read changes nothing. It counts all IPVS virtual servers, whoever created them. After an error the counts may be too low.
func Read() (Inventory, error) {
	i := Inventory{}
	return i, errors.Join(i.addTables(), i.addChains(), i.addSets(), i.addIPVS(), i.addPrograms())
}

func (i Inventory) add(k kind, count int) {
	if count > 0 {
		i[k] += count
	}
}

func (i Inventory) addTables() error {
	var conn nfnetlink.Conn
	defer conn.Close()
	err := conn.Dump(nfnetlink.Message{Subsystem: unix.NFNL_SUBSYS_NFTABLES, Command: unix.NFT_MSG_GETTABLE}, func(table nfnetlink.Message) {
		if name := table.Attrs.Get(unix.NFTA_TABLE_NAME).AsText(); strings.HasPrefix(name, tablePrefix) {
			i.add(kind{"nftables table", "named " + name}, 1)
		}
	})
	if errors.Is(err, unix.EINVAL) || errors.Is(err, unix.EOPNOTSUPP) { // the kernel has no nftables
		return nil
	}
	return err
}

func (i Inventory) addChains() error {
	return xtables.ForEachTool(func(tool xtables.Tool) error {
		for _, table := range []xtables.Table{xtables.NAT, xtables.Filter} {
			if exists, err := tool.HasTable(table); err != nil {
				return err
			} else if !exists { // reading a legacy table would create it
				continue
			}
			names, err := tool.Names(table, func(chain string) bool { return strings.HasPrefix(chain, chainAndSetPrefix) })
			if err != nil {
				return err
			}
			i.add(kind{"chain", fmt.Sprintf("in the %s table of %s", table, tool)}, len(names))
		}
		return nil
	})
}

func (i Inventory) addSets() error {
	var conn ipset.Conn
	defer conn.Close()
	names, err := conn.Names()
	for _, name := range names {
		if strings.HasPrefix(name, chainAndSetPrefix) {
			i.add(kind{noun: "ipset"}, 1)
		}
	}
	return err
}

func (i Inventory) addIPVS() error {
	if !lvs.Loaded() {
		return nil
	}
	var conn lvs.Conn
	defer conn.Close()
	servers, serversErr := conn.Servers()
	routes, routesErr := lvs.RouteProtocol(rtnetlink.ServiceRouteProtocol).List()
	i.add(kind{noun: "IPVS virtual server"}, len(servers))
	i.add(kind{noun: "local route"}, len(routes))
	return errors.Join(serversErr, routesErr)
}

func (i Inventory) addPrograms() error {
	cached, cachedErr := attach.FlowCache.FindAttached()
	legacy, legacyErr := attach.LegacyNAT.FindAttached()
	i.add(kind{"pair", "of BPF programs at tc"}, len(cached)+len(legacy))
	return errors.Join(cachedErr, legacyErr)
}
