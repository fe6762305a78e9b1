package dryrun

import (
	"cmp"
	"context"
	"fmt"
	"net/netip"
	"slices"

	"sluice/internal/admin/api"
	"sluice/internal/config"
	"sluice/internal/model"
	"sluice/internal/netutil"
	"sluice/internal/planner"
)

// The differences in this file are those of docs/migrating.md and docs/coexistence.md.

// environment is all but the Services that decides which differences apply.
type environment struct {
	cfg                 *config.Config
	mode, kubeProxyMode config.Mode
	neighbours
}

// neighbours is what other software has put on the node.
type neighbours struct {
	kubeProxyMode config.Mode // as its rules show; config.Auto if it has none

	hasCalico, hasFlannel, hasFirewalld bool
	hasRouteLocalnet, hasLiberalTCP     bool
	earlyMarkRules                      []string // in the nat table, before the jump to KUBE-SERVICES
}

// serviceDifference applies to each Service for which describe returns any text.
type serviceDifference struct {
	name, description string
	describe          func(*environment, planner.ServiceView) []string
}

// selectServices returns a describe function that names the Services that match.
func selectServices(matches func(*environment, planner.ServiceView) bool) func(*environment, planner.ServiceView) []string {
	return func(env *environment, v planner.ServiceView) []string {
		if matches(env, v) {
			return []string{v.Name.String()}
		}
		return nil
	}
}

func hasClaim(v planner.ServiceView, matches func(planner.Claim) bool) bool {
	return slices.ContainsFunc(v.Claims, matches)
}

func isRejecting(c planner.Claim) bool { return c.Actions[model.FromNode].Verdict == model.Reject }

var serviceDifferences = []serviceDifference{{
	"IgnoredFields", "Sluice would not serve these parts of Services.", describeIgnoredFields,
}, {
	"Annotations", "These Services have annotations of Sluice's, which kube-proxy ignores.",
	selectServices(func(_ *environment, v planner.ServiceView) bool {
		return v.Annotations != nil && len(v.Annotations.Present) > 0
	}),
}, {
	"SourceRangesOfOneFamily", "loadBalancerSourceRanges names one IP family. Sluice closes the load-balancer IPs of the other.",
	selectServices(func(_ *environment, v planner.ServiceView) bool {
		return v.HasSourceRanges && slices.ContainsFunc(v.LoadBalancerIPs, func(addr netip.Addr) bool {
			return !slices.ContainsFunc(v.SourceRanges, func(p netip.Prefix) bool { return p.Addr().Is4() == addr.Is4() })
		})
	}),
}, {
	"ResetWithoutEndpoints", "These Services have no endpoints. Sluice refuses TCP with a reset, where kube-proxy sends ICMP.",
	selectServices(func(_ *environment, v planner.ServiceView) bool {
		return hasClaim(v, func(c planner.Claim) bool { return isRejecting(c) && c.Protocol == netutil.TCP })
	}),
}, {
	"ExternalAddressWithoutEndpoints", "These Services have no endpoints. Sluice also rejects the node's own connections to their external and load-balancer IPs.",
	selectServices(func(env *environment, v planner.ServiceView) bool {
		return env.kubeProxyMode == config.IPTables &&
			hasClaim(v, func(c planner.Claim) bool {
				return isRejecting(c) && (c.Kind == model.ExternalIP || c.Kind == model.LoadBalancerIP)
			})
	}),
}, {
	"StaleUDPFlows", "Sluice also deletes the conntrack entries of UDP flows when one of these Services is deleted, or its NodePort has no endpoints.",
	selectServices(func(_ *environment, v planner.ServiceView) bool {
		return hasClaim(v, func(c planner.Claim) bool { return c.Protocol == netutil.UDP })
	}),
}, {
	"Firewalld", "firewalld must allow the health check node ports of these Services, as under kube-proxy.",
	selectServices(func(env *environment, v planner.ServiceView) bool { return env.hasFirewalld && v.HealthCheckPort != 0 }),
}}

func describeIgnoredFields(_ *environment, v planner.ServiceView) (texts []string) {
	for _, warning := range v.Warnings {
		texts = append(texts, fmt.Sprint(v.Name, ": ", warning.Message))
	}
	lost := slices.IndexFunc(v.Claims, func(c planner.Claim) bool { return c.Winner != nil && c.Winner.Owner != c.Owner })
	if lost >= 0 {
		claim := v.Claims[lost]
		texts = append(texts, fmt.Sprint(v.Name, ": ", planner.Conflict{Key: claim.Key, Winner: claim.Winner.Owner, Loser: claim.Owner}))
	}
	return texts
}

