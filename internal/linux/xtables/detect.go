//go:build linux

package xtables

import (
	"context"
	"errors"
)

// markerChains are chains that show which back end the host uses, the most reliable first.
var markerChains = []struct {
	table  Table
	chains []string
}{
	{Mangle, []string{"KUBE-IPTABLES-HINT", "KUBE-KUBELET-CANARY"}},
	{Filter, []string{"KUBE-FORWARD"}},
	{Filter, []string{"SLUICE-FORWARD"}},
}

// Detect returns the back end that the host uses: the one where kubelet,
// kube-proxy or Sluice has left its chains, or else the one with more rules, or else nft.
// It starts a process only if both back ends have tables.
func Detect(ctx context.Context) (Backend, error) {
	nft, legacy := Tool{Backend: NFT}, Tool{Backend: Legacy}
	if err := nft.nftGetTable(Filter); lacksNFTables(err) {
		return Legacy, legacy.Installed()
	} else if err = ignoreNotFound(err); err != nil {
		return "", err
	}
	inUse, err := findToolsInUse()
	if err != nil {
		return "", err
	}
	backend := NFT
	switch {
	case len(inUse) == 0 && nft.Installed() != nil:
		backend = Legacy
	case len(inUse) == 0:
	case inUse[0].Backend == inUse[len(inUse)-1].Backend:
		backend = inUse[0].Backend
	default:
		backend, err = selectBackend(ctx, inUse)
		if err != nil {
			return "", err
		}
	}
	return backend, Tool{Backend: backend}.Installed()
}

// findToolsInUse returns the tools that have a table, in the order of All.
func findToolsInUse() (inUse []Tool, _ error) {
	for _, tool := range All() {
		for _, table := range []Table{Filter, NAT, Mangle} {
			exists, err := tool.HasTable(table)
			if err != nil {
				return nil, err
			}
			if exists {
				inUse = append(inUse, tool)
				break
			}
		}
	}
	return inUse, nil
}

func selectBackend(ctx context.Context, tools []Tool) (Backend, error) {
	for _, marker := range markerChains {
		for _, tool := range tools {
			found, err := tool.FilterExisting(ctx, marker.table, marker.chains...)
			if len(found) > 0 || err != nil && !errors.Is(err, ErrUnavailable) {
				return tool.Backend, err
			}
		}
	}
	ruleCounts := map[Backend]int{}
	for _, tool := range tools {
		for _, table := range []Table{Filter, NAT} {
			// What the programs cannot read was not written by them, and is not counted.
			chains, _ := tool.Read(ctx, table, BuiltIn(table)...)
			for _, chain := range chains {
				ruleCounts[tool.Backend] += len(chain.Rules)
				if chain.Policy == "DROP" {
					ruleCounts[tool.Backend]++
				}
			}
		}
	}
	if ruleCounts[Legacy] > ruleCounts[NFT] {
		return Legacy, ctx.Err()
	}
	return NFT, ctx.Err()
}

// BuiltIn returns the names of a table's built-in chains.
func BuiltIn(table Table) []string {
	switch table {
	case Filter:
		return []string{"INPUT", "FORWARD", "OUTPUT"}
	case NAT:
		return []string{"PREROUTING", "INPUT", "OUTPUT", "POSTROUTING"}
	default:
		return []string{"PREROUTING", "INPUT", "FORWARD", "OUTPUT", "POSTROUTING"}
	}
}
