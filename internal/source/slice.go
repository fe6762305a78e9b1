package source

import (
	"time"

	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	"k8s.io/utils/ptr"

	"sluice/internal/model"
	"sluice/internal/netutil"
)

var addressFamilies = map[discoveryv1.AddressType]netutil.IPFamily{
	discoveryv1.AddressTypeIPv4: netutil.IPv4,
	discoveryv1.AddressTypeIPv6: netutil.IPv6,
}

// Slice converts an EndpointSlice that has the API server's defaults, as the
// named node sees it. It returns nil for one that serves no proxied Service.
func Slice(slice *discoveryv1.EndpointSlice, nodeName string) *model.EndpointSlice {
	service := slice.Labels[discoveryv1.LabelServiceName]
	family, isIP := addressFamilies[slice.AddressType]
	if _, headless := slice.Labels[corev1.IsHeadlessService]; headless || service == "" || !isIP {
		return nil
	}
	record := &model.EndpointSlice{
		Name:        NameOf(slice),
		Service:     service,
		Family:      family,
		Ports:       convertSlicePorts(slice.Ports),
		Endpoints:   make([]model.Endpoint, 0, len(slice.Endpoints)),
		Annotations: parseSliceAnnotations(slice.Annotations),
	}
	if text, ok := slice.Annotations[corev1.EndpointsLastChangeTriggerTime]; ok {
		record.TriggerTime, _ = time.Parse(time.RFC3339Nano, text) // it feeds only a metric
	}
	kinds := make([]*model.EndpointAttributes, 0, 8)
	for i := range slice.Endpoints {
		e := &slice.Endpoints[i]
		if len(e.Addresses) == 0 {
			continue
		}
		if addr, err := netutil.ParseAddrSloppy(e.Addresses[0]); err == nil && netutil.GetIPFamily(addr) == family {
			record.Endpoints = append(record.Endpoints, model.Endpoint{Addr: addr, EndpointAttributes: internAttributes(&kinds, convertAttributes(e, nodeName))})
		}
	}
	return record
}

func convertSlicePorts(ports []discoveryv1.EndpointPort) []model.SlicePort {
	records := make([]model.SlicePort, 0, len(ports))
	for _, port := range ports {
		protocol, known := protocols[ptr.Deref(port.Protocol, corev1.ProtocolTCP)]
		if number := convertPortNumber(ptr.Deref(port.Port, 0)); known && number != 0 && port.Name != nil {
			records = append(records, model.SlicePort{Name: *port.Name, Protocol: protocol, Port: number})
		}
	}
	return records
}

func convertAttributes(e *discoveryv1.Endpoint, nodeName string) model.EndpointAttributes {
	return model.EndpointAttributes{
		Local:       e.NodeName != nil && *e.NodeName == nodeName,
		Ready:       ptr.Deref(e.Conditions.Ready, true),
		Serving:     ptr.Deref(e.Conditions.Serving, true),
		Terminating: ptr.Deref(e.Conditions.Terminating, false),
		Hints:       convertHints(e.Hints),
	}
}

// internAttributes returns one of the known attributes if it is the same. It remembers only as many as fit, to keep the search short.
func internAttributes(known *[]*model.EndpointAttributes, attributes model.EndpointAttributes) *model.EndpointAttributes {
	for _, other := range *known {
		if other.Equal(attributes) {
			return other
		}
	}
	fresh := new(attributes)
	if len(*known) < cap(*known) {
		*known = append(*known, fresh)
	}
	return fresh
}

func convertHints(h *discoveryv1.EndpointHints) *model.Hints {
	if h == nil {
		return nil
	}
	record := &model.Hints{}
	for _, node := range h.ForNodes {
		record.Nodes = append(record.Nodes, node.Name)
	}
	for _, zone := range h.ForZones {
		record.Zones = append(record.Zones, zone.Name)
	}
	return record
}
