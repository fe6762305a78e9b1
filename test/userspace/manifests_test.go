package userspace

import (
	"fmt"
	"net/netip"
	"strings"

	_ "sluice/internal/cli" // so that go test does not reuse a result from before the product changed
)

// service has a TCP and a UDP port of one number. Spec holds further fields, each with a comma after it.
func service(name, spec string, frontend netip.AddrPort, nodePort uint16, backends ...netip.AddrPort) string {
	ports := func(number uint16, more string) string {
		return fmt.Sprintf("[{name: tcp, port: %d%s}, {name: udp, protocol: UDP, port: %[1]d%[2]s}]", number, more)
	}
	var text strings.Builder
	fmt.Fprintf(&text, "---\napiVersion: v1\nkind: Service\nmetadata: {name: %s}\nspec: {%s clusterIP: %q, ports: %s}\n",
		name, spec, frontend.Addr(), ports(frontend.Port(), fmt.Sprint(", nodePort: ", nodePort)))
	for i, backend := range backends {
		family := "IPv6"
		if backend.Addr().Is4() {
			family = "IPv4"
		}
		fmt.Fprintf(&text, "---\napiVersion: discovery.k8s.io/v1\nkind: EndpointSlice\n"+
			"metadata: {name: %s-%d, labels: {kubernetes.io/service-name: %[1]s}}\naddressType: %[3]s\nports: %s\nendpoints: [{addresses: [%q]}]\n",
			name, i, family, ports(backend.Port(), ""), backend.Addr())
	}
	return text.String()
}

var at = netip.MustParseAddrPort
