package manifest

import (
	"encoding/json"
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"reflect"
	"slices"
	"strings"
	"testing"

	"golang.org/x/text/encoding/unicode"
	sigsyaml "sigs.k8s.io/yaml"

	"sluice/internal/model"
	"sluice/internal/netutil"
)

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func ok(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func service(name string, port int) string {
	return fmt.Sprintf("apiVersion: v1\nkind: Service\nmetadata:\n  name: %s\nspec:\n  clusterIP: 10.96.0.1\n  ports:\n  - port: %d\n", name, port)
}

const (
	slice = `apiVersion: discovery.k8s.io/v1
kind: EndpointSlice
metadata:
  name: web-1
  labels: {kubernetes.io/service-name: web}
addressType: IPv4
ports: [{port: 8080}]
endpoints:
- addresses: [10.0.0.1]
  nodeName: here
- addresses: [10.0.0.2]
  conditions: {ready: no}
`
	endpoints = `apiVersion: v1
kind: Endpoints
metadata: {name: web}
subsets:
- addresses: [{ip: 10.0.0.1, nodeName: here}, {ip: "fd00::1"}]
  notReadyAddresses: [{ip: 10.0.0.2}]
  ports: [{port: 8080}]
`
	node = "apiVersion: v1\nkind: Node\nmetadata: {name: here}\nstatus: {addresses: [{type: InternalIP, address: 192.0.2.1}]}\n"
	cidr = "apiVersion: networking.k8s.io/v1\nkind: ServiceCIDR\nmetadata: {name: main}\nspec: {cidrs: [10.96.0.0/16]}\n"
)

var controlledSlice = strings.Replace(slice, "web}", "web, endpointslice.kubernetes.io/managed-by: endpointslice-controller.k8s.io}", 1)

func join(documents ...string) string { return strings.Join(documents, "---\n") }

func list(indent string, documents ...string) string {
	var text strings.Builder
	for _, d := range documents {
		text.WriteString(indent + "- " + strings.ReplaceAll(strings.TrimSpace(d), "\n", "\n  "+indent) + "\n")
	}
	return "apiVersion: v1\nitems:\n" + text.String() + "kind: List\nmetadata:\n  resourceVersion: \"\"\n"
}

func load(t *testing.T, text string) (model.Update, error) {
	t.Helper()
	path := filepath.Join(t.TempDir(), "in.yaml")
	ok(t, os.WriteFile(path, []byte(text), 0o600))
	return Load(path, "here")
}

func TestAHeadlessServiceIsKnownButSkipped(t *testing.T) {
	got, err := load(t, strings.Replace(service("headless", 80), "10.96.0.1", "None", 1))
	expected := []*model.Service{{Name: model.Name{Namespace: "default", Name: "headless"}, Skip: model.Headless}}
	if err != nil || !reflect.DeepEqual(got.Services.Set, expected) {
		t.Errorf("got %s, %v", must(json.Marshal(got)), err)
	}
}

func TestEveryFormGivesTheSameObjects(t *testing.T) {
	name := func(n string) model.Name { return model.Name{Namespace: "default", Name: n} }
	addr := netip.MustParseAddr
	expected := model.Update{
		Services: model.Batch[model.Service]{IsSnapshot: true, Set: []*model.Service{{
			Name: name("web"), ClusterIPs: []netip.Addr{addr("10.96.0.1")}, Ports: []model.ServicePort{{Protocol: netutil.TCP, Port: 80}},
		}}},
		Slices: model.Batch[model.EndpointSlice]{IsSnapshot: true, Set: []*model.EndpointSlice{{
			Name: name("web-1"), Service: "web", Ports: []model.SlicePort{{Protocol: netutil.TCP, Port: 8080}},
			Endpoints: []model.Endpoint{{Addr: addr("10.0.0.1"), EndpointAttributes: &model.EndpointAttributes{Local: true, Ready: true, Serving: true}}, {Addr: addr("10.0.0.2"), EndpointAttributes: &model.EndpointAttributes{Serving: true}}},
		}}},
		ServiceCIDRs: model.Batch[model.ServiceCIDR]{IsSnapshot: true, Set: []*model.ServiceCIDR{{
			Name: model.Name{Name: "main"}, Prefixes: []netip.Prefix{netip.MustParsePrefix("10.96.0.0/16")},
		}}},
		NodeAddrs: model.Batch[model.NodeAddrs]{IsSnapshot: true, Set: []*model.NodeAddrs{{Name: model.Name{Name: "here"}, Addrs: []netip.Addr{addr("192.0.2.1")}}}},
		Node:      &model.Node{Exists: true, IPs: []netip.Addr{addr("192.0.2.1")}},
	}
	web := service("web", 80)
	plain, rest := join(web, slice, node, cidr), join(slice, node, cidr)
	toJSON := func(text string) string { return string(must(sigsyaml.YAMLToJSON([]byte(text)))) + "\n" }
	for form, text := range map[string]string{
		"plain":               plain,
		"CRLF and BOM":        "\ufeff" + strings.ReplaceAll(plain, "\n", "\r\n"),
		"CR":                  strings.ReplaceAll(plain, "\n", "\r"),
		"UTF-16":              must(unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder().String(plain)),
		"empty documents":     "# top\n%YAML 1.1\n--- # one\n---\n" + plain + "...\n---\n",
		"accents":             "# Réglé ✅\n" + strings.Replace(plain, "spec:", "  annotations: {note: Zoë ✅}\nspec:", 1),
		"JSON's escapes":      join(strings.Replace(toJSON(web), `"name"`, `"annotations":{"a\/b":"\ud83d\ude00"},"name"`, 1), rest),
		"JSON after a marker": join(rest, strings.Replace(toJSON(web), `"name"`, `"annotations":{"a\/b":"\ud83d\ude00"},"name"`, 1)),
		"List":                list("", web, slice, node, cidr),
		"indented List":       strings.Replace(list("  ", web, slice, node, cidr), "items:\n", "items: # all\n# first\n", 1),
		"JSON List":           toJSON(list("", web, slice, node, cidr)),
		"JSON stream":         toJSON(web) + toJSON(slice) + toJSON(node) + toJSON(cidr),
		"typed list":          join(strings.Replace(list("", strings.SplitN(web, "\n", 3)[2]), "List", "ServiceList", 1), rest),
		"twice the same":      join(plain, web),
		"merge":               join(strings.Replace(web, "- port: 80", "- {<<: &base {port: 1, protocol: TCP}, port: 80}", 1), rest),
		"other versions":      join(strings.Replace(web, "spec:", "  resourceVersion: x\n  clusterName: old\nspec:\n  futureField: {a: 1}", 1), rest),
		"other objects":       join(plain, "apiVersion: serving.knative.dev/v1\nkind: Service\nspec: 1\n", "apiVersion: v1\nkind: Secret\n"),
	} {
		if got, err := load(t, text); err != nil || !reflect.DeepEqual(got, expected) {
			t.Errorf("%s: got %s, %v", form, must(json.Marshal(got)), err)
		}
	}
}

func TestOnlyTheAddressesOfOtherNodesAreRead(t *testing.T) {
	got, err := load(t, strings.Replace(node, "here", "there", 1)+"unknownField: 1\n")
	if nodes := got.NodeAddrs.Set; err != nil || got.Node.Exists || len(nodes) != 1 || fmt.Sprint(nodes[0].Addrs) != "[192.0.2.1]" {
		t.Errorf("got %s, %v", must(json.Marshal(got)), err)
	}
}

func TestErrorsNameFileObjectAndField(t *testing.T) {
	web := service("web", 80)
	edit := func(text, from, to string) string { return strings.Replace(text, from, to, 1) }
	const svc, slc = `Service "default/web": `, `EndpointSlice "default/web-1": `
	bomb := []byte("a0: &a0 " + strings.Repeat("x", 1000) + "\n")
	for i := range 30 {
		bomb = fmt.Appendf(bomb, "a%d: &a%[1]d [*a%d, *a%[2]d, *a%[2]d]\n", i+1, i)
	}
	for _, c := range []struct{ text, expected string }{
		{edit(web, "  clusterIP: 10.96.0.1\n", ""), svc + "spec.clusterIP: Required"},
		{edit(web, "10.96.0.1", "10.96.0.256"), svc + "spec.clusterIP: Invalid"},
		{edit(web, "10.96.0.1", "0.0.0.0"), svc + "spec.clusterIP: Invalid"},
		{edit(web, "clusterIP", "clusterIp"), svc + `unknown field "spec.clusterIp" (did you mean "clusterIP"?)`},
		{web + "  colour: red\n", svc + `unknown field "spec.colour"`},
		{edit(web, "spec:", "  uid: x\nspec:") + "    protcol: UDP\n", svc + `unknown field "spec.ports[0].protcol"`},
		{edit(web, "80", `"80"`), svc + "spec.ports.port: must be a whole number"},
		{edit(web, "80", "65536"), svc + "spec.ports[0].port: Invalid"},
		{web + "    protocol: tcp\n", svc + "spec.ports[0].protocol: Unsupported"},
		{web + "  - port: 81\n", svc + "spec.ports[0].name: Required"},
		{web + "  type: NodePort\n", svc + "spec.ports[0].nodePort: Required"},
		{web + "    nodePort: 30000\n", svc + "spec.ports[0].nodePort: Forbidden"},
		{web + "  clusterIPs: [10.96.0.1, 10.96.0.2]\n", svc + "spec.clusterIPs: Invalid"},
		{web + "  ipFamilies: [IPv6]\n", svc + "spec.ipFamilies[0]: Invalid"},
		{web + "  internalTrafficPolicy: local\n", svc + "spec.internalTrafficPolicy: Unsupported"},
		{web + "  type: LoadBalancer\n  loadBalancerSourceRanges: [10.0.0.1]\n", svc + "spec.loadBalancerSourceRanges[0]: Invalid"},
		{web + "  sessionAffinity: ClientIP\n  sessionAffinityConfig: {clientIP: {timeoutSeconds: 0}}\n", "timeoutSeconds: Invalid"},
		{join(web, service("web", 81)), svc + "metadata.name: defined twice"},
		{edit(slice, "10.0.0.1", `"fd00::1"`), slc + "endpoints[0].addresses[0]: Invalid"},
		{edit(slice, "10.0.0.2", "169.254.1.1"), slc + "endpoints[1].addresses[0]: Invalid"},
		{edit(slice, "addressType: IPv4\n", ""), slc + "addressType: Unsupported"},
		{edit(endpoints, "10.0.0.2", "db"), `Endpoints "default/web": subsets[0].notReadyAddresses[0].ip: Invalid`},
		{edit(node, "192.0.2.1", "x"), `Node "here": status.addresses[0].address: Invalid`},
		{edit(web, "Service", "service"), `did you mean "Service"?`},
		{edit(slice, "discovery.k8s.io/", ""), "apiVersion: Unsupported"},
		{edit(list("", web), "kind: List\n", ""), "kind: Required"},
		{edit(list("", web), "items", "item"), `unknown field "item"`},
		{join(web, web+web), `line 18: field "apiVersion" is given twice`},
		{list("", web, edit(web, "80", "0")), "line 11: " + svc},
		{"  " + web, "yaml: "},
		{`{"apiVersion": "v1", "kind": "Serv`, "yaml: "},
		{edit(web, "Service", "Ｓｅｒｖｉｃｅ"), "kind: Invalid"},
		{"", "is empty"},
		{"hello", "not a Kubernetes object"},
		{string(bomb), "aliases expand too far"},
		{"a: &a {<<: *a}", "aliases expand too far"},
		{web + strings.Repeat("  - {}\n", maxValues), "more than 250000 fields and list items"},
		{`{"apiVersion":"v1","kind":"Service","metadata":{"name":"web"},"spec":{"ports":[` + strings.Repeat("{},", 2<<20) + `{}]}}`,
			svc + "more than 250000 fields and list items"},
		{"a: " + strings.Repeat("x", maxDocumentSize), "larger than 4 MiB"},
	} {
		if _, err := load(t, c.text); err == nil || !strings.Contains(err.Error(), "in.yaml: ") || !strings.Contains(err.Error(), c.expected) {
			t.Errorf("got %v, expected %s", err, c.expected)
		}
	}
}

func TestEndpointsAreMirrored(t *testing.T) {
	got, expected := must(load(t, endpoints)).Slices.Set, must(load(t, slice)).Slices.Set[0]
	if len(got) != 2 || got[0].Service != "web" || got[1].Family != netutil.IPv6 ||
		!reflect.DeepEqual(got[0].Endpoints, expected.Endpoints) || !slices.Equal(got[0].Ports, expected.Ports) {
		t.Errorf("got %+v", got)
	}
	if got := must(load(t, join(endpoints, controlledSlice))).Slices.Set; len(got) != 1 {
		t.Errorf("beside a controller's slice, got %+v", got)
	}
}

func TestAListMayExceedTheDocumentLimit(t *testing.T) {
	var items []string
	for i := range 50 {
		items = append(items, service(fmt.Sprint("s", i), 80)+"# && "+strings.Repeat("x", maxDocumentSize/40))
	}
	if got := must(load(t, list("", items...))); len(got.Services.Set) != 50 || got.Node.Exists {
		t.Errorf("got %d Services and Node %+v", len(got.Services.Set), got.Node)
	}
}

func TestAnOversizedFileIsRefused(t *testing.T) {
	file := must(os.Create(filepath.Join(t.TempDir(), "big.yaml")))
	ok(t, file.Truncate(maxFileSize+1))
	ok(t, file.Close())
	if _, err := Load(file.Name(), "here"); err == nil || !strings.Contains(err.Error(), "larger than 128 MiB") {
		t.Errorf("got %v", err)
	}
}
