package dryrun

import (
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"sluice/internal/config"
	"sluice/internal/dataplane/hostfirewall"
	"sluice/internal/linux/conntrack"
	"sluice/internal/linux/nft"
	"sluice/internal/linux/xtables"
	"sluice/internal/netutil"
)

// findNeighbours reads the node's rules and sysctls. Its cost does not grow with the number of Services.
func findNeighbours(ctx context.Context) (n neighbours, _ error) {
	routeLocalnet, _ := os.ReadFile("/proc/sys/net/ipv4/conf/all/route_localnet") // a missing sysctl is off
	liberal, _ := conntrack.ReadSysctl("tcp_be_liberal")
	n.hasRouteLocalnet, n.hasLiberalTCP = strings.TrimSpace(string(routeLocalnet)) == "1", liberal != 0
	err := errors.Join(xtables.ForEachTool(func(tool xtables.Tool) error { return n.readIPTables(ctx, tool) }), n.readNFTables())
	return n, err
}

func (n *neighbours) readIPTables(ctx context.Context, tool xtables.Tool) error {
	const kubeProxyChain, calicoChain, flannelChain = "KUBE-NODEPORTS", "cali-PREROUTING", "FLANNEL-POSTRTG"
	const kubeProxyIPVSChain = "KUBE-LOAD-BALANCER"
	found, err := tool.FilterExisting(ctx, xtables.NAT, kubeProxyChain, kubeProxyIPVSChain, calicoChain, flannelChain)
	n.hasCalico, n.hasFlannel = n.hasCalico || slices.Contains(found, calicoChain), n.hasFlannel || slices.Contains(found, flannelChain)
	if !slices.Contains(found, kubeProxyChain) && !slices.Contains(found, kubeProxyIPVSChain) {
		return err
	}
	n.kubeProxyMode = config.IPTables
	if slices.Contains(found, kubeProxyIPVSChain) {
		n.kubeProxyMode = config.IPVS
	}
	entryChains := []string{"PREROUTING", "OUTPUT"}
	chains, err := tool.Read(ctx, xtables.NAT, entryChains...)
	for _, name := range entryChains {
		for _, rule := range chains[name].Rules {
			if rule.Target() == hostfirewall.ServicesChain {
				break
			}
			if rule.Target() == hostfirewall.MarkMasqChain || rule.Target() == "MARK" {
				n.earlyMarkRules = append(n.earlyMarkRules, fmt.Sprintf("%s -t nat -A %s %s", tool, name, rule))
			}
		}
	}
	return err
}

func (n *neighbours) readNFTables() (failures error) {
	var conn nft.Conn
	defer conn.Close()
	hasTable := func(table nft.Table) bool {
		exists, err := conn.HasTable(table)
		failures = errors.Join(failures, err)
		return exists
	}
	n.hasFirewalld = hasTable(nft.Table{Family: unix.NFPROTO_INET, Name: "firewalld"})
	for family := range netutil.IPFamily(netutil.NumFamilies) {
		n.hasCalico = n.hasCalico || hasTable(nft.TableOf("calico", family))
		state, exists, err := hostfirewall.ReadTableMarker(&conn, family)
		failures = errors.Join(failures, err)
		if exists && state != hostfirewall.MarkerIntact {
			n.kubeProxyMode = config.NFTables
		}
	}
	return failures
}
