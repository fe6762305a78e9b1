package source

import (
	"net/netip"

	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/util/intstr"
	"k8s.io/utils/ptr"

	"sluice/internal/model"
	"sluice/internal/netutil"
)

// DetailsQuery selects the Services whose details are fetched. The result may have others too.
type DetailsQuery struct {
	Services []model.Name
	SpecOf   model.Name // unless zero, the one of them whose Spec is needed
}

// Details holds the fields that the commands show and the plan does not need. The agent does not keep them.
type Details map[model.Name]*ServiceDetails

// ServiceDetails are the details of one Service.
type ServiceDetails struct {
	Spec   *ServiceSpec // nil if it was not fetched
	Owners map[netip.Addr]EndpointOwner
}

// ServiceSpec has the fields from which Kubernetes derives a Service's EndpointSlices.
type ServiceSpec struct {
	Selector string // empty for none
	Ports    []PortSpec
}

// PortSpec is the entry of spec.ports with the same index.
type PortSpec struct {
	Name       string
	TargetPort intstr.IntOrString
}

// EndpointOwner names an endpoint's pod and node. Either may be empty.
type EndpointOwner struct{ Pod, Node string }

// GetOwner returns the zero value for an unknown endpoint. d may be nil.
func (d Details) GetOwner(service model.Name, addr netip.Addr) EndpointOwner {
	if details := d[service]; details != nil {
		return details.Owners[addr]
	}
	return EndpointOwner{}
}

// GetSpec returns nil if the spec was not fetched. d may be nil.
func (d Details) GetSpec(service model.Name) *ServiceSpec {
	if details := d[service]; details != nil {
		return details.Spec
	}
	return nil
}

func (d Details) ensureService(name model.Name) *ServiceDetails {
	if d[name] == nil {
		d[name] = &ServiceDetails{Owners: map[netip.Addr]EndpointOwner{}}
	}
	return d[name]
}

// AddService records a Service's spec.
func (d Details) AddService(service *corev1.Service) {
	spec := &ServiceSpec{Selector: labels.Set(service.Spec.Selector).String()}
	for _, port := range service.Spec.Ports {
		if port.TargetPort.StrVal == "" && port.TargetPort.IntVal == 0 { // a manifest lacks the API server's default
			port.TargetPort = intstr.FromInt32(port.Port)
		}
		spec.Ports = append(spec.Ports, PortSpec{Name: port.Name, TargetPort: port.TargetPort})
	}
	d.ensureService(NameOf(service)).Spec = spec
}

// AddSlice records the owners of a slice's endpoints.
func (d Details) AddSlice(slice *discoveryv1.EndpointSlice) {
	owners := d.ensureService(model.Name{Namespace: slice.Namespace, Name: slice.Labels[discoveryv1.LabelServiceName]}).Owners
	for i := range slice.Endpoints {
		e := &slice.Endpoints[i]
		owner := EndpointOwner{Node: ptr.Deref(e.NodeName, "")}
		if e.TargetRef != nil && e.TargetRef.Kind == "Pod" {
			owner.Pod = e.TargetRef.Name
		}
		if len(e.Addresses) == 0 || owner == (EndpointOwner{}) {
			continue
		}
		// A terminated pod's address may already be its successor's.
		if addr, err := netutil.ParseAddrSloppy(e.Addresses[0]); err == nil && (owners[addr].Pod == "" || ptr.Deref(e.Conditions.Ready, true)) {
			owners[addr] = owner
		}
	}
}
