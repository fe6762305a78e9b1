package manifest

import (
	"cmp"
	"fmt"
	"strings"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/validation"
	"k8s.io/apimachinery/pkg/util/validation/field"
	netutils "k8s.io/utils/net"

	"sluice/internal/source"
)

const maxAffinitySeconds = 86400

func convertService(v *validator, data []byte) {
	var service corev1.Service
	if !v.unmarshal(data, &service) {
		return
	}
	v.validateMetadata(&service.ObjectMeta, validation.IsDNS1123Label)
	s := &service.Spec
	s.Type = cmp.Or(s.Type, corev1.ServiceTypeClusterIP)
	validateOneOf(v, specPath.Child("type"), s.Type,
		corev1.ServiceTypeClusterIP, corev1.ServiceTypeNodePort, corev1.ServiceTypeLoadBalancer, corev1.ServiceTypeExternalName)
	v.object.service = source.Skipped(&service, v.proxyName)
	if v.object.service != nil {
		return
	}
	if v.placeholders != nil {
		v.placeholders.fill(&service)
	}
	if v.details != nil {
		v.details.AddService(&service)
	}
	v.validateClusterIPs(s)
	v.validateServicePorts(s)
	v.validateTrafficPolicies(s)
	v.validateSessionAffinity(s)
	v.validateExternalAddresses(&service)
	v.object.service = source.Service(&service, v.proxyName)
}

func hasNodePorts(s *corev1.ServiceSpec) bool {
	return s.Type == corev1.ServiceTypeNodePort || s.Type == corev1.ServiceTypeLoadBalancer
}

func (v *validator) validateClusterIPs(s *corev1.ServiceSpec) {
	path, list := specPath.Child("clusterIP"), specPath.Child("clusterIPs")
	switch {
	case s.ClusterIP == "":
		v.addErrors(field.Required(path, "there is no API server to assign one"))
	case len(s.ClusterIPs) > 0 && s.ClusterIPs[0] != s.ClusterIP:
		v.addInvalid(list.Index(0), s.ClusterIPs[0], "must match clusterIP")
	case s.ClusterIP == corev1.ClusterIPNone && (hasNodePorts(s) || len(s.ClusterIPs) > 1):
		v.addInvalid(path, s.ClusterIP, "may not be None with type NodePort or LoadBalancer, or beside an address")
	case s.ClusterIP == corev1.ClusterIPNone:
	case len(s.ClusterIPs) <= 1:
		v.validateIP(path, s.ClusterIP)
		v.validateIPFamilies(s, []string{s.ClusterIP})
	default:
		v.validateDualStack(list, s.ClusterIPs, v.validateIP)
		v.validateIPFamilies(s, s.ClusterIPs)
	}
}

// validateIPFamilies checks that a Service has the addresses that it asks for.
func (v *validator) validateIPFamilies(s *corev1.ServiceSpec, ips []string) {
	for i, family := range s.IPFamilies {
		if i >= len(ips) || family != getIPFamily(ips[i]) {
			v.addInvalid(specPath.Child("ipFamilies").Index(i), string(family), "must be the family of the same entry of clusterIPs")
		}
	}
	if s.IPFamilyPolicy == nil {
		return
	}
	path, policy := specPath.Child("ipFamilyPolicy"), *s.IPFamilyPolicy
	validateOneOf(v, path, policy, corev1.IPFamilyPolicySingleStack, corev1.IPFamilyPolicyPreferDualStack, corev1.IPFamilyPolicyRequireDualStack)
	if policy == corev1.IPFamilyPolicySingleStack && len(ips) > 1 || policy == corev1.IPFamilyPolicyRequireDualStack && len(ips) < 2 {
		v.addInvalid(path, string(policy), "does not fit the number of clusterIPs")
	}
}

func (v *validator) validateServicePorts(s *corev1.ServiceSpec) {
	if len(s.Ports) == 0 && s.ClusterIP != corev1.ClusterIPNone {
		v.addErrors(field.Required(specPath.Child("ports"), ""))
	}
	names, ports, nodePorts := map[string]bool{}, map[string]bool{}, map[string]bool{}
	for i := range s.Ports {
		port, path := &s.Ports[i], specPath.Child("ports").Index(i)
		number := func(path *field.Path, n int32, seen map[string]bool) {
			v.validatePort(path, n)
			key := fmt.Sprintf("%d/%s", n, port.Protocol)
			validateUnique(v, path, seen, key, key)
		}
		v.validatePortName(path.Child("name"), port.Name, len(s.Ports), names)
		v.validateProtocol(path.Child("protocol"), &port.Protocol)
		number(path.Child("port"), port.Port, ports)
		if port.TargetPort.StrVal != "" {
			v.validateFormat(path.Child("targetPort"), port.TargetPort.StrVal, validation.IsValidPortName)
		} else if port.TargetPort.IntVal != 0 {
			v.validatePort(path.Child("targetPort"), port.TargetPort.IntVal)
		}
		switch path := path.Child("nodePort"); {
		case port.NodePort == 0 && s.Type == corev1.ServiceTypeNodePort:
			v.addErrors(field.Required(path, "there is no API server to assign one"))
		case port.NodePort == 0:
		case s.Type == corev1.ServiceTypeClusterIP:
			v.addErrors(field.Forbidden(path, "may not be used when type is ClusterIP"))
		case port.NodePort == s.HealthCheckNodePort:
			v.addInvalid(path, port.NodePort, "is the healthCheckNodePort too")
		default:
			number(path, port.NodePort, nodePorts)
		}
	}
}

