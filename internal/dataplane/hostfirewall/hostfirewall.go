//go:build linux

// Package hostfirewall writes the rules that must stand where kube-proxy's stood. An accept counts only
// in the table that would drop the packet, other programs order their rules around kube-proxy's jumps,
// and a returning kube-proxy shows itself by overwriting its own chains. The package runs beside the
// data plane that translates addresses, and is given the same plan. docs/coexistence.md has the design.
package hostfirewall

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"

	"sluice/internal/dataplane"
	"sluice/internal/linux/nft"
	"sluice/internal/linux/xtables"
	"sluice/internal/model"
	"sluice/internal/netutil"
)

// Options says which rules to keep. Remove deletes all of them, whatever it says.
type Options struct {
	MasqueradeBit uint8
	// Accept lets masqueraded Service traffic, established connections and
	// health check node ports through a firewall that drops by default.
	Accept bool
	// AcceptRelayed lets in the marked connections, which in userspace mode are for the node itself. It needs Accept.
	AcceptRelayed bool
	// GuardResets drops TCP resets that conntrack finds invalid.
	GuardResets bool
	// Translator selects the rollback markers in the nat table.
	Translator Translator
	// CreateKubeProxyTable adds kube-proxy's nftables table where it is missing, as after a reboot.
	CreateKubeProxyTable bool
	// AroundWrite, unless nil, must call write. The data plane uses it to ignore the rollback markers while they change.
	AroundWrite func(write func() error) error
}

type firewall struct {
	Options
	families    []netutil.IPFamily
	tools       []xtables.Tool // those that have the rules
	healthPorts map[uint16]struct{}
	checker     xtables.Checker
	hasWarned   bool

	conn         nft.Conn
	markedTables []nft.Table
}

// New returns the host rules as a data plane.
func New(options Options) dataplane.DataPlane { return &firewall{Options: options} }

func (fw *firewall) GetFeatures() dataplane.Features { return dataplane.Features{ResetGuard: fw} }

func (fw *firewall) CheckPrerequisites(ctx context.Context) []dataplane.Prerequisite {
	backend, err := xtables.Detect(ctx)
	description := "iptables"
	if err == nil {
		description, err = fmt.Sprintf("iptables (%s back end)", backend), xtables.Tool{Backend: backend}.Usable()
	}
	return []dataplane.Prerequisite{{
		Description: description + ", for kube-proxy's position among other iptables rules", Err: err, Optional: !fw.Accept,
		Remediation: "install iptables and run with CAP_NET_ADMIN, CAP_NET_RAW and a writable /run/xtables.lock",
	}}
}

// buildLayouts lists the filter table first, so that the accepts are in place when Sluice's nat rules replace kube-proxy's.
func (fw *firewall) buildLayouts(family netutil.IPFamily) []xtables.Layout {
	return slices.DeleteFunc([]xtables.Layout{fw.buildFilterLayout(), fw.buildNATLayout(family)},
		func(layout xtables.Layout) bool { return len(layout.Chains) == 0 })
}

func (fw *firewall) FullSync(ctx context.Context, p *model.Plan) ([]netutil.Key, error) {
	fw.families, fw.tools, fw.healthPorts, fw.checker = p.Families, nil, map[uint16]struct{}{}, xtables.Checker{}
	p.HealthPorts.ApplyTo(fw.healthPorts)
	write := func() error { return errors.Join(fw.writeIPTables(ctx), fw.writeTableMarkers(p.Families)) }
	if fw.AroundWrite == nil {
		return nil, write()
	}
	return nil, fw.AroundWrite(write)
}

func (fw *firewall) writeIPTables(ctx context.Context) error {
	backend, err := xtables.Detect(ctx)
	if err != nil {
		return fw.ignoreIfUnused(err)
	}
	isUsed := func(tool xtables.Tool) bool {
		return tool.Backend == backend && slices.Contains(fw.families, tool.Family)
	}
	failures := xtables.ForEachTool(func(tool xtables.Tool) error {
		if isUsed(tool) {
			return nil
		}
		return removeStaleChains(ctx, tool)
	})
	for _, family := range fw.families {
		tool := xtables.Tool{Family: family, Backend: backend}
		err := errors.Join(tool.RemoveChains(ctx, xtables.Filter, fw.listObsoleteChains()...), tool.Install(ctx, fw.buildLayouts(tool.Family)...))
		if err == nil && fw.Translator != IPVS {
			err = removeIPVSProbe(ctx, tool)
		}
		if err == nil {
			fw.tools = append(fw.tools, tool)
		}
		failures = errors.Join(failures, fw.ignoreIfUnused(err))
	}
	return failures
}

