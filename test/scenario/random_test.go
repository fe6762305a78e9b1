//go:build linux

package scenario

import (
	"flag"
	"fmt"
	"math/rand/v2"
	"strings"
	"testing"

	"sluice/internal/model"
)

var (
	firstSeed = flag.Uint64("seed", 1, "the first seed of the random histories and clusters")
	seeds     = flag.Uint64("seeds", 1, "how many seeds to try")
)

// randomSource generates the steps of random scenarios.
type randomSource struct{ *rand.Rand }

func newRandomSource(seed uint64) randomSource { return randomSource{rand.New(rand.NewPCG(seed, 0))} }

func forEachSeed(t *testing.T, test func(*testing.T, randomSource)) {
	for seed := *firstSeed; seed < *firstSeed+*seeds; seed++ {
		t.Run(fmt.Sprint("seed", seed), func(t *testing.T) { test(t, newRandomSource(seed)) })
	}
}

func (d randomSource) pickOne(choices ...string) string { return choices[d.IntN(len(choices))] }

// generateLoadBalancer generates a Service that has every kind of frontend. Its source ranges name both families or none.
func (d randomSource) generateLoadBalancer(name, moreFields string) string {
	return fmt.Sprintf("service %s {type: LoadBalancer, externalTrafficPolicy: %s, internalTrafficPolicy: %s, loadBalancerSourceRanges: [%s], %s}\n",
		name, d.pickOne("Cluster", "Local"), d.pickOne("Cluster", "Cluster", "Local"),
		d.pickOne("", "", "192.0.2.101/32, fd00:244:1::/64", "10.244.0.0/16, 2001:db8::/64"), moreFields)
}

func (d randomSource) generateEndpoints(name string) string {
	hints, words := []string{""}, []string{"endpoints", name}
	if d.IntN(3) == 0 {
		hints = []string{":zone=a", ":zone=b", ":zone=b:node=node1"}
	}
	for _, host := range []string{"a1", "a2", "b1", "b2"} {
		if d.IntN(4) > 0 {
			words = append(words, host+d.pickOne("", "", "", ":unready", ":terminating", ":stopped")+d.pickOne(hints...))
		}
	}
	return strings.Join(words, " ") + "\n"
}

// generateServiceWithEndpoints generates a Service with its endpoints.
func (d randomSource) generateServiceWithEndpoints(name string) string {
	return d.generateLoadBalancer(name, "") + d.generateEndpoints(name)
}

// generateEdit generates a change to a Node, or to one of a number of Services. They contest an external IP.
func (d randomSource) generateEdit(o *objects, services int, failover bool) string {
	name := fmt.Sprint("s", d.IntN(services))
	fields := d.pickOne("", "", "sessionAffinity: ClientIP", `externalIPs: [198.51.100.99, "2001:db8:e::99"]`,
		"labels: {service.kubernetes.io/service-proxy-name: other}", "ports: [{name: tcp, port: 81}]")
	balancing := d.pickOne("", "", `sluice/traffic-split: "s0=80,s1=20"`, "sluice/algorithm: consistent-hash", "sluice/algorithm: least-connections",
		"sluice/port-ranges: tcp=1-9000", "sluice/port-ranges: tcp=8000-65535")
	fields = fmt.Sprintf(`annotations: {%s: "%t", %s}, %s`, model.FailoverAnnotation, failover, balancing, fields)
	switch key := d.pickOne("service/", "endpoints/") + name; d.IntN(10) {
	case 0:
		return "zone " + d.pickOne("node1", "node2") + " " + d.pickOne("a", "b", "c") + "\n"
	case 1, 2:
		if o.documents[key] != nil {
			return "delete " + key + "\n"
		}
		fallthrough
	case 3, 4:
		return d.generateLoadBalancer(name, fields)
	case 5:
		return fmt.Sprintf("service %s {type: %s, %s}\n", name, d.pickOne("ClusterIP", "NodePort"), fields)
	}
	return strings.Replace(d.generateEndpoints(name), " b1", d.pickOne(" b1", " b1", " b1:weight=0", " b1:weight=30"), 1)
}
