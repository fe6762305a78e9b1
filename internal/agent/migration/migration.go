//go:build linux

// Package migration removes what kube-proxy left on a node, once Sluice's own rules are in place.
//
// It leaves route_localnet on, since other software may depend on it, and the
// rule that guards it, in KUBE-FIREWALL.
package migration

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net/netip"
	"slices"

	"sluice/internal/dataplane/hostfirewall"
	"sluice/internal/linux/lvs"
	"sluice/internal/linux/nft"
)

// Options selects the state that Remove keeps.
type Options struct {
	// KeepHostRules leaves the chains and the table that the host rules provide under kube-proxy's names. Remove
	// then fails until the host rules have replaced kube-proxy's version, since Sluice is inert until then.
	KeepHostRules bool
	// WaitForAccepts keeps kube-proxy's accept rules, and makes Remove fail, until the host rules have replaced them.
	WaitForAccepts bool
	// Drain lets connections through IPVS end by themselves. Without it they are cut.
	Drain bool
	// AdoptIPVS leaves the virtual servers and kube-ipvs0, without its addresses, to Sluice's own IPVS mode.
	AdoptIPVS bool
	// ExcludeCIDRs holds the addresses whose virtual servers must not be touched.
	ExcludeCIDRs []netip.Prefix
}

// PrepareDrain must precede the first sync of a mode that does not adopt the virtual servers. The node connects to an address
// of kube-ipvs0 from that address, and so depends on kube-proxy's masquerade rules, which the host rules overwrite.
func PrepareDrain(ctx context.Context) error {
	if found, err := findIPVS(); !found {
		return err
	}
	s, err := findState(ctx)
	return errors.Join(err, s.prepareDrain(ctx))
}

func (s kubeProxyState) prepareDrain(ctx context.Context) error {
	return errors.Join(setSourceRoutes(), s.masqueradeOldSockets(ctx))
}

// Remove deletes kube-proxy's state, starting with the rules that win over
// Sluice's. With Drain it returns only when the last connection through IPVS has
// ended, which may take hours, or when ctx ends. It can be interrupted at any
// point: a later call, by any process, carries on.
func Remove(ctx context.Context, o Options) error {
	s, pending := findState(ctx) // what was found must go even so
	if found := s.describe(); len(found) > 0 {
		slog.Info("Removing what kube-proxy left", "found", found)
	} else if pending == nil {
		return s.removeMarkMasq(ctx, o)
	}
	if o.KeepHostRules && (s.hasOverwrittenMarker || len(s.nftables) > 0) {
		return errors.Join(pending, errors.New("keeping kube-proxy's rules until the host rules have replaced its entry points"))
	}
	var keptChains []string
	if o.WaitForAccepts && len(s.iptables) > 0 && !hostfirewall.HasAccepts(ctx) {
		keptChains = slices.Clone(acceptChains)
		pending = errors.Join(pending, errors.New("keeping kube-proxy's accept rules until Sluice's are in place"))
	}
	if s.ipvs && o.Drain && !o.AdoptIPVS {
		keptChains = append(keptChains, ipvsGuardChain, drainChain)
		if err := s.prepareDrain(ctx); err != nil {
			return err
		}
	}
	if err := errors.Join(s.deleteJumpRules(ctx, keptChains), s.deleteNFTables()); err != nil {
		return err
	}
	if err := errors.Join(pending, s.deleteChains(ctx, keptChains)); err != nil {
		return err
	}
	if err := s.removeMarkMasq(ctx, o); err != nil {
		return err
	}
	if s.ipvs {
		if err := removeIPVS(ctx, o); err != nil {
			return fmt.Errorf("removing kube-proxy's IPVS state: %w", err)
		}
	}
	slog.Info("Removed what kube-proxy left")
	return nil
}

// Find describes each kind of kube-proxy state that is on the node. It changes nothing.
func Find(ctx context.Context) ([]string, error) {
	s, err := findState(ctx)
	return s.describe(), err
}

// kubeProxyState is where kube-proxy has left something. Sluice's markers under kube-proxy's names do not count.
type kubeProxyState struct {
	iptables             []iptablesTable
	nftables             []nft.Table
	ipvs                 bool // its link or its ipsets
	hasOverwrittenMarker bool
}

func findState(ctx context.Context) (s kubeProxyState, _ error) {
	var failures [3]error
	s.iptables, failures[0] = findIPTables(ctx)
	s.hasOverwrittenMarker = slices.ContainsFunc(s.iptables, func(t iptablesTable) bool { return t.marker == hostfirewall.MarkerOverwritten })
	s.nftables, failures[1] = findNFTables()
	s.ipvs, failures[2] = findIPVS()
	return s, errors.Join(failures[:]...)
}

func (s kubeProxyState) describe() (found []string) {
	for _, at := range s.iptables {
		found = append(found, fmt.Sprintf("chains in the %s table of %s", at.table, at.tool))
	}
	for _, table := range s.nftables {
		found = append(found, "nftables table "+table.String())
	}
	if s.ipvs {
		found = append(found, "IPVS virtual servers, "+lvs.LinkName+" or ipsets")
	}
	return found
}
