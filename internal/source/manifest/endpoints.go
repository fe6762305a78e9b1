package manifest

import (
	"fmt"
	"log/slog"
	"slices"

	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	"k8s.io/apimachinery/pkg/util/validation"
	"k8s.io/apimachinery/pkg/util/validation/field"
	"k8s.io/utils/ptr"

	"sluice/internal/source"
)

const maxSliceEndpoints = 1000

var sliceControllers = []string{"endpointslice-controller.k8s.io", "endpointslicemirroring-controller.k8s.io"}

func convertSlice(v *validator, data []byte) {
	var slice discoveryv1.EndpointSlice
	if !v.unmarshal(data, &slice) {
		return
	}
	v.validateMetadata(&slice.ObjectMeta, validation.IsDNS1123Subdomain)
	validateOneOf(v, field.NewPath("addressType"), slice.AddressType,
		discoveryv1.AddressTypeIPv4, discoveryv1.AddressTypeIPv6, discoveryv1.AddressTypeFQDN)
	names := map[string]bool{}
	for i := range slice.Ports {
		port, path := &slice.Ports[i], field.NewPath("ports").Index(i)
		port.Name, port.Protocol = new(ptr.Deref(port.Name, "")), new(ptr.Deref(port.Protocol, ""))
		if *port.Name != "" {
			v.validateFormat(path.Child("name"), *port.Name, validation.IsDNS1123Label)
		}
		validateUnique(v, path.Child("name"), names, *port.Name, *port.Name)
		v.validateProtocol(path.Child("protocol"), port.Protocol)
		if port.Port != nil && !v.fromAPIServer {
			v.validatePort(path.Child("port"), *port.Port)
		}
	}
	path := field.NewPath("endpoints")
	if len(slice.Endpoints) > maxSliceEndpoints {
		v.addErrors(field.TooMany(path, len(slice.Endpoints), maxSliceEndpoints))
	}
	for i := range slice.Endpoints {
		v.validateEndpoint(path.Index(i), &slice.Endpoints[i], slice.AddressType)
	}
	service := slice.Labels[discoveryv1.LabelServiceName]
	if service == "" {
		slog.Warn("An EndpointSlice serves nothing without the label "+discoveryv1.LabelServiceName, "file", v.path, "object", v.object.id)
	}
	if slices.Contains(sliceControllers, slice.Labels[discoveryv1.LabelManagedBy]) {
		v.object.supersedes = service
	}
	v.addSlice(&slice)
}

func (v *validator) addSlice(slice *discoveryv1.EndpointSlice) {
	if record := source.Slice(slice, v.nodeName); record != nil {
		v.object.slices = append(v.object.slices, record)
	}
	if v.details != nil {
		v.details.AddSlice(slice)
	}
}

func (v *validator) validateEndpoint(path *field.Path, e *discoveryv1.Endpoint, addressType discoveryv1.AddressType) {
	if len(e.Addresses) == 0 {
		v.addErrors(field.Required(path.Child("addresses"), "must contain at least 1 address"))
	}
	if addressType == discoveryv1.AddressTypeIPv4 || addressType == discoveryv1.AddressTypeIPv6 {
		for i, address := range e.Addresses {
			path, problems := path.Child("addresses").Index(i), len(v.errs)
			v.validateRoutableIP(path, address)
			if problems == len(v.errs) && string(getIPFamily(address)) != string(addressType) {
				v.addInvalid(path, address, "must be an "+string(addressType)+" address")
			}
		}
	}
	v.validateEndpointNode(path, e.NodeName)
	if e.Hints == nil {
		return
	}
	for i, zone := range e.Hints.ForZones {
		v.validateFormat(path.Child("hints", "forZones").Index(i).Child("name"), zone.Name, validation.IsValidLabelValue)
	}
	for i, node := range e.Hints.ForNodes {
		v.validateFormat(path.Child("hints", "forNodes").Index(i).Child("name"), node.Name, validation.IsDNS1123Subdomain)
	}
}

func (v *validator) validateEndpointNode(path *field.Path, name *string) {
	if name != nil {
		v.validateFormat(path.Child("nodeName"), *name, validation.IsDNS1123Subdomain)
	}
}

// convertEndpoints mirrors each subset into a slice for each of its families.
//
//nolint:staticcheck // Endpoints is deprecated, but people have it in their files
func convertEndpoints(v *validator, data []byte) {
	var endpoints corev1.Endpoints
	if !v.unmarshal(data, &endpoints) {
		return
	}
	v.validateMetadata(&endpoints.ObjectMeta, validation.IsDNS1123Subdomain)
	_, isLock := endpoints.Annotations["control-plane.alpha.kubernetes.io/leader"]
	mirrored := !isLock && endpoints.Labels[discoveryv1.LabelSkipMirror] != "true"
	if endpoints.Labels == nil {
		endpoints.Labels = map[string]string{}
	}
	endpoints.Labels[discoveryv1.LabelServiceName] = endpoints.Name
	for i, subset := range endpoints.Subsets {
		path := field.NewPath("subsets").Index(i)
		if len(subset.Addresses)+len(subset.NotReadyAddresses) == 0 {
			v.addErrors(field.Required(path, "must specify addresses or notReadyAddresses"))
		}
		ports := v.mirrorPorts(path.Child("ports"), subset.Ports)
		byFamily := map[corev1.IPFamily][]discoveryv1.Endpoint{}
		v.mirrorAddresses(path.Child("addresses"), subset.Addresses, true, byFamily)
		v.mirrorAddresses(path.Child("notReadyAddresses"), subset.NotReadyAddresses, false, byFamily)
		for _, family := range []corev1.IPFamily{corev1.IPv4Protocol, corev1.IPv6Protocol} {
			slice := discoveryv1.EndpointSlice{
				ObjectMeta: endpoints.ObjectMeta, AddressType: discoveryv1.AddressType(family), Ports: ports, Endpoints: byFamily[family],
			}
			slice.Name = fmt.Sprintf("%s:%d:%s", endpoints.Name, i, family) // no real slice has a colon
			if mirrored && len(slice.Endpoints) > 0 {
				v.addSlice(&slice)
			}
		}
	}
}

func (v *validator) mirrorPorts(path *field.Path, ports []corev1.EndpointPort) []discoveryv1.EndpointPort {
	var mirrored []discoveryv1.EndpointPort
	names := map[string]bool{}
	for i, port := range ports {
		v.validatePortName(path.Index(i).Child("name"), port.Name, len(ports), names)
		v.validateProtocol(path.Index(i).Child("protocol"), &port.Protocol)
		v.validatePort(path.Index(i).Child("port"), port.Port)
		mirrored = append(mirrored, discoveryv1.EndpointPort{Name: &port.Name, Protocol: &port.Protocol, Port: &port.Port})
	}
	return mirrored
}

func (v *validator) mirrorAddresses(path *field.Path, addresses []corev1.EndpointAddress, ready bool, into map[corev1.IPFamily][]discoveryv1.Endpoint) {
	for i, address := range addresses {
		v.validateRoutableIP(path.Index(i).Child("ip"), address.IP)
		v.validateEndpointNode(path.Index(i), address.NodeName)
		family := getIPFamily(address.IP)
		into[family] = append(into[family], discoveryv1.Endpoint{
			Addresses: []string{address.IP}, NodeName: address.NodeName, TargetRef: address.TargetRef,
			Conditions: discoveryv1.EndpointConditions{Ready: &ready},
		})
	}
}
