//go:build linux

package packaging

import (
	"errors"
	"fmt"
	"net/netip"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"

	"sluice/internal/linux/testbed"
	"sluice/test/framework/apiserver"
	"sluice/test/framework/sandbox"
)

const system = "/namespaces/kube-system/"

func readDeployFile(name string) string {
	return string(sandbox.Must(os.ReadFile("../../deploy/" + name)))
}

func TestUnit(t *testing.T) {
	requireProgram(t, "systemd-analyze")
	unit := strings.ReplaceAll(readDeployFile("sluice.service"), "/usr/local/bin/sluice", getBinaryPath())
	path := writeFile(t, filepath.Join(t.TempDir(), "sluice.service"), unit)
	if _, warningLog := captureOutput(t, exec.Command("systemd-analyze", "verify", path)); strings.Contains(warningLog, "sluice.service") {
		t.Error(warningLog)
	}
}

// cluster is an API server whose kubelet is the test.
type cluster struct {
	bed *testbed.Testbed
	api *apiserver.Server
}

// runAdminCommand runs kubectl or kubeadm.
func (c cluster) runAdminCommand(t *testing.T, program string, args ...string) string {
	cmd := exec.Command(program, append(args, "--kubeconfig="+c.api.AdminKubeconfig())...)
	cmd.Env = append(os.Environ(), "KUBECACHEDIR="+c.bed.Path("cache"))
	var stdout []byte
	err := c.bed.Switch.Do(func() (err error) { stdout, err = cmd.Output(); return err })
	if exit, ok := errors.AsType[*exec.ExitError](err); ok {
		t.Fatalf("%s: %s", cmd, exit.Stderr)
	}
	sandbox.RequireNoError(t, err)
	return string(stdout)
}

func (c cluster) apply(t *testing.T, manifest string) {
	c.runAdminCommand(t, "kubectl", "apply", "--validate=strict", "--warnings-as-errors", "-f", writeFile(t, c.bed.Path("manifest.yaml"), manifest))
}

func (c cluster) getPodSpec(t *testing.T, daemonSet string) corev1.PodSpec {
	var set appsv1.DaemonSet
	sandbox.RequireNoError(t, c.api.Get("/apis/apps/v1"+system+"daemonsets/"+daemonSet, &set))
	return set.Spec.Template.Spec
}

// createVolumes returns the node's path for each of a pod's volumes, and for its service account under "".
func (c cluster) createVolumes(t *testing.T, node *testbed.Node, pod corev1.PodSpec) map[string]string {
	paths := map[string]string{"": t.TempDir()}
	if pod.ServiceAccountName != "" {
		writeFile(t, paths[""]+"/token", c.runAdminCommand(t, "kubectl", "-n", "kube-system", "create", "token", pod.ServiceAccountName))
		writeFile(t, paths[""]+"/ca.crt", string(sandbox.Must(os.ReadFile(c.api.CAFile))))
	}
	for _, volume := range pod.Volumes {
		paths[volume.Name] = t.TempDir() // which also stands in for the machine's /lib/modules
		switch {
		case volume.ConfigMap != nil:
			var files corev1.ConfigMap
			sandbox.RequireNoError(t, c.api.Get("/api/v1"+system+"configmaps/"+volume.ConfigMap.Name, &files))
			for name, content := range files.Data {
				writeFile(t, filepath.Join(paths[volume.Name], name), content)
			}
		case volume.HostPath != nil && *volume.HostPath.Type == corev1.HostPathFileOrCreate:
			paths[volume.Name] = volume.HostPath.Path
			sandbox.RequireNoError(t, node.Do(func() error { return os.WriteFile(volume.HostPath.Path, nil, 0o600) }))
		}
	}
	return paths
}

// start runs a pod's init containers to their end, and starts its container, if it has one.
func (c cluster) start(t *testing.T, node *testbed.Node, pod corev1.PodSpec) (main *container, volumes map[string]string) {
	volumes = c.createVolumes(t, node, pod)
	for i, spec := range append(pod.InitContainers, pod.Containers...) {
		mounts := map[string]string{"/var/run/secrets/kubernetes.io/serviceaccount": volumes[""]}
		for _, mount := range spec.VolumeMounts {
			mounts[mount.MountPath] = volumes[mount.Name]
		}
		if main = startContainer(t, node, spec, mounts); i < len(pod.InitContainers) {
			sandbox.RequireNoError(t, main.cmd.Wait())
		}
	}
	return main, volumes
}

// addNode adds a node with a Service of its own, and returns a request to that Service.
func (c cluster) addNode(t *testing.T, name string) (node *testbed.Node, request func() error) {
	node = sandbox.Must(c.bed.AddNode(name, testbed.NodeOptions{}))
	client, backend := sandbox.Must(node.AddPod(name+"-client")), sandbox.Must(node.AddPod(name+"-backend"))
	sandbox.Must(backend.Serve(8080))
	clusterIP := netip.AddrFrom4([4]byte{10, 96, 1, byte(len(c.bed.Nodes))})
	sandbox.RequireNoError(t, errors.Join(
		c.api.Create(apiserver.Nodes, fmt.Sprintf("{metadata: {name: %s}, status: {addresses: [{type: InternalIP, address: %s}]}}", name, node.IP[testbed.IPv4])),
		c.api.Create(apiserver.Services, fmt.Sprintf("{metadata: {name: %s}, spec: {clusterIP: %s, ports: [{port: 80}]}}", name, clusterIP)),
		c.api.Create(apiserver.EndpointSlices, fmt.Sprintf(`{metadata: {name: %[1]s, labels: {kubernetes.io/service-name: %[1]s}},
			addressType: IPv4, ports: [{name: "", port: 8080}], endpoints: [{addresses: [%[2]s]}]}`, name, backend.IP[testbed.IPv4])),
	))
	return node, func() error {
		_, err := client.Request(testbed.To(testbed.TCP, clusterIP, 80), time.Second)
		return err
	}
}

