//go:build linux

package migration

import (
	"errors"
	"log/slog"
	"slices"
	"strings"

	"sluice/internal/linux/ipset"
	"sluice/internal/netutil"
)

// frontendSets list the frontends of IPVS mode. Those with a protocol hold bare NodePorts.
var frontendSets = map[string]netutil.Protocol{
	"CLUSTER-IP": 0, "EXTERNAL-IP": 0, "EXTERNAL-IP-LOCAL": 0, "LOAD-BALANCER": 0, "NODE-PORT-SCTP-HASH": 0,
	"NODE-PORT-TCP": netutil.TCP, "NODE-PORT-UDP": netutil.UDP,
}

var otherSets = []string{
	"LOOP-BACK", "LOAD-BALANCER-LOCAL", "LOAD-BALANCER-FW", "LOAD-BALANCER-SOURCE-IP", "LOAD-BALANCER-SOURCE-CIDR",
	"NODE-PORT-LOCAL-TCP", "NODE-PORT-LOCAL-UDP", "NODE-PORT-LOCAL-SCTP-HASH", "HEALTH-CHECK-NODE-PORT", "IPVS-IPS",
}

// kubeSet is one of kube-proxy's sets.
type kubeSet struct {
	ipset.Set
	role string
}

func parseIPSet(name string) (set kubeSet, ok bool) {
	set.Name = name
	if set.role, ok = strings.CutPrefix(name, "KUBE-6-"); ok {
		set.Family = netutil.IPv6
	} else if set.role, ok = strings.CutPrefix(name, "KUBE-"); !ok {
		return set, false
	}
	_, ok = frontendSets[set.role]
	return set, ok || slices.ContainsFunc(otherSets, func(role string) bool {
		return role == set.role || len(name) == ipset.MaxName && strings.HasPrefix(role, set.role)
	})
}

func parseIPSets(names []string) (sets []kubeSet) {
	for _, name := range names {
		if set, ok := parseIPSet(name); ok {
			sets = append(sets, set)
		}
	}
	return sets
}

// listIPSetFrontends reads kube-proxy's own record of its frontends. A NodePort on every address has the unspecified one.
func listIPSetFrontends() (map[netutil.Key]bool, error) {
	var conn ipset.Conn
	defer conn.Close()
	names, err := conn.Names()
	listed := map[netutil.Key]bool{}
	for _, set := range parseIPSets(names) {
		if protocol, ok := frontendSets[set.role]; ok {
			err = errors.Join(err, conn.List(set.Set, func(e ipset.Entry, _ uint64) {
				e.Protocol = max(e.Protocol, protocol)
				listed[e.Key] = true
			}))
		}
	}
	return listed, err
}

func destroyIPSets() error {
	var conn ipset.Conn
	defer conn.Close()
	names, err := conn.Names()
	for _, set := range parseIPSets(names) {
		if failure := conn.Destroy(set.Set); errors.Is(failure, ipset.ErrInUse) {
			slog.Warn("Leaving an ipset of kube-proxy's that a foreign rule uses", "name", set.Name)
		} else {
			err = errors.Join(err, failure)
		}
	}
	return err
}
