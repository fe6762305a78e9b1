package manifest

import (
	"encoding/json"
	"errors"
	"fmt"
	"reflect"
	"strings"

	corev1 "k8s.io/api/core/v1"
	networkingv1 "k8s.io/api/networking/v1"
	"k8s.io/apimachinery/pkg/util/validation"
	"k8s.io/apimachinery/pkg/util/validation/field"

	"sluice/internal/model"
	"sluice/internal/source"
)

const (
	kindService   = "Service"
	kindSlice     = "EndpointSlice"
	kindEndpoints = "Endpoints"
	kindNode      = "Node"
	kindCIDR      = "ServiceCIDR"
)

// id identifies an object among all files.
type id struct {
	kind string
	name model.Name
}

func (i id) String() string {
	return fmt.Sprintf("%s %q", i.kind, strings.TrimPrefix(i.name.String(), "/"))
}

// object is a manifest, converted to what the plan takes from it, which may be nothing.
type object struct {
	id
	service   *model.Service
	slices    []*model.EndpointSlice
	node      *model.Node // only for the proxy's own
	nodeAddrs *model.NodeAddrs
	cidr      *model.ServiceCIDR
	// supersedes names the Endpoints that say the same as this slice, which a controller wrote.
	supersedes string
}

func (o *object) equal(other *object) bool { return o == other || reflect.DeepEqual(o, other) }

type kind struct {
	name       string
	apiVersion string
	namespaced bool
	convert    func(v *validator, data []byte)
}

var kinds = []kind{
	{kindService, "v1", true, convertService},
	{kindSlice, "discovery.k8s.io/v1", true, convertSlice},
	{kindEndpoints, "v1", true, convertEndpoints},
	{kindNode, "v1", false, convertNode},
	{kindCIDR, "networking.k8s.io/v1", false, convertServiceCIDR},
}

// findKind returns nil for a kind to ignore, and an error for what looks like a typo.
func findKind(apiVersion, name string) (*kind, error) {
	if name == "" {
		return nil, errors.New("kind: Required value")
	}
	group, _, _ := strings.Cut(apiVersion, "/")
	for i := range kinds {
		k := &kinds[i]
		ownGroup, _, _ := strings.Cut(k.apiVersion, "/")
		switch {
		case name == k.name && (apiVersion == k.apiVersion || name == kindCIDR && apiVersion == "networking.k8s.io/v1beta1"):
			return k, nil
		// Custom resources have a dot in their group, and may share a name: Knative has a Service.
		case name == k.name && (!strings.Contains(group, ".") || isSimilar(group, ownGroup)):
			return nil, fmt.Errorf("apiVersion: Unsupported value: %q: a %s has %q", apiVersion, name, k.apiVersion)
		case apiVersion == k.apiVersion && isSimilar(name, k.name):
			return nil, fmt.Errorf("kind: Unsupported value: %q: did you mean %q?", name, k.name)
		}
	}
	if apiVersion == "v1" && isSimilar(name, "List") {
		return nil, fmt.Errorf("kind: Unsupported value: %q: did you mean \"List\"?", name)
	}
	if len(validation.IsDNS1035Label(strings.ToLower(name))) > 0 {
		return nil, fmt.Errorf("kind: Invalid value: %q: must be a word of ASCII letters and digits", name)
	}
	return nil, nil
}

func convertNode(v *validator, data []byte) {
	var node corev1.Node
	if name := v.object.name.Name; name != "" && name != v.nodeName {
		// Only its addresses are used, and an error in it must not stop every other node.
		_ = json.Unmarshal(data, &node)
		node.Namespace = ""
		v.object.nodeAddrs = source.NodeAddrs(&node)
		return
	}
	if !v.unmarshal(data, &node) {
		return
	}
	v.validateMetadata(&node.ObjectMeta, validation.IsDNS1123Subdomain)
	if node.Spec.PodCIDR != "" {
		v.validateCIDR(specPath.Child("podCIDR"), node.Spec.PodCIDR)
		if len(node.Spec.PodCIDRs) > 0 && node.Spec.PodCIDRs[0] != node.Spec.PodCIDR {
			v.addInvalid(specPath.Child("podCIDRs").Index(0), node.Spec.PodCIDRs[0], "must match podCIDR")
		}
	}
	v.validateDualStack(specPath.Child("podCIDRs"), node.Spec.PodCIDRs, v.validateCIDR)
	for i, taint := range node.Spec.Taints {
		v.validateFormat(specPath.Child("taints").Index(i).Child("key"), taint.Key, validation.IsQualifiedName)
	}
	for i, address := range node.Status.Addresses {
		path := field.NewPath("status", "addresses").Index(i)
		validateOneOf(v, path.Child("type"), address.Type,
			corev1.NodeInternalIP, corev1.NodeExternalIP, corev1.NodeHostName, corev1.NodeInternalDNS, corev1.NodeExternalDNS)
		if address.Type == corev1.NodeInternalIP || address.Type == corev1.NodeExternalIP {
			v.validateIP(path.Child("address"), address.Address)
		}
	}
	v.object.node, v.object.nodeAddrs = source.Node(&node), source.NodeAddrs(&node)
}

func convertServiceCIDR(v *validator, data []byte) {
	var cidr networkingv1.ServiceCIDR
	if !v.unmarshal(data, &cidr) {
		return
	}
	v.validateMetadata(&cidr.ObjectMeta, validation.IsDNS1123Subdomain)
	if len(cidr.Spec.CIDRs) == 0 {
		v.addErrors(field.Required(specPath.Child("cidrs"), ""))
	}
	v.validateDualStack(specPath.Child("cidrs"), cidr.Spec.CIDRs, func(path *field.Path, text string) {
		v.addErrors(validation.IsValidCIDR(path, text)...)
	})
	v.object.cidr = source.ServiceCIDR(&cidr)
}