func (v *validator) validateTrafficPolicies(s *corev1.ServiceSpec) {
	if s.InternalTrafficPolicy != nil {
		validateOneOf(v, specPath.Child("internalTrafficPolicy"), *s.InternalTrafficPolicy,
			corev1.ServiceInternalTrafficPolicyCluster, corev1.ServiceInternalTrafficPolicyLocal)
	}
	if path, policy := specPath.Child("externalTrafficPolicy"), s.ExternalTrafficPolicy; policy != "" {
		validateOneOf(v, path, policy, corev1.ServiceExternalTrafficPolicyCluster, corev1.ServiceExternalTrafficPolicyLocal)
		if !hasNodePorts(s) && len(s.ExternalIPs) == 0 {
			v.addInvalid(path, string(policy), "may only be set for externally-accessible services")
		}
	}
	if path := specPath.Child("healthCheckNodePort"); s.HealthCheckNodePort != 0 {
		v.validatePort(path, s.HealthCheckNodePort)
		if s.Type != corev1.ServiceTypeLoadBalancer || s.ExternalTrafficPolicy != corev1.ServiceExternalTrafficPolicyLocal {
			v.addInvalid(path, s.HealthCheckNodePort, "may only be set when type is LoadBalancer and externalTrafficPolicy is Local")
		}
	}
}

func (v *validator) validateSessionAffinity(s *corev1.ServiceSpec) {
	s.SessionAffinity = cmp.Or(s.SessionAffinity, corev1.ServiceAffinityNone)
	validateOneOf(v, specPath.Child("sessionAffinity"), s.SessionAffinity, corev1.ServiceAffinityNone, corev1.ServiceAffinityClientIP)
	config := s.SessionAffinityConfig
	if s.SessionAffinity == corev1.ServiceAffinityNone || config == nil || config.ClientIP == nil || config.ClientIP.TimeoutSeconds == nil {
		return
	}
	if seconds := *config.ClientIP.TimeoutSeconds; seconds < 1 || seconds > maxAffinitySeconds {
		v.addInvalid(specPath.Child("sessionAffinityConfig", "clientIP", "timeoutSeconds"), seconds, validation.InclusiveRangeError(1, maxAffinitySeconds))
	}
}

func (v *validator) validateExternalAddresses(service *corev1.Service) {
	s := &service.Spec
	for i, ip := range s.ExternalIPs {
		path := specPath.Child("externalIPs").Index(i)
		v.validateRoutableIP(path, ip)
		if netutils.ParseIPSloppy(ip).IsLoopback() {
			v.addInvalid(path, ip, "may not be in the loopback range")
		}
	}
	ranges, ingresses := specPath.Child("loadBalancerSourceRanges"), field.NewPath("status", "loadBalancer", "ingress")
	balancerOnly := func(path *field.Path, entries int) {
		if entries > 0 && s.Type != corev1.ServiceTypeLoadBalancer {
			v.addErrors(field.Forbidden(path, "may only be used when type is LoadBalancer"))
		}
	}
	balancerOnly(ranges, len(s.LoadBalancerSourceRanges))
	if !v.fromAPIServer { // older API servers leave the status behind when the type changes
		balancerOnly(ingresses, len(service.Status.LoadBalancer.Ingress))
	}
	for i, text := range s.LoadBalancerSourceRanges {
		v.validateCIDR(ranges.Index(i), strings.TrimSpace(text))
	}
	for i, ingress := range service.Status.LoadBalancer.Ingress {
		if ingress.IP != "" || ingress.IPMode != nil {
			v.validateIP(ingresses.Index(i).Child("ip"), ingress.IP)
		}
		if ingress.IPMode != nil {
			validateOneOf(v, ingresses.Index(i).Child("ipMode"), *ingress.IPMode, corev1.LoadBalancerIPModeVIP, corev1.LoadBalancerIPModeProxy)
		}
	}
}
