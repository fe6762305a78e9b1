//go:build linux

package nftables

import (
	"context"
	"errors"
	"os"
	"time"

	"sluice/internal/dataplane"
	"sluice/internal/linux/nft"
	"sluice/internal/model"
	"sluice/internal/netutil"
)

// CheckPrerequisites probes each family.
func (d *DataPlane) CheckPrerequisites(context.Context) []dataplane.Prerequisite {
	err := d.probe(netutil.IPv4)
	if errors.Is(err, os.ErrPermission) {
		return []dataplane.Prerequisite{{Description: "the NET_ADMIN capability", Err: err, Remediation: "run as root, or grant the container NET_ADMIN"}}
	}
	return []dataplane.Prerequisite{{
		Description: "nftables with NAT (Linux 5.13 or later)", Err: err,
		Remediation: "load the kernel modules nf_tables, nft_chain_nat, nft_nat, nft_masq, nft_ct, nft_numgen, nft_hash, " +
			"nft_fib_ipv4 and nft_reject_ipv4, or use --proxy-mode=iptables",
	}, {
		Description: "nftables with NAT for IPv6", Err: d.probe(netutil.IPv6), IPv6Only: true,
		Remediation: "load the kernel modules nft_fib_ipv6 and nft_reject_ipv6",
	}}
}

// probe has the kernel check every kind of rule that the data plane writes, and commit none.
func (d *DataPlane) probe(family netutil.IPFamily) error {
	var tx nft.Tx
	r := newRuleset(nft.TableOf(d.options.Table+"-probe", family), 0, model.LocalTrafficDetector{}, d.options)
	tx.AddTable(r.table)
	r.addFixedObjects(&tx)
	r.templates.ensure(&tx, chainTemplate{hasAffinity: true, branches: [model.NumTrafficSources]branchSpec{model.FromNode: {backendCount: 2}}})
	r.timeouts.ensure(&tx, affinityTimeout{duration: time.Second})
	r.addHooks(&tx)
	return d.conn.DryRun(&tx)
}