func (c *container) waitForLog(t *testing.T, text string) {
	t.Helper()
	sandbox.RequireNoError(t, testbed.WaitUntil(func() error {
		if !strings.Contains(c.readOutput(), text) {
			return fmt.Errorf("the log lacks %q", text)
		}
		return nil
	}))
}

// stop requires a clean exit from a run that logged no warning but those expected.
func (c *container) stop(t *testing.T, warnings int) {
	t.Helper()
	sandbox.RequireNoError(t, errors.Join(c.cmd.Process.Signal(syscall.SIGTERM), c.cmd.Wait()))
	if log := "\n" + c.readOutput(); strings.Count(log, "\nW") != warnings || strings.Contains(log, "\nE") {
		t.Error("the log has unexpected warnings")
	}
}

const kubeadmSettings = `
apiVersion: kubeadm.k8s.io/v1beta4
kind: InitConfiguration
localAPIEndpoint: {advertiseAddress: %s}
---
apiVersion: kubeadm.k8s.io/v1beta4
kind: ClusterConfiguration
kubernetesVersion: %s
---
apiVersion: kubeproxy.config.k8s.io/v1alpha1
kind: KubeProxyConfiguration
conntrack: {maxPerCore: 0}
`

// The tests leave the conntrack limit alone, because it is the whole machine's.
func TestInACluster(t *testing.T) {
	requireProgram(t, "helm", "kubectl", "kubeadm")
	sandbox.Require(t, "apiserver", apiserver.Installed())
	l := sandbox.New(t)
	c := cluster{l, sandbox.Must(apiserver.Start(l))}
	host := l.Switch.IP[testbed.IPv4].String()

	t.Run("kubeadm's DaemonSet", func(t *testing.T) {
		settings := fmt.Sprintf(kubeadmSettings, host, strings.TrimSpace(runProgram(t, "kubeadm", "version", "-o", "short")))
		c.runAdminCommand(t, "kubeadm", "init", "phase", "addon", "kube-proxy", "--config="+writeFile(t, l.Path("kubeadm.yaml"), settings))
		node, request := c.addNode(t, "swapped")
		proxy, volumes := c.start(t, node, c.getPodSpec(t, "kube-proxy"))
		sandbox.RequireNoError(t, testbed.WaitUntil(request))

		writeFile(t, volumes["kube-proxy"]+"/config.conf", "mode: broken")
		proxy.waitForLog(t, "restart to apply")
		if _, body, err := node.Get("http://127.0.0.1:10249/configz"); !strings.Contains(body, `"hostnameOverride":"swapped"`) {
			t.Errorf("/configz: %v: %s", err, body)
		}
		proxy.stop(t, 1)
		sandbox.RequireNoError(t, request())
	})

	t.Run("the chart, then uninstall", func(t *testing.T) {
		c.apply(t, renderChart(t, "charted", "image=sluice", "apiServer.host="+host, "config.conntrack.maxPerCore=0"))
		node, request := c.addNode(t, "fresh")
		proxy, _ := c.start(t, node, c.getPodSpec(t, "charted"))
		sandbox.RequireNoError(t, testbed.WaitUntil(request))
		if got, err := node.Run("cat", "/proc/sys/net/netfilter/nf_conntrack_tcp_timeout_close_wait"); got != "3600\n" {
			t.Errorf("after the init container, the timeout is %q: %v", got, err)
		}
		proxy.stop(t, 0)

		c.apply(t, readDeployFile("uninstall.yaml"))
		pod := c.getPodSpec(t, "sluice-uninstall")
		pod.Containers = nil
		if c.start(t, node, pod); request() == nil {
			t.Error("the Service still answers")
		}
	})

	t.Run("other manifests are valid", func(t *testing.T) {
		c.apply(t, readDeployFile("sluice.yaml"))
		c.apply(t, readDeployFile("dry-run.yaml"))
		c.apply(t, renderChart(t, "beside", "image=sluice", "kubeProxyConfigMap=kube-proxy", "serviceProxyName=sluice"))
		c.apply(t, renderChart(t, "tuned", "image=sluice", "apiServer.host=fd00::1", "config.mode=ebpf", "config.healthzBindAddress=[::]:99",
			"extraArgs={-v=2}", "extraEnv[0].name=A", "extraEnv[0].value=b", "podAnnotations.a=b", "imagePullSecrets[0].name=s",
			"podLabels.team=network", "extraVolumes[0].name=ca,extraVolumes[0].secret.secretName=ca",
			"extraVolumeMounts[0].name=ca,extraVolumeMounts[0].mountPath=/ca"))
		if main := c.getPodSpec(t, "tuned").Containers[0]; !*main.SecurityContext.Privileged || main.ReadinessProbe.HTTPGet.Port.IntVal != 99 {
			t.Errorf("the values did not reach %+v", main)
		}
		c.apply(t, renderChart(t, "surging", "image=sluice", "apiServer.host=api", "maxSurge=10%"))
		if probe := c.getPodSpec(t, "surging").Containers[0].ReadinessProbe; probe.Exec == nil {
			t.Errorf("with maxSurge, the old pod would answer the probe %+v", probe)
		}
	})
}
