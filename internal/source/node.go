package source

import (
	"slices"

	corev1 "k8s.io/api/core/v1"
	networkingv1 "k8s.io/api/networking/v1"

	"sluice/internal/model"
)

const taintScaleDown = "ToBeDeletedByClusterAutoscaler"

// Node converts the proxy's own Node.
func Node(node *corev1.Node) *model.Node {
	var addresses []string
	for _, kind := range []corev1.NodeAddressType{corev1.NodeInternalIP, corev1.NodeExternalIP} {
		for _, address := range node.Status.Addresses {
			if address.Type == kind {
				addresses = append(addresses, address.Address)
			}
		}
	}
	podCIDRs := node.Spec.PodCIDRs
	if len(podCIDRs) == 0 {
		podCIDRs = []string{node.Spec.PodCIDR}
	}
	return &model.Node{
		Exists:   true,
		Zone:     node.Labels[corev1.LabelTopologyZone],
		IPs:      firstOfEachFamily(parseAddrs(addresses)),
		PodCIDRs: parsePrefixes(podCIDRs),
		Ineligible: node.DeletionTimestamp != nil ||
			slices.ContainsFunc(node.Spec.Taints, func(t corev1.Taint) bool { return t.Key == taintScaleDown }),
	}
}

// NodeAddrs converts any Node to its IP addresses.
func NodeAddrs(node *corev1.Node) *model.NodeAddrs {
	var addresses []string
	for _, address := range node.Status.Addresses {
		if address.Type == corev1.NodeInternalIP || address.Type == corev1.NodeExternalIP {
			addresses = append(addresses, address.Address)
		}
	}
	return &model.NodeAddrs{Name: NameOf(node), Addrs: parseAddrs(addresses)}
}

// ServiceCIDR converts a ServiceCIDR.
func ServiceCIDR(cidr *networkingv1.ServiceCIDR) *model.ServiceCIDR {
	return &model.ServiceCIDR{Name: NameOf(cidr), Prefixes: parsePrefixes(cidr.Spec.CIDRs)}
}
