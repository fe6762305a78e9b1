package manifest

import (
	"log/slog"
	"maps"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/validation"
	"k8s.io/apimachinery/pkg/util/validation/field"
	netutils "k8s.io/utils/net"
)

var specPath = field.NewPath("spec")

// validator validates one object and collects its errors.
type validator struct {
	decodeOptions
	path          string
	object        *object
	fromAPIServer bool // an API server has accepted it, perhaps a newer or older one
	errs          []error
}

func (v *validator) unmarshal(data []byte, into any) bool {
	var tolerate func(string)
	if v.fromAPIServer {
		tolerate = func(path string) {
			slog.Debug("Ignoring a field of another Kubernetes version", "file", v.path, "object", v.object.id, "field", path)
		}
	}
	err := unmarshal(data, into, tolerate)
	if err != nil {
		v.errs = append(v.errs, err)
	}
	return err == nil
}

func (v *validator) addErrors(errs ...*field.Error) {
	for _, err := range errs {
		if len(v.errs) < maxErrors {
			v.errs = append(v.errs, err)
		}
	}
}

func (v *validator) addInvalid(path *field.Path, value any, why string) {
	v.addErrors(field.Invalid(path, value, why))
}

func (v *validator) validateFormat(path *field.Path, value string, rule func(string) []string) {
	if value == "" {
		v.addErrors(field.Required(path, ""))
	} else if problems := rule(value); len(problems) > 0 {
		v.addInvalid(path, value, problems[0])
	}
}

func validateOneOf[T ~string](v *validator, path *field.Path, value T, allowed ...T) {
	if !slices.Contains(allowed, value) {
		v.addErrors(field.NotSupported(path, string(value), allowed))
	}
}

func validateUnique[T comparable](v *validator, path *field.Path, seen map[T]bool, key T, shown any) {
	if seen[key] {
		v.addErrors(field.Duplicate(path, shown))
	}
	seen[key] = true
}

// validateMetadata also gives the object its default namespace.
func (v *validator) validateMetadata(meta *metav1.ObjectMeta, nameRule func(string) []string) {
	path := field.NewPath("metadata")
	v.validateFormat(path.Child("name"), meta.Name, nameRule)
	meta.Namespace = v.object.name.Namespace
	if meta.Namespace != "" {
		v.validateFormat(path.Child("namespace"), meta.Namespace, validation.IsDNS1123Label)
	}
	for _, key := range slices.Sorted(maps.Keys(meta.Labels)) {
		v.validateFormat(path.Child("labels"), key, validation.IsQualifiedName)
		if value := meta.Labels[key]; value != "" {
			v.validateFormat(path.Child("labels").Key(key), value, validation.IsValidLabelValue)
		}
	}
}

func (v *validator) validatePort(path *field.Path, number int32) {
	if problems := validation.IsValidPortNum(int(number)); len(problems) > 0 {
		v.addInvalid(path, number, problems[0])
	}
}

// validateProtocol also gives the protocol its default.
func (v *validator) validateProtocol(path *field.Path, validateProtocol *corev1.Protocol) {
	if *validateProtocol == "" {
		*validateProtocol = corev1.ProtocolTCP
	}
	validateOneOf(v, path, *validateProtocol, corev1.ProtocolTCP, corev1.ProtocolUDP, corev1.ProtocolSCTP)
}

// validatePortName checks the name of one of count ports.
func (v *validator) validatePortName(path *field.Path, name string, count int, seen map[string]bool) {
	if name != "" || count > 1 {
		v.validateFormat(path, name, validation.IsDNS1123Label)
	}
	if name != "" {
		validateUnique(v, path, seen, name, name)
	}
}

// validateIP admits ambiguous forms, such as leading zeros, only where an API server did.
func (v *validator) validateIP(path *field.Path, text string) {
	v.addErrors(validation.IsValidIPForLegacyField(path, text, !v.fromAPIServer, nil)...)
	if netutils.ParseIPSloppy(text).IsUnspecified() {
		v.addInvalid(path, text, "may not be unspecified")
	}
}

// validateRoutableIP admits loopback addresses, unlike the API server: on a single
// machine, they are where backends listen.
func (v *validator) validateRoutableIP(path *field.Path, text string) {
	v.validateIP(path, text)
	if ip := netutils.ParseIPSloppy(text); ip.IsLinkLocalUnicast() || ip.IsLinkLocalMulticast() {
		v.addInvalid(path, text, "may not be in a link-local range")
	}
}

func (v *validator) validateCIDR(path *field.Path, text string) {
	v.addErrors(validation.IsValidCIDRForLegacyField(path, text, false, nil)...)
}

func (v *validator) validateDualStack(path *field.Path, texts []string, each func(*field.Path, string)) {
	for i, text := range texts {
		each(path.Index(i), text)
	}
	if len(texts) > 2 || len(texts) == 2 && getIPFamily(texts[0]) == getIPFamily(texts[1]) {
		v.addInvalid(path, texts, "may hold at most one of each IP family")
	}
}

// getIPFamily takes an address or a CIDR.
func getIPFamily(text string) corev1.IPFamily {
	if addr, _, _ := strings.Cut(text, "/"); netutils.IsIPv6String(addr) {
		return corev1.IPv6Protocol
	}
	return corev1.IPv4Protocol
}
