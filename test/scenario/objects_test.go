//go:build linux

package scenario

import (
	"bytes"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/yaml"

	"sluice/internal/linux/testbed"
	"sluice/internal/model"
)

const (
	manifestsFile = "manifests.yaml"
	servicePort   = 80

	// A Service's number ends each of its addresses, and is added to these.
	nodePortBase   = 30000
	healthPortBase = 31000
)

var (
	clusterIPs  = testbed.MustPrefixes("10.96.0.0/24", "fd00:96::/112")
	externalIPs = testbed.MustPrefixes("198.51.100.0/24", "2001:db8:e::/64")
	balancerIPs = testbed.MustPrefixes("203.0.113.0/24", "2001:db8:1b::/64")

	protocols = []testbed.Protocol{testbed.TCP, testbed.UDP, testbed.SCTP}
)

// objects is what the proxies' manifests hold.
type objects struct {
	documents map[string][]any // by a key such as service/web; each is an object, or text
	names     []string         // of Services, in the order of their first mention
	version   int
	beaconEnd *testbed.Host
}

func newObjects(beaconEnd *testbed.Host) *objects {
	return &objects{documents: map[string][]any{}, beaconEnd: beaconEnd}
}

func (o *objects) getServiceNumber(service string) int {
	if !slices.Contains(o.names, service) {
		o.names = append(o.names, service)
	}
	return 1 + slices.Index(o.names, service)
}

func toStrings[T fmt.Stringer](values []T) (list []string) {
	for _, value := range values {
		list = append(list, value.String())
	}
	return list
}

func (o *objects) setNode(n *testbed.Node, zone string) {
	node := corev1.Node{
		TypeMeta:   metav1.TypeMeta{APIVersion: "v1", Kind: "Node"},
		ObjectMeta: metav1.ObjectMeta{Name: n.Name, Labels: map[string]string{corev1.LabelTopologyZone: zone}},
		Spec:       corev1.NodeSpec{PodCIDR: n.PodCIDR[0].String(), PodCIDRs: toStrings(n.PodCIDR[:])},
	}
	for _, addr := range n.IP {
		node.Status.Addresses = append(node.Status.Addresses, corev1.NodeAddress{Type: corev1.NodeInternalIP, Address: addr.String()})
	}
	o.documents["node/"+n.Name] = []any{node}
}

// serviceFields is what a scenario may say of a Service: its spec, and a little more.
type serviceFields struct {
	corev1.ServiceSpec
	Labels      map[string]string          `json:"labels"`
	Annotations map[string]string          `json:"annotations"`
	IPMode      *corev1.LoadBalancerIPMode `json:"ipMode"`
}

func newService(name string, ips testbed.Addrs, port int, protocols ...testbed.Protocol) corev1.Service {
	service := corev1.Service{
		TypeMeta:   metav1.TypeMeta{APIVersion: "v1", Kind: "Service"},
		ObjectMeta: metav1.ObjectMeta{Name: name},
		Spec:       corev1.ServiceSpec{ClusterIPs: toStrings(ips[:])},
	}
	for _, protocol := range protocols {
		service.Spec.Ports = append(service.Spec.Ports,
			corev1.ServicePort{Name: strings.ToLower(string(protocol)), Protocol: corev1.Protocol(protocol), Port: int32(port)})
	}
	return service
}

func (o *objects) setService(name, overrides string, protocols []testbed.Protocol) error {
	number := o.getServiceNumber(name)
	service := newService(name, clusterIPs.Numbered(number), servicePort, protocols...)
	fields := serviceFields{ServiceSpec: service.Spec}
	if err := yaml.UnmarshalStrict([]byte(overrides), &fields); err != nil {
		return err
	}
	service.Spec, service.Labels, service.Annotations = fields.ServiceSpec, fields.Labels, fields.Annotations
	service.Spec.ClusterIP = service.Spec.ClusterIPs[0]
	service.CreationTimestamp = metav1.NewTime(time.Date(2020, 1, number, 0, 0, 0, 0, time.UTC))
	if service.Spec.Type == corev1.ServiceTypeNodePort || service.Spec.Type == corev1.ServiceTypeLoadBalancer {
		addExternalFrontends(&service, number, fields.IPMode)
	}
	o.documents["service/"+name] = []any{service}
	return nil
}

// addExternalFrontends gives a Service every external frontend that its type allows.
func addExternalFrontends(service *corev1.Service, number int, ipMode *corev1.LoadBalancerIPMode) {
	spec := &service.Spec
	for i := range spec.Ports {
		spec.Ports[i].NodePort = int32(nodePortBase + number)
	}
	if external := externalIPs.Numbered(number); spec.ExternalIPs == nil {
		spec.ExternalIPs = toStrings(external[:])
	}
	if spec.Type != corev1.ServiceTypeLoadBalancer {
		return
	}
	for _, addr := range balancerIPs.Numbered(number) {
		status := &service.Status.LoadBalancer
		status.Ingress = append(status.Ingress, corev1.LoadBalancerIngress{IP: addr.String(), IPMode: ipMode})
	}
	if spec.ExternalTrafficPolicy == corev1.ServiceExternalTrafficPolicyLocal {
		spec.HealthCheckNodePort = int32(healthPortBase + number)
	}
}

