package manifest

import (
	"net/netip"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"sluice/internal/model"
	"sluice/internal/source"
)

const helmOutput = `---
# Source: shop/templates/service.yaml
{apiVersion: v1, kind: Service, metadata: {name: web}, spec: {type: NodePort, selector: {app: web}, ports: [{port: 80, targetPort: http, nodePort: null}]}}
---
{apiVersion: v1, kind: Service, metadata: {name: web}, spec: {type: NodePort, selector: {app: web}, ports: [{port: 80, targetPort: http}]}}
---
{apiVersion: v1, kind: Service, metadata: {name: dual}, spec: {clusterIP: "", ipFamilyPolicy: RequireDualStack, ports: [{port: 80}]}}
---
{apiVersion: apps/v1, kind: Deployment, metadata: {name: web}}
`

func TestPreviewAssignsPlaceholders(t *testing.T) {
	preview, err := LoadPreview(PreviewOptions{Path: StdinPath, Stdin: strings.NewReader(helmOutput), DefaultNamespace: "shop"})
	if err != nil {
		t.Fatal(err)
	}
	dual, web := preview.Objects.Services.Set[0], preview.Objects.Services.Set[1]
	if len(dual.ClusterIPs) != 2 || web.ClusterIPs[0] == dual.ClusterIPs[0] || web.Ports[0].NodePort == 0 || len(preview.Incomplete) != 2 {
		t.Errorf("Services %+v and %+v, incomplete %v", dual, web, preview.Incomplete)
	}
	if spec := preview.Details.GetSpec(model.Name{Namespace: "shop", Name: "web"}); spec.Selector != "app=web" || spec.Ports[0].TargetPort.StrVal != "http" {
		t.Errorf("spec is %+v", spec)
	}
	for input, expected := range map[string]string{"": "standard input is empty", "{apiVersion: v1, kind: Service}": "standard input: line 1"} {
		if _, err := LoadPreview(PreviewOptions{Path: StdinPath, Stdin: strings.NewReader(input)}); err == nil || !strings.Contains(err.Error(), expected) {
			t.Errorf("%q: error is %v, expected %q", input, err, expected)
		}
	}
}

func TestFetchDetailsDecodesOnlyTheNamedServices(t *testing.T) {
	path := filepath.Join(t.TempDir(), "all.yaml")
	const endpoints = `{apiVersion: v1, kind: Endpoints, metadata: {name: NAME}, subsets: [{ports: [{port: 80}],
  addresses: [{ip: 10.0.0.1, nodeName: n1, targetRef: {kind: Pod, name: NAME-0}}]}]}`
	if err := os.WriteFile(path, []byte(strings.ReplaceAll(endpoints, "NAME", "web")+"\n---\n"+strings.ReplaceAll(endpoints, "NAME", "other")), 0o600); err != nil {
		t.Fatal(err)
	}
	web := model.Name{Namespace: "default", Name: "web"}
	details, err := New(path, "here", "").FetchDetails(t.Context(), source.DetailsQuery{Services: []model.Name{web}})
	if err != nil || len(details) != 1 || details.GetOwner(web, netip.MustParseAddr("10.0.0.1")) != (source.EndpointOwner{Pod: "web-0", Node: "n1"}) {
		t.Errorf("details %v, error %v", details, err)
	}
}
