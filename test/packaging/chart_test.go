//go:build linux

package packaging

import (
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
)

const chart = "../../deploy/chart"

func renderChart(t *testing.T, name string, values ...string) string {
	return runProgram(t, "helm", "template", name, chart, "--namespace=kube-system", "--set="+strings.Join(values, ","))
}

func TestChart(t *testing.T) {
	requireProgram(t, "helm")
	runProgram(t, "helm", "lint", "--strict", chart, "--set=image=sluice,apiServer.host=api")
	if log, err := exec.Command("helm", "template", chart, "--set=image=sluice").CombinedOutput(); err == nil || !strings.Contains(string(log), "apiServer.host is required") {
		t.Errorf("without the API server's address: %v: %s", err, log)
	}
	// Versions of helm differ in blank lines.
	lines := func(text string) []string { return strings.FieldsFunc(text, func(r rune) bool { return r == '\n' }) }
	const values = "image=SLUICE_IMAGE,apiServer.host=API_SERVER_HOST"
	if diff := cmp.Diff(lines(renderChart(t, "sluice", values)), lines(readDeployFile("sluice.yaml"))); diff != "" {
		t.Errorf("run helm template sluice deploy/chart -n kube-system --set %s > deploy/sluice.yaml\n%s", values, diff)
	}
}

func TestChartValuesReachThePod(t *testing.T) {
	requireProgram(t, "helm")
	digest := "sha256:" + strings.Repeat("0a", 32)
	for values, expected := range map[string]string{
		"image=example.com:5000/sluice:v1":                        `image: "example.com:5000/sluice:v1"`,
		"image.repository=example.com:5000/sluice":                `image: "example.com:5000/sluice:v0.0.0-devel"`,
		"image.repository=sluice,image.tag=v2":                    `image: "sluice:v2"`,
		"image.repository=s,image.tag=v2,image.digest=" + digest:  `image: "s:v2@` + digest + `"`,
		"image=s,podLabels.team=network":                          "\n        team: network\n      annotations:",
		`image=s,config.clusterCIDR=10.0.0.0/16\,fd00::/48`:       "clusterCIDR: 10.0.0.0/16,fd00::/48",
		"image=s,extraVolumes[0].name=ca":                         "\n        - name: ca\n",
		"image=s,extraVolumeMounts[0].name=ca":                    "\n            - name: ca\n      volumes:",
		"image=s,apiServer.hosts={a,b:443,fd00::1,[fd00::2]:443}": `"--api-servers=a:6443,b:443,[fd00::1]:6443,[fd00::2]:443"`,
		"image=s,kubeProxyConfigMap=kube-proxy,config.mode=ebpf":  "name: SLUICE_PROXY_MODE\n              value: ebpf\n",
		"image=s,dryRun=true":                                     "- --dry-run\n",
		"image=s,serviceProxyName=trial":                          "- --service-proxy-name=trial\n",
	} {
		manifest, warnings := captureOutput(t, exec.Command("helm", "template", chart, "--set=apiServer.host=api,"+values))
		if !strings.Contains(manifest, expected) || warnings != "" {
			t.Errorf("with %s, expected %q and no warning:\n%s%s", values, expected, warnings, manifest)
		}
	}
}

func TestChartRejectsInvalidValues(t *testing.T) {
	requireProgram(t, "helm")
	for values, expected := range map[string]string{
		"image.repository=":          "image is required",
		"image.repository=sluice:v1": "repository",
		"image.tags=v1":              "tags",
		"maxsurge=1":                 "maxsurge",
		"kubeProxyConfigMap=k,config.clusterCIDR=10.0.0.0/8": "config.clusterCIDR has no effect",
		"serviceProxyName=s,config.mode=ipvs":                "serviceProxyName requires",
		"maxSurge=many":                                      "maxSurge",
		"apiServer.hostname=api":                             "hostname",
		"apiServer.port=70000":                               "port",
		"config.mode=nftable":                                "nftables",
		"config.clusterCidr=10.0.0.0/16":                     "clusterCidr",
		"config.conntrack.maxPerCPU=0":                       "maxPerCPU",
		`podLabels.app\.kubernetes\.io/name=x`:               "podLabels",
	} {
		output, err := exec.Command("helm", "template", chart, "--set=apiServer.host=api,image.repository=sluice,"+values).CombinedOutput()
		if err == nil || !strings.Contains(string(output), expected) {
			t.Errorf("with %s, expected an error that names %q, got %v:\n%s", values, expected, err, output)
		}
	}
}

func TestChartAcceptsEveryConfigurationField(t *testing.T) {
	requireProgram(t, "helm")
	file, _ := writeConfig(t, getBinaryPath(), "--udp-timeout=1s", "--feature-gates=AllowServiceExternalIPs=true", "--windows-service", "--vmodule=loop=2")
	values := writeFile(t, filepath.Join(t.TempDir(), "values.yaml"), "config:"+strings.ReplaceAll("\n"+file, "\n", "\n  "))
	runProgram(t, "helm", "template", chart, "--values="+values, "--set=image=sluice,apiServer.host=api")
}
