//go:build linux

package commands

import (
	"fmt"
	"strings"
	"testing"

	"sluice/internal/linux/testbed"
	"sluice/test/framework/apiserver"
	"sluice/test/framework/sandbox"
)

// addServices creates the Services of the namespace shop, with the slices that the EndpointSlice controller would write.
func (e *testEnv) addServices(t *testing.T) {
	sandbox.RequireNoError(t, e.api.Create("/api/v1/namespaces", "{metadata: {name: shop}}"))
	for i, s := range []struct {
		name, targetPort, slicePorts string
		pod                          *testbed.Host
	}{
		{"web", "8080", "[{name: http, port: 8080}]", e.server},
		{"numeric", "8081", "[{name: http, port: 8081}]", e.server},
		{"named", "htpp", "[]", e.server},
		{"empty", "8080", "[]", nil},
		{"caller", "9000", "[{name: http, port: 9000}]", e.client},
	} {
		endpoints := ""
		if s.pod != nil {
			endpoints = fmt.Sprintf("{addresses: [%s], nodeName: real, targetRef: {kind: Pod, name: %s-0}}", s.pod.IP[testbed.IPv4], s.pod.Name)
		}
		sandbox.RequireNoError(t, e.api.Create("/api/v1/namespaces/shop/services", fmt.Sprintf(
			"{metadata: {name: %s}, spec: {clusterIP: %s, selector: {app: %[1]s}, ports: [{name: http, port: 80, targetPort: %[3]s}]}}",
			s.name, apiserver.ServiceCIDR.Numbered(100 + i)[testbed.IPv4], s.targetPort)))
		sandbox.RequireNoError(t, e.api.Create("/apis/discovery.k8s.io/v1/namespaces/shop/endpointslices", fmt.Sprintf(
			"{metadata: {name: %s, labels: {kubernetes.io/service-name: %[1]s}}, addressType: IPv4, ports: %s, endpoints: [%s]}", s.name, s.slicePorts, endpoints)))
	}
}

// testOneNode runs the real commands through the plugin. The agent reads names with kube-proxy's role.
func (e *testEnv) testOneNode(t *testing.T) {
	conn := sandbox.Must(e.client.Dial(testbed.To(testbed.TCP, apiserver.ServiceCIDR.Numbered(100)[testbed.IPv4], 80), testbed.DefaultTimeout))
	defer conn.Close()
	for _, c := range []struct {
		args       string
		exitStatus int
		pattern    string
	}{
		{"get connections web -o wide", 0, `shop/web http \S+ shop/client-0 real 10.96.0.100:80/tcp \S+:8080 server-0 real ESTABLISHED\n1 open connection`},
		{"get conn -n shop --by client", 0, `shop/client-0 real 1\n`},
		{"-n shop get endpoints web", 0, `:8080/tcp server-0 real ready 100% yes`},
		{"get endpoints -A -o json", 0, `"pod": "client-0",\n "node": "real"`},
		{"top web.shop --interval=100ms", 0, `:8080 server-0 `},
		{"explain web -n shop --probe", 0, `^Connections to shop/web are forwarded, and its only backend answered a probe(?s:.*)server-0 on real`},
		{"explain numeric.shop.svc.cluster.local --probe", 1, `^.* refused .*spec.ports\[0\].targetPort \(8081\) is wrong, or the pods do not listen`},
		{"explain svc/named", 0, `^.*spec.ports\[0\].targetPort is "htpp"`},
		{"explain 10.96.0.103", 0, `^.*spec.selector \(app=empty\) matches no running pod`},
		{"explain " + e.server.IP[testbed.IPv4].String(), 0, `^\S+ \(pod server-0\) is an endpoint of 2 Services: shop/numeric and shop/web`},
		{"explain web -n default", 1, `knows no Service "default/web"`},
		{"version", 0, `^Sluice v`},
		{"--cleanup", 2, `expected a command`},
	} {
		e.checkPlugin(t, c.args+" --node real", c.exitStatus, c.pattern)
	}
	e.checkPlugin(t, "status --node absent", 2, `no pod on node "absent"`)
	e.checkPlugin(t, "status --as nobody", 2, `forbidden`)
	e.checkPlugin(t, "uninstall", 2, `requires --node`)
	e.checkPlugin(t, "status", 0, `\nreal Healthy nftables v\S+ \d+s <none> 0 6\n`)
	e.checkPlugin(t, "get services web", 0, `^==> real <==\nNAMESPACE`)
	e.checkPlugin(t, "get services web -o yaml", 0, `node: real\n output:\n - frontends`)

	const rendered = "{apiVersion: v1, kind: Service, metadata: {name: fresh}, spec: {ports: [{port: 80}]}}"
	if output, exitStatus := e.runPlugin(t, "get services --manifests - --node real", rendered); exitStatus != 0 || !strings.Contains(output, "fresh") {
		t.Errorf("with manifests on standard input: exit status %d\n%s", exitStatus, output)
	}
}
