//go:build linux

package packaging

import (
	"encoding/json"
	"os"
	"os/exec"
	"regexp"
	"strings"
	"testing"

	"sigs.k8s.io/yaml"

	"sluice/test/framework/sandbox"
)

// monitoringObject has the fields of each kind that the test reads.
type monitoringObject struct {
	Kind     string
	Metadata struct {
		Name, Namespace string
		Labels          map[string]string
	}
	Data map[string]string
	Spec struct {
		PodMetricsEndpoints []struct{ Port string }
		Groups              []struct {
			Rules []struct {
				Alert       string
				Annotations map[string]string
			}
		}
	}
}

// renderMonitoring returns the text, and the objects by kind and name.
func renderMonitoring(t *testing.T, values string) (string, map[string]monitoringObject) {
	manifest := renderChart(t, "proxy", "image=s,apiServer.host=api,monitoring.podMonitor.enabled=true", values)
	objects := map[string]monitoringObject{}
	for document := range strings.SplitSeq(manifest, "\n---\n") {
		var object monitoringObject
		sandbox.RequireNoError(t, yaml.Unmarshal([]byte(document), &object))
		objects[object.Kind+"/"+object.Metadata.Name] = object
	}
	return manifest, objects
}

func TestChartMonitoring(t *testing.T) {
	requireProgram(t, "helm")
	manifest, objects := renderMonitoring(t, "monitoring.podMonitor.labels.release=prometheus,monitoring.dashboard.enabled=true,monitoring.dashboard.namespace=grafana,"+
		"monitoring.prometheusRule.enabled=true,monitoring.prometheusRule.runbookURL=https://example.com/page")
	monitor, dashboard := objects["PodMonitor/proxy"], objects["ConfigMap/proxy-dashboard"]
	if !strings.Contains(objects["ConfigMap/proxy"].Data["config.conf"], "metricsBindAddress: 0.0.0.0:10249") || !strings.Contains(manifest, "{name: metrics, containerPort: 10249}") ||
		monitor.Spec.PodMetricsEndpoints[0].Port != "metrics" || monitor.Metadata.Labels["release"] != "prometheus" {
		t.Errorf("the PodMonitor does not lead to the metrics:\n%s", manifest)
	}
	if !json.Valid([]byte(dashboard.Data["sluice.json"])) || dashboard.Metadata.Labels["grafana_dashboard"] != "1" || dashboard.Metadata.Namespace != "grafana" {
		t.Errorf("the dashboard is %+v", dashboard)
	}
	page := strings.ToLower(string(sandbox.Must(os.ReadFile("../../docs/troubleshooting.md"))))
	for _, rule := range objects["PrometheusRule/proxy"].Spec.Groups[0].Rules {
		anchor, found := strings.CutPrefix(rule.Annotations["runbook_url"], "https://example.com/page#")
		if !found || !regexp.MustCompile(`\n#+ `+strings.ReplaceAll(anchor, "-", " ")+`\n`).MatchString(page) {
			t.Errorf("%s links to %q, which is no section of the troubleshooting page", rule.Alert, rule.Annotations["runbook_url"])
		}
	}

	// On the host network a container port is a host port, which would keep the new pod off the old one's node.
	manifest, objects = renderMonitoring(t, "maxSurge=1,config.metricsBindAddress=[::]:9100")
	if strings.Contains(manifest, "containerPort") || !strings.Contains(manifest, `"${1}:9100"`) || objects["PodMonitor/proxy"].Spec.PodMetricsEndpoints[0].Port != "" {
		t.Errorf("with maxSurge:\n%s", manifest)
	}
	renderChart(t, "proxy", "image=s,apiServer.host=api,monitoring=null") // as after helm upgrade --reuse-values
	for values, expected := range map[string]string{"config.metricsBindAddress=127.0.0.1:10249": "loopback", "dryRun=true": "dryRun", "monitoring.podMonitors.enabled=true": "podMonitors"} {
		output, err := exec.Command("helm", "template", chart, "--set=apiServer.host=api,image=s,monitoring.metrics.enabled=true,"+values).CombinedOutput()
		if err == nil || !strings.Contains(string(output), expected) {
			t.Errorf("with %s, expected an error that names %q, got %v:\n%s", values, expected, err, output)
		}
	}
}