// endpoint is an endpoint in both families.
type endpoint struct {
	discoveryv1.Endpoint
	addrs  testbed.Addrs
	weight string // of its slice; empty for none
}

// parseEndpoint reads a word such as a1:terminating:zone=a.
func (w *testEnv) parseEndpoint(word string) (endpoint, error) {
	parts := strings.Split(word, ":")
	host, err := findByName("host", w.hosts, parts[0])
	if err != nil {
		return endpoint{}, err
	}
	e := endpoint{addrs: host.IP}
	if host.Node != nil {
		e.NodeName = &host.Node.Name
	} else if w.nodes[host.Name] != nil {
		e.NodeName = &host.Name
	}
	var hints discoveryv1.EndpointHints
	for _, mark := range parts[1:] {
		switch key, value, _ := strings.Cut(mark, "="); key {
		case "unready":
			e.Conditions = discoveryv1.EndpointConditions{Ready: new(false), Serving: new(false)}
		case "terminating":
			e.Conditions = discoveryv1.EndpointConditions{Ready: new(false), Serving: new(true), Terminating: new(true)}
		case "stopped":
			e.Conditions = discoveryv1.EndpointConditions{Ready: new(false), Serving: new(false), Terminating: new(true)}
		case "weight":
			e.weight = value
		case "zone":
			hints.ForZones, e.Hints = append(hints.ForZones, discoveryv1.ForZone{Name: value}), &hints
		case "node":
			hints.ForNodes, e.Hints = append(hints.ForNodes, discoveryv1.ForNode{Name: value}), &hints
		default:
			return endpoint{}, fmt.Errorf("%s: unknown mark %q", word, mark)
		}
	}
	return e, nil
}

// newSlices returns a slice for each family and weight.
func newSlices(service string, endpoints []endpoint) (list []any) {
	byWeight := map[string][]endpoint{"": nil}
	for _, e := range endpoints {
		byWeight[e.weight] = append(byWeight[e.weight], e)
	}
	for _, weight := range slices.Sorted(maps.Keys(byWeight)) {
		list = append(list, newWeightedSlices(service, weight, byWeight[weight])...)
	}
	return list
}

func newWeightedSlices(service, weight string, endpoints []endpoint) (list []any) {
	for _, f := range testbed.Families {
		slice := discoveryv1.EndpointSlice{
			TypeMeta: metav1.TypeMeta{APIVersion: "discovery.k8s.io/v1", Kind: "EndpointSlice"},
			ObjectMeta: metav1.ObjectMeta{
				Name: service + "-" + strings.ToLower(f.String()) + weight, Labels: map[string]string{discoveryv1.LabelServiceName: service},
			},
			AddressType: discoveryv1.AddressType(f.String()),
		}
		if weight != "" {
			slice.Annotations = map[string]string{model.WeightAnnotation: weight}
		}
		for _, protocol := range protocols {
			slice.Ports = append(slice.Ports, discoveryv1.EndpointPort{
				Name: new(strings.ToLower(string(protocol))), Protocol: new(corev1.Protocol(protocol)), Port: new(int32(backendPort)),
			})
		}
		for _, e := range endpoints {
			e.Addresses = []string{e.addrs[f].String()}
			slice.Endpoints = append(slice.Endpoints, e.Endpoint)
		}
		list = append(list, slice)
	}
	return list
}

var sentinelIPs = clusterIPs.Numbered(250)

// getSentinelTargets returns the frontends that only the latest version has.
func (o *objects) getSentinelTargets() (targets []testbed.Target) {
	for _, addr := range sentinelIPs {
		targets = append(targets, testbed.To(testbed.TCP, addr, uint16(o.version)))
	}
	return targets
}

func (o *objects) nextVersion() {
	o.version++
	sentinel := newService("beacon", sentinelIPs, o.version, testbed.TCP)
	sentinel.Spec.ClusterIP = sentinel.Spec.ClusterIPs[0]
	sentinel.Annotations = map[string]string{model.FailoverAnnotation: "false"} // or each port that it leaves would be remembered
	o.documents["beacon"] = append(newSlices("beacon", []endpoint{{addrs: o.beaconEnd.IP}}), sentinel)
}

func (o *objects) renderManifests() ([]byte, error) {
	var documents [][]byte
	for _, key := range slices.Sorted(maps.Keys(o.documents)) {
		for _, object := range o.documents[key] {
			text, isText := object.([]byte)
			if !isText {
				var err error
				if text, err = yaml.Marshal(object); err != nil {
					return nil, err
				}
			}
			documents = append(documents, text)
		}
	}
	return bytes.Join(documents, []byte("---\n")), nil
}