// removeStaleChains is for a back end that the host no longer uses, where a marker would give wrong answers.
func removeStaleChains(ctx context.Context, tool xtables.Tool) error {
	if state, err := ReadChainMarker(ctx, tool); state == NoMarker {
		return err
	}
	return removeNATChains(ctx, tool)
}

// listObsoleteChains returns the filter chains that only other options ask for.
func (fw *firewall) listObsoleteChains() []string {
	expected := fw.buildFilterLayout().Names()
	return slices.DeleteFunc(slices.Clone(filterChains), func(name string) bool { return slices.Contains(expected, name) })
}

// ignoreIfUnused turns an unavailable iptables into a warning where the host has no iptables rules
// that Sluice's would matter to, or where kube-proxy would write none either.
func (fw *firewall) ignoreIfUnused(err error) error {
	if !errors.Is(err, xtables.ErrUnavailable) || fw.Accept && hostUsesIPTables(fw.listMissingFamilies()) {
		return err
	}
	if !fw.hasWarned {
		fw.hasWarned = true
		slog.Warn("Continuing without iptables: its rules would come before Services, and KUBE-MARK-MASQ is not provided", "err", err)
	}
	return nil
}

func (fw *firewall) listMissingFamilies() []netutil.IPFamily {
	return slices.DeleteFunc(slices.Clone(fw.families), func(family netutil.IPFamily) bool {
		return slices.ContainsFunc(fw.tools, func(tool xtables.Tool) bool { return tool.Family == family })
	})
}

func hostUsesIPTables(families []netutil.IPFamily) bool {
	return slices.ContainsFunc(xtables.All(), func(tool xtables.Tool) bool {
		hasFilter, _ := tool.HasTable(xtables.Filter) // a table that cannot be listed cannot be written either
		hasNAT, _ := tool.HasTable(xtables.NAT)
		return (hasFilter || hasNAT) && slices.Contains(families, tool.Family)
	})
}

func (fw *firewall) PartialSync(ctx context.Context, c *model.Change) error {
	if !fw.Accept || c.HealthPorts.Empty() {
		return nil
	}
	c.HealthPorts.ApplyTo(fw.healthPorts)
	var script xtables.Script
	script.Table(xtables.Filter).Write(healthChain, fw.buildInputRules()...)
	for _, tool := range fw.tools {
		if err := tool.Restore(ctx, &script); err != nil {
			return err
		}
	}
	return nil
}

// CollectGarbage retries iptables for the families in which it was unavailable.
func (fw *firewall) CollectGarbage(ctx context.Context) error {
	if len(fw.listMissingFamilies()) == 0 {
		return nil
	}
	fw.tools = nil
	return fw.writeIPTables(ctx)
}

func (fw *firewall) DetectDrift(ctx context.Context) error {
	for _, tool := range fw.tools {
		for _, layout := range fw.buildLayouts(tool.Family) {
			if _, err := fw.checker.Check(ctx, tool, layout); err != nil {
				return err
			}
		}
	}
	return fw.checkTableMarkers()
}

func (fw *firewall) Remove(ctx context.Context) error {
	fw.tools = nil
	return errors.Join(fw.removeTableMarkers(), xtables.ForEachTool(func(tool xtables.Tool) error {
		return errors.Join(tool.RemoveChains(ctx, xtables.Filter, filterChains...), removeNATChains(ctx, tool))
	}))
}

// DroppedResets is how many packets the reset guard has dropped. Any goroutine may call it.
func (fw *firewall) DroppedResets() (packets uint64) {
	for _, tool := range xtables.All() {
		counters, _ := tool.Counters(xtables.Filter, resetsChain) // a table that cannot be read has no guard of ours
		for _, counter := range counters {
			packets += counter.Packets
		}
	}
	return packets
}

// HasAccepts reports whether the accept rules are in place in any family and back end.
func HasAccepts(ctx context.Context) bool {
	return slices.ContainsFunc(xtables.All(), func(tool xtables.Tool) bool {
		found, _ := tool.FilterExisting(ctx, xtables.Filter, forwardChain)
		return len(found) > 0
	})
}

func (fw *firewall) Close() error { return fw.conn.Close() }