func (d *DataPlane) listKnownDifferences(ctx context.Context, readPlanner planner.Reader) ([]api.KnownDifference, error) {
	found, err := findNeighbours(ctx)
	if err != nil {
		return nil, fmt.Errorf("reading the node's rules: %w", err)
	}
	env := &environment{cfg: d.cfg, mode: d.mode, kubeProxyMode: cmp.Or(found.kubeProxyMode, d.cfg.KubeProxyMode, config.IPTables), neighbours: found}
	differences, err := env.listServiceDifferences(readPlanner)
	return append(differences, env.listNodeDifferences()...), err
}

func (env *environment) listServiceDifferences(readPlanner planner.Reader) ([]api.KnownDifference, error) {
	var names []model.Name
	if err := readPlanner(func(p *planner.Planner) { names = p.ListServiceNames() }); err != nil {
		return nil, err
	}
	affected := make([][]string, len(serviceDifferences))
	err := planner.ForEachService(readPlanner, names, func(p *planner.Planner, name model.Name) {
		if view, exists := p.GetServiceView(name); exists {
			for i, difference := range serviceDifferences {
				affected[i] = append(affected[i], difference.describe(env, view)...)
			}
		}
	})
	differences := []api.KnownDifference{}
	for i, difference := range serviceDifferences {
		if slices.Sort(affected[i]); len(affected[i]) > 0 {
			differences = append(differences, api.KnownDifference{Name: difference.name, Description: difference.description, Affected: affected[i]})
		}
	}
	return differences, err
}

func (env *environment) listNodeDifferences() (differences []api.KnownDifference) {
	add := func(applies bool, name, description string, affected ...string) {
		if applies {
			differences = append(differences, api.KnownDifference{Name: name, Description: description, Affected: affected})
		}
	}
	fromIPTables, leavesIPVS := env.kubeProxyMode == config.IPTables, env.kubeProxyMode == config.IPVS && env.mode != config.IPVS
	scheduler := env.cfg.IPVS.Scheduler
	add(env.neighbours.kubeProxyMode == config.Auto, "NoKubeProxy", "The node has no rules of kube-proxy, so the plan is compared with whatever else serves it.")
	add(fromIPTables, "UnknownClusterIPs", "Sluice rejects a ClusterIP's other ports and drops unassigned ClusterIPs, which kube-proxy's iptables mode lets through.")
	add(fromIPTables, "ServiceChains", "The KUBE-SVC-* and KUBE-SEP-* chains go away, so scripts that read them need a change.")
	add(fromIPTables && !env.hasLiberalTCP, "InvalidPackets", "Sluice drops only invalid TCP resets, where kube-proxy drops every forwarded packet that conntrack finds invalid.")
	add(fromIPTables && env.hasRouteLocalnet, "RouteLocalnet", "Sluice does not need route_localnet, so it is off after a reboot. Other software that relies on it must set it.")
	add(env.kubeProxyMode == config.NFTables, "IPTablesRules", "Sluice keeps a few iptables rules, where kube-proxy's nftables mode writes none.")
	add(leavesIPVS, "IPVSDrain", "Existing connections stay with IPVS until they end. Then kube-ipvs0 is deleted, and the node needs a route to the Service range.")
	add(leavesIPVS && scheduler != "rr", "IPVSScheduler", fmt.Sprintf("Mode %s does not use the IPVS scheduler %s.", env.mode, scheduler))
	add(leavesIPVS && env.hasCalico, "CalicoIPVS", "Restart calico-node once the IPVS drain has ended, so that Felix turns its IPVS support off.")
	add(env.hasFlannel && env.cfg.MasqueradeBit != 14, "FlannelMark", "flannel's masquerade chain expects masqueradeBit to be 14.")
	add(len(env.earlyMarkRules) > 0 && env.mode != config.IPTables && env.mode != config.IPVS, "EarlyMasqueradeMark",
		"These rules before KUBE-SERVICES no longer mark a Service packet for masquerading.", env.earlyMarkRules...)
	return differences
}
