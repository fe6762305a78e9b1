package source

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	"sigs.k8s.io/yaml"

	"sluice/internal/model"
)

func decode[T any](t *testing.T, text string) *T {
	t.Helper()
	object := new(T)
	if err := yaml.UnmarshalStrict([]byte(text), object); err != nil {
		t.Fatal(err)
	}
	return object
}

func assertEqual(t *testing.T, got, expected string) {
	t.Helper()
	if got != expected {
		t.Errorf("got  %s\nexpected %s", got, expected)
	}
}

func TestObjectsThatAreNotOurs(t *testing.T) {
	for _, text := range []string{
		`{spec: {clusterIP: None, clusterIPs: [None]}}`,
		`{spec: {}}`,
		`{spec: {type: ExternalName, clusterIP: 10.96.0.1}}`,
		`{metadata: {labels: {service.kubernetes.io/service-proxy-name: ""}}, spec: {clusterIP: 10.96.0.1}}`,
	} {
		if s := Service(decode[corev1.Service](t, text), ""); s.Skip == model.Served || s.ClusterIPs != nil {
			t.Errorf("served: %s", text)
		}
	}
	for _, text := range []string{
		`{addressType: IPv4}`,
		`{addressType: FQDN, metadata: {labels: {kubernetes.io/service-name: web}}}`,
		`{addressType: IPv4, metadata: {labels: {kubernetes.io/service-name: web, service.kubernetes.io/headless: ""}}}`,
	} {
		if Slice(decode[discoveryv1.EndpointSlice](t, text), "here") != nil {
			t.Errorf("used: %s", text)
		}
	}
}

func TestNamedProxyServesOnlyItsLabel(t *testing.T) {
	for labels, expected := range map[string]model.SkipReason{
		`{}`: model.OtherProxy, `{` + LabelProxyName + `: ""}`: model.OtherProxy,
		`{` + LabelProxyName + `: other}`: model.OtherProxy, `{` + LabelProxyName + `: trial}`: model.Served,
	} {
		if s := Service(decode[corev1.Service](t, `{metadata: {labels: `+labels+`}, spec: {clusterIP: 10.96.0.1}}`), "trial"); s.Skip != expected {
			t.Errorf("labels %s: got %q, expected %q", labels, s.Skip, expected)
		}
	}
}

func TestLoadBalancer(t *testing.T) {
	s := Service(decode[corev1.Service](t, `
spec:
  type: LoadBalancer
  clusterIP: fd00:96::1
  clusterIPs: ["fd00:96::1", 10.96.0.1]
  externalIPs: ["203.0.113.010", "::ffff:203.0.113.11"]
  loadBalancerSourceRanges: [" 192.0.2.7/24 ", nonsense]
  sessionAffinity: ClientIP
status:
  loadBalancer:
    ingress: [{hostname: lb.example}, {ip: 203.0.113.1, ipMode: Proxy}, {ip: 203.0.113.2}]`), "")
	assertEqual(t, fmt.Sprint(s.ClusterIPs, s.ExternalIPs, s.LoadBalancerIPs, s.HasSourceRanges, s.SourceRanges, s.AffinityTimeout),
		"[fd00:96::1 10.96.0.1] [203.0.113.10 203.0.113.11] [203.0.113.2] true [192.0.2.0/24] 3h0m0s")
}

func TestSlice(t *testing.T) {
	s := Slice(decode[discoveryv1.EndpointSlice](t, `
metadata: {labels: {kubernetes.io/service-name: web}}
addressType: IPv4
ports: [{name: "", port: 8080}, {port: 1}, {name: all}, {name: zero, port: 0}]
endpoints:
- {addresses: [10.244.0.1, 10.244.0.9], nodeName: here}
- {addresses: [10.244.0.2], conditions: {ready: false}}
- {addresses: ["fd00::1"]}
- {addresses: []}`), "here")
	got := []string{fmt.Sprint(s.Ports)}
	for _, e := range s.Endpoints {
		got = append(got, fmt.Sprint(e.Addr, *e.EndpointAttributes))
	}
	assertEqual(t, strings.Join(got, " "), "[{ tcp 8080}] 10.244.0.1 {true true true false <nil>} 10.244.0.2 {false false true false <nil>}")
}

func TestOnlyEqualEndpointAttributesAreShared(t *testing.T) {
	s := Slice(decode[discoveryv1.EndpointSlice](t, `
metadata: {labels: {kubernetes.io/service-name: web}}
addressType: IPv4
endpoints:
- {addresses: [10.244.0.1], hints: {forZones: [{name: a}]}}
- {addresses: [10.244.0.2], hints: {forZones: [{name: b}]}}
- {addresses: [10.244.0.3], hints: {forZones: [{name: a}], forNodes: [{name: here}]}}
- {addresses: [10.244.0.4], hints: {forZones: [{name: a}]}, conditions: {terminating: true}}
- {addresses: [10.244.0.5]}
- {addresses: [10.244.0.6], hints: {forZones: [{name: a}]}}
- {addresses: [10.244.0.7]}`), "here")
	var firstAlike []int
	for _, e := range s.Endpoints {
		firstAlike = append(firstAlike, slices.IndexFunc(s.Endpoints, func(other model.Endpoint) bool { return other.EndpointAttributes == e.EndpointAttributes }))
	}
	assertEqual(t, fmt.Sprint(firstAlike), "[0 1 2 3 4 0 4]")
}

func TestNode(t *testing.T) {
	n := Node(decode[corev1.Node](t, `
metadata: {labels: {topology.kubernetes.io/zone: east}}
spec: {podCIDR: 10.244.1.0/24, taints: [{key: ToBeDeletedByClusterAutoscaler}]}
status:
  addresses:
  - {type: Hostname, address: here}
  - {type: ExternalIP, address: 198.51.100.1}
  - {type: ExternalIP, address: "2001:db8::1"}
  - {type: InternalIP, address: 192.0.2.1}`))
	assertEqual(t, fmt.Sprint(*n), "{true east [192.0.2.1 2001:db8::1] [10.244.1.0/24] true}")
}
