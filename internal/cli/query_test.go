package cli

import (
	"errors"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/spf13/pflag"

	"sluice/internal/admin/api"
)

const manifests = `{apiVersion: v1, kind: Node, metadata: {name: here, labels: {topology.kubernetes.io/zone: a}}}
---
{apiVersion: v1, kind: Service, metadata: {name: web}, spec: {clusterIP: 10.96.0.1, ports: [{name: http, port: 80}]}}
---
apiVersion: discovery.k8s.io/v1
kind: EndpointSlice
metadata: {name: web, labels: {kubernetes.io/service-name: web}}
addressType: IPv4
ports: [{name: http, port: 8080}]
endpoints:
- {addresses: [10.244.1.2], hints: {forZones: [{name: a}]}}
- {addresses: [10.244.2.2], hints: {forZones: [{name: b}]}, nodeName: there, targetRef: {kind: Pod, name: web-b}}
---
apiVersion: v1
kind: Service
metadata:
  name: canary
  annotations: {sluice/traffic-split: "web=1,absent=3", sluice/algorithm: consistent-hash, sluice/port-ranges: http=1000-2000}
spec: {clusterIP: 10.96.0.2, ports: [{name: http, port: 80}]}
`

func TestQueriesFromManifests(t *testing.T) {
	path := filepath.Join(t.TempDir(), "web.yaml")
	if err := os.WriteFile(path, []byte(manifests), 0o600); err != nil {
		t.Fatal(err)
	}
	for _, c := range []struct {
		args, expected string
		err            error
	}{
		{args: "explain default/web:http --from 10.244.1.2 --cluster-cidr 10.244.0.0/16", expected: "such a hairpin is masqueraded"},
		{args: "explain default/web:80 --from 192.0.2.1 --cluster-cidr 10.244.0.0/16", expected: "They are masqueraded"},
		{args: "explain web --cluster-cidr 10.244.0.0/16", expected: "Those from this node and outside are masqueraded"},
		{args: "explain 10.96.0.1:80/TCP", expected: "clusterCIDR or detectLocalMode does not cover them"},
		{args: "explain 10.96.0.1:80 -o json", expected: `"verdict": "forward"`},
		{args: "explain 10.96.0.1:80/udp", expected: "rejected", err: errReported},
		{args: "explain web", expected: "Connections to default/web are forwarded, but no backend was tested.\n"},
		{args: "explain web.default.svc.cluster.local.:http -n other", expected: "is the ClusterIP of Service default/web:http"},
		{args: "explain svc/web -A", expected: "Service default/web:http"},
		{args: "explain 10.96.0.1", expected: "Service default/web:http"},
		{args: "explain 10.244.2.2", expected: "10.244.2.2 (pod web-b) is an endpoint of 2 Services: default/canary and default/web."},
		{args: "explain 10.244.2.2:8080", expected: "is an endpoint of 2 Services", err: errReported},
		{args: "explain 10.244.9.9", expected: "No frontend or endpoint has the address", err: errReported},
		{args: "explain canary:1500", expected: "10.244.1.2:*  "},
		{args: "explain canary:80", expected: "The traffic split is absent=3,web=1."},
		{args: "get svc/canary", expected: "10.96.0.2:1000-2000/tcp"},
		{args: "get svc canary -o wide", expected: "consistent-hash  consistent-hash of source-ip, split absent=3,web=1"},
		{args: "get ep canary", expected: "100%   yes; member web"},
		{args: "get endpoints web", expected: "10.244.2.2:8080/tcp  web-b   there   ready  0%"},
		{args: "explain web -n other", err: api.ErrNotFound},
		{args: "explain default/web:81", err: api.ErrNotFound},
		{args: "explain default/web --from fd00::1", err: api.ErrNotFound},
		{args: "get endpoints default/web", expected: `another zone: ["b"]`},
		{args: "get services -n other -o json", expected: "[]"},
		{args: "get services -o yaml", expected: "address: 10.96.0.1:80"},
	} {
		output, err := runCommand(c.args+" --hostname-override=here --manifests "+path, "")
		if !errors.Is(err, c.err) || !strings.Contains(output, c.expected) || strings.Contains(output, "\x1b") {
			t.Errorf("%s: %v\n%s", c.args, err, output)
		}
	}
}

func runCommand(args, stdin string) (output string, err error) {
	var out strings.Builder
	root := newRootCommand()
	root.SetIn(strings.NewReader(stdin))
	root.SetOut(&out)
	root.SetErr(&out)
	root.SetArgs(strings.Fields(args))
	err = root.Execute()
	return out.String(), err
}

func TestExplainPrintsEqualFrontendsOnce(t *testing.T) {
	service := strings.Replace(manifests, "clusterIP: 10.96.0.1,", "type: NodePort, externalIPs: [192.0.2.1, 192.0.2.2],", 1)
	output, err := runCommand("explain web -n shop --manifests - --hostname-override=here --cluster-cidr=10.244.0.0/16", service)
	for text, expectedCount := range map[string]int{"Placeholders": 1, " of Service shop/web:http": 4, "10.244.1.2:8080": 1, "are forwarded to": 2} {
		if count := strings.Count(output, text); err != nil || count != expectedCount {
			t.Errorf("%q appears %d times, expected %d; error %v:\n%s", text, count, expectedCount, err, output)
		}
	}
}

func TestHelpListsOwnFlagsFirst(t *testing.T) {
	output, err := runCommand("--help", "")
	own, inherited, _ := strings.Cut(output, "kube-proxy's flags for")
	if err != nil || !strings.Contains(own, "--failover") || !strings.Contains(own, "--manifests") || !strings.Contains(own, "--dry-run") || !strings.Contains(inherited, "--cluster-cidr") {
		t.Errorf("error %v:\n%s", err, output)
	}
	newRootCommand().Flags().VisitAll(func(flag *pflag.Flag) {
		if !flag.Hidden && !strings.Contains(output, " --"+flag.Name) {
			t.Errorf("the help lacks --%s", flag.Name)
		}
	})
}

func TestExitStatusWithoutAnAgent(t *testing.T) {
	for _, command := range []string{"status", "verify", "top", "get services", "explain a/b", "status -o xml", "get pods", "get connections", "top a.b.c"} {
		if actual := Main(append(strings.Fields(command), "--admin-socket", filepath.Join(t.TempDir(), "none"))); actual != exitQueryFailed {
			t.Errorf("%s: exit status %d", command, actual)
		}
	}
}
