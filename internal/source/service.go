package source

import (
	"net/netip"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/utils/ptr"

	"sluice/internal/model"
	"sluice/internal/netutil"
)

// LabelProxyName names the proxy that serves a Service in place of the default one.
const LabelProxyName = "service.kubernetes.io/service-proxy-name"

// NameOf returns an object's name.
func NameOf(object metav1.Object) model.Name {
	return model.Name{Namespace: object.GetNamespace(), Name: object.GetName()}
}

// Skipped returns the record of a Service that is not Sluice's to serve, whatever else it says, or nil.
// proxyName is the value of LabelProxyName that selects this proxy, or empty for the node's default proxy.
func Skipped(service *corev1.Service, proxyName string) *model.Service {
	if value, isLabelled := service.Labels[LabelProxyName]; value != proxyName || isLabelled && proxyName == "" {
		return &model.Service{Name: NameOf(service), Skip: model.OtherProxy}
	}
	if service.Spec.Type == corev1.ServiceTypeExternalName {
		return &model.Service{Name: NameOf(service), Skip: model.ExternalName}
	}
	return nil
}

// Service converts a Service that has the API server's defaults.
func Service(service *corev1.Service, proxyName string) *model.Service {
	if skipped := Skipped(service, proxyName); skipped != nil {
		return skipped
	}
	spec := &service.Spec
	record := &model.Service{
		Name:            NameOf(service),
		UID:             string(service.UID),
		Created:         service.CreationTimestamp.Time,
		ClusterIPs:      firstOfEachFamily(parseAddrs(append([]string{spec.ClusterIP}, spec.ClusterIPs...))),
		ExternalIPs:     parseAddrs(spec.ExternalIPs),
		Ports:           convertServicePorts(spec.Ports),
		InternalLocal:   ptr.Deref(spec.InternalTrafficPolicy, "") == corev1.ServiceInternalTrafficPolicyLocal,
		ExternalLocal:   spec.ExternalTrafficPolicy == corev1.ServiceExternalTrafficPolicyLocal,
		AffinityTimeout: getSessionAffinityTimeout(spec),
	}
	if len(record.ClusterIPs) == 0 {
		return &model.Service{Name: record.Name, Skip: model.Headless}
	}
	record.Annotations = parseServiceAnnotations(service.Annotations, record.Ports)
	if spec.Type == corev1.ServiceTypeLoadBalancer {
		record.LoadBalancerIPs = listLoadBalancerIPs(service.Status.LoadBalancer.Ingress)
		record.HasSourceRanges = len(spec.LoadBalancerSourceRanges) > 0
		record.SourceRanges = parsePrefixes(spec.LoadBalancerSourceRanges)
		if record.ExternalLocal {
			record.HealthCheckPort = convertPortNumber(spec.HealthCheckNodePort)
		}
	}
	return record
}

func convertServicePorts(ports []corev1.ServicePort) []model.ServicePort {
	records := make([]model.ServicePort, 0, len(ports))
	for _, port := range ports {
		protocol, known := protocols[port.Protocol]
		if number := convertPortNumber(port.Port); known && number != 0 {
			records = append(records, model.ServicePort{
				Name: port.Name, Protocol: protocol, Port: number, NodePort: convertPortNumber(port.NodePort),
			})
		}
	}
	return records
}

func getSessionAffinityTimeout(spec *corev1.ServiceSpec) time.Duration {
	if spec.SessionAffinity != corev1.ServiceAffinityClientIP {
		return 0
	}
	seconds := corev1.DefaultClientIPServiceAffinitySeconds
	if config := spec.SessionAffinityConfig; config != nil && config.ClientIP != nil {
		seconds = ptr.Deref(config.ClientIP.TimeoutSeconds, seconds)
	}
	return time.Duration(seconds) * time.Second
}

func listLoadBalancerIPs(ingresses []corev1.LoadBalancerIngress) []netip.Addr {
	var addrs []netip.Addr
	for _, ingress := range ingresses {
		addr, err := netutil.ParseAddrSloppy(ingress.IP)
		if err == nil && ptr.Deref(ingress.IPMode, corev1.LoadBalancerIPModeVIP) == corev1.LoadBalancerIPModeVIP {
			addrs = append(addrs, addr)
		}
	}
	return addrs
}
