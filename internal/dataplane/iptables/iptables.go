//go:build linux

// Package iptables is the data plane for hosts that name iptables or have nothing
// newer. A tree of chains leads to each frontend, an endpoint is one rule, and a
// change rewrites only the chains that it touches. docs/modes/iptables.md has the layout.
package iptables

import (
	"context"
	"errors"
	"fmt"
	"os"

	"sluice/internal/dataplane"
	"sluice/internal/linux/xtables"
	"sluice/internal/model"
	"sluice/internal/netutil"
)

// Options configures the data plane.
type Options struct {
	MasqueradeBit uint8
	// Backend is the one that the host uses, unless set.
	Backend xtables.Backend
	// LocalhostNodePorts makes NodePorts answer the node's own connections to loopback addresses, by family.
	LocalhostNodePorts [netutil.NumFamilies]bool
}

// DataPlane keeps chains in the nat and filter tables of each family.
type DataPlane struct {
	options  Options
	backend  xtables.Backend
	layouts  []*layout
	counters counterStore
}

// GetFeatures implements dataplane.DataPlane.
func (d *DataPlane) GetFeatures() dataplane.Features {
	return dataplane.Features{Capabilities: dataplane.IPTablesCapabilities, UsesConntrack: true, Inspector: d, Rules: d}
}

// CollectGarbage has nothing to do: each sync deletes what it makes obsolete.
func (d *DataPlane) CollectGarbage(context.Context) error { return nil }

// New returns the data plane.
func New(options Options) *DataPlane { return &DataPlane{options: options} }

func (d *DataPlane) getTableRef(l *layout, t *table) xtables.TableRef {
	return xtables.TableRef{Tool: xtables.Tool{Family: l.family, Backend: d.backend}, Table: t.name}
}

func (d *DataPlane) findBackend(ctx context.Context) (xtables.Backend, error) {
	if d.options.Backend != "" {
		return d.options.Backend, nil
	}
	return xtables.Detect(ctx)
}

// CheckPrerequisites looks for the programs, and asks the kernel for each extension.
func (d *DataPlane) CheckPrerequisites(ctx context.Context) []dataplane.Prerequisite {
	backend, err := d.findBackend(ctx)
	v4, v6 := xtables.Tool{Family: netutil.IPv4, Backend: backend}, xtables.Tool{Family: netutil.IPv6, Backend: backend}
	if errors.Is(err, os.ErrPermission) {
		return []dataplane.Prerequisite{{Description: "the NET_ADMIN capability", Err: err, Remediation: "run as root, or grant the container NET_ADMIN"}}
	}
	const install = "install iptables, and run with CAP_NET_RAW and a writable /run/xtables.lock"
	if err != nil {
		return []dataplane.Prerequisite{{Description: "the iptables programs", Err: err, Remediation: install}}
	}
	return []dataplane.Prerequisite{{
		Description: fmt.Sprintf("the iptables programs (%s back end)", backend), Err: v4.Usable(), Remediation: install,
	}, {
		Description: "iptables with NAT in the kernel", Err: errors.Join(v4.CanTranslate(), v4.Supports(extensions...)),
		Remediation: "load the kernel modules xt_addrtype, xt_bpf, xt_comment, xt_conntrack, xt_mark, xt_multiport, xt_recent, " +
			"xt_statistic, xt_tcpudp, xt_nat, xt_MASQUERADE and ipt_REJECT, and either nft_compat and nft_chain_nat, or iptable_nat",
	}, {
		Description: "ip6tables", Err: errors.Join(v6.Usable(), v6.CanTranslate(), v6.Supports(extensions...)), IPv6Only: true,
		Remediation: "install ip6tables, and load the kernel module ip6t_REJECT, and for the legacy back end ip6table_nat",
	}}
}

// PartialSync runs iptables-restore once for each table that the change touches.
func (d *DataPlane) PartialSync(ctx context.Context, c *model.Change) error {
	for _, l := range d.layouts {
		for _, e := range l.buildPartialSync(c) {
			if err := d.writeEdit(ctx, d.getTableRef(l, e.table), e); err != nil {
				if ctx.Err() == nil {
					d.counters.recordPartialSyncFailure(l.family)
				}
				return err
			}
		}
	}
	d.counters.resetTotals(c)
	return nil
}

// writeEdit applies an edit. It fails if the table is not the one that the previous write left.
func (d *DataPlane) writeEdit(ctx context.Context, at xtables.TableRef, e *tableEdit) error {
	c := e.buildCommands(d.backend)
	e.table.summary.apply(e)
	e.table.checksum.Update(&c.script, e.table.summary.hash)
	final, err := readFinalCounters(at, c.deletedLabels)
	if err != nil {
		return err
	}
	if err := at.Tool.Restore(ctx, &c.script); err != nil {
		return err
	}
	d.counters.record(at, e, c.rulesWritten, final)
	return nil
}

// Close does nothing: the data plane holds no resources between calls.
func (d *DataPlane) Close() error { return nil }
