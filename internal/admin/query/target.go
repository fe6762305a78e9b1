package query

import (
	"fmt"
	"net/netip"
	"slices"
	"strconv"
	"strings"

	"k8s.io/apimachinery/pkg/util/validation"

	"sluice/internal/admin/api"
	"sluice/internal/netutil"
	"sluice/internal/planner"
)

// target is a Service or an address.
type target struct {
	service api.Filter
	port    string      // a name or number; empty for all
	key     netutil.Key // its Port and Protocol may be 0, for any
}

var protocols = map[string]netutil.Protocol{"tcp": netutil.TCP, "udp": netutil.UDP, "sctp": netutil.SCTP}

// kindPrefixes are what kubectl writes before a Service's name.
var kindPrefixes = []string{"svc", "service", "services"}

// ParseServiceName reads NAME, NAMESPACE/NAME, svc/NAME, or the DNS name NAME.NAMESPACE[.svc[.DOMAIN]].
// namespace, which may be empty, applies if text has none.
func ParseServiceName(text, namespace string) (api.Filter, error) {
	f := api.Filter{Namespace: namespace, Name: text}
	labels := strings.Split(strings.TrimSuffix(strings.ToLower(text), "."), ".")
	switch prefix, name, hasPrefix := strings.Cut(text, "/"); {
	case hasPrefix && namespace != "" && slices.Contains(kindPrefixes, prefix):
		f.Name = name
	case hasPrefix && prefix != "":
		f = api.Filter{Namespace: prefix, Name: name}
	case len(labels) == 2 || len(labels) > 2 && labels[2] == "svc":
		f = api.Filter{Namespace: labels[1], Name: labels[0]}
	}
	if len(validation.IsDNS1123Label(f.Name)) > 0 || f.Namespace != "" && len(validation.IsDNS1123Label(f.Namespace)) > 0 {
		return api.Filter{}, fmt.Errorf("%q is not a Service's name: expected NAME, NAMESPACE/NAME or NAME.NAMESPACE[.svc.DOMAIN]", f)
	}
	return f, nil
}

func parseTarget(text, namespace string) (target, error) {
	if addr, err := netip.ParseAddr(text); err == nil {
		return target{key: netutil.Key{Addr: addr.Unmap().WithZone("")}}, nil
	}
	first, second, hasSlash := strings.Cut(text, "/")
	if addr, err := netip.ParseAddrPort(first); err == nil {
		key := netutil.Key{Addr: addr.Addr().Unmap().WithZone(""), Port: addr.Port(), Protocol: protocols[strings.ToLower(second)]}
		if hasSlash && key.Protocol == 0 {
			return target{}, fmt.Errorf("%q is not tcp, udp or sctp", second)
		}
		if key.Port == 0 {
			return target{}, fmt.Errorf("%q has the port 0", text)
		}
		return target{key: key}, nil
	}
	name, port, _ := strings.Cut(text, ":")
	service, err := ParseServiceName(name, namespace)
	if err != nil || strings.ContainsAny(port, "/:") {
		return target{}, fmt.Errorf("%q is neither [NAMESPACE/]NAME[:PORT], a Service's DNS name, nor IP[:PORT[/PROTOCOL]]", text)
	}
	return target{service: service, port: port}, nil
}

// ValidateRequest returns an error if request is malformed.
func ValidateRequest(request api.ExplainRequest) error {
	t, err := parseTarget(request.Target, request.Namespace)
	switch {
	case err != nil:
		return err
	case t.key.Addr.IsValid() && !matchesFamily(request.From, t.key.Family()):
		return fmt.Errorf("%s and %s are of different IP families", request.From, t.key.Addr)
	case request.Watch < 0 || request.Watch > api.MaxWatch:
		return fmt.Errorf("--watch is %s, but must be from 0 to %s", request.Watch, api.MaxWatch)
	case request.ProbeTimeout < 0 || request.ProbeTimeout > api.MaxProbeTimeout:
		return fmt.Errorf("--probe-timeout is %s, but must be from 0 to %s", request.ProbeTimeout, api.MaxProbeTimeout)
	}
	return nil
}

// matchesFamily reports whether client is unset or belongs to family.
func matchesFamily(client netip.Addr, family netutil.IPFamily) bool {
	return !client.IsValid() || netutil.GetIPFamily(client) == family
}

// selectClaims returns the view's claims on the ports and the address that the target names.
func (t target) selectClaims(v planner.ServiceView) []planner.Claim {
	if v.Service == nil {
		return nil
	}
	isSelected := map[string]bool{}
	for _, port := range v.Ports {
		isSelected[port.Name] = t.port == "" || t.port == port.Name || t.port == strconv.Itoa(int(port.Port))
	}
	number, _ := strconv.ParseUint(t.port, 10, 16) // 0 for a name
	return slices.DeleteFunc(slices.Clone(v.Claims), func(c planner.Claim) bool {
		isInRange := c.IsRange() && uint64(c.Port) <= number && number <= uint64(c.LastPort)
		return !isSelected[c.Owner.Port] && !isInRange || t.key.Addr.IsValid() && c.Addr != t.key.Addr
	})
}
