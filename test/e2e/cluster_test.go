//go:build linux && e2e

package e2e

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"runtime"
	"strings"
	"sync"
	"testing"
	"time"

	"sluice/internal/linux/testbed"
	"sluice/test/framework/apiserver"
	"sluice/test/framework/sandbox"
)

// stepTimeout bounds one shell script or one wait. It allows for a rollout on a busy machine.
const stepTimeout = 6 * time.Minute

// cluster has its control plane on the testbed's switch. node1 and node2 have the label pool=main and run
// the backends; node3 has pool=canary. Every node runs a client pod.
type cluster struct {
	bed            *testbed.Testbed
	api            *apiserver.Server
	nodes          []*node
	externalHost   *testbed.Host
	kubeProxyImage string
}

var startClusterOnce = sync.OnceValues(startCluster)

// getCluster returns the cluster that all tests share, with kubeadm's kube-proxy serving and no state of Sluice's.
func getCluster(t *testing.T) *cluster {
	t.Helper()
	c, err := startClusterOnce()
	sandbox.RequireNoError(t, err)
	sandbox.RequireNoError(t, c.restoreKubeProxy())
	t.Cleanup(func() {
		if t.Failed() {
			t.Log(c.describePods())
		}
	})
	return c
}

func startCluster() (*cluster, error) {
	bed, err := testbed.New()
	if err != nil {
		return nil, err
	}
	version, err := captureOutput(exec.Command("kubeadm", "version", "--output=short"))
	if err != nil {
		return nil, err
	}
	version = strings.TrimSpace(version)
	c := &cluster{bed: bed, kubeProxyImage: "cluster.test/kube-proxy:" + strings.ReplaceAll(version, "+", "_")}
	if err := bed.WriteFile("kubeadm.yaml", []byte(readTestData("kubeadm.yaml", "KUBERNETES_VERSION", version))); err != nil {
		return nil, err
	}
	if err := writeImages(c.kubeProxyImage); err != nil {
		return nil, err
	}
	for _, step := range []func() error{installPrograms, c.startControlPlane, c.startNodes, c.startAddons} {
		if err := step(); err != nil {
			return nil, fmt.Errorf("starting the cluster: %w", err)
		}
	}
	return c, nil
}

// installPrograms puts the plugin on PATH, and the proxy's binary where the nodes see it.
func installPrograms() error {
	directory := getStatePath("bin")
	return errors.Join(
		os.WriteFile(getStatePath("shared", "sluice"), sandbox.Must(os.ReadFile(getDistPath("sluice-linux-"+runtime.GOARCH))), 0o755),
		os.Mkdir(directory, 0o755),
		os.Symlink(getDistPath("kubectl-sluice-linux-"+runtime.GOARCH), directory+"/kubectl-sluice"),
		os.Setenv("PATH", directory+":"+os.Getenv("PATH")))
}

func (c *cluster) startControlPlane() (err error) {
	if c.api, err = apiserver.Start(c.bed, apiserver.EnableServiceAccounts, "--kubelet-preferred-address-types=InternalIP"); err != nil {
		return err
	}
	common := []string{"--kubeconfig=" + c.api.AdminKubeconfig(), "--leader-elect=false", "--secure-port=0"}
	_, managerErr := c.bed.Switch.Start(exec.Command("kube-controller-manager",
		append(common, "--root-ca-file="+c.api.CAFile, "--node-monitor-grace-period=5m")...))
	_, schedulerErr := c.bed.Switch.Start(exec.Command("kube-scheduler", common...))
	return errors.Join(managerErr, schedulerErr)
}

func (c *cluster) startNodes() error {
	kubeconfig, err := c.runScript("kubectl config view --flatten")
	if err != nil {
		return err
	}
	for index, pool := range []string{"main", "main", "canary"} {
		n := &node{Node: sandbox.Must(c.bed.AddNode(fmt.Sprint("node", index+1), testbed.NodeOptions{}))}
		c.nodes = append(c.nodes, n)
		err := errors.Join(
			c.api.Create(apiserver.Nodes, fmt.Sprintf("{metadata: {name: %s, labels: {pool: %s}}, spec: {podCIDR: %q, podCIDRs: [%[3]q, %q]}}",
				n.Name, pool, n.PodCIDR[testbed.IPv4], n.PodCIDR[testbed.IPv6])),
			n.Do(func() error {
				return testbed.Sysctl(map[string]string{"net.bridge.bridge-nf-call-iptables": "1", "net.bridge.bridge-nf-call-ip6tables": "1"})
			}),
			n.writeConfig(kubeconfig))
		for _, family := range testbed.Families { // the API server and the tests connect to pods
			_, routeErr := c.bed.Switch.Run("ip", "route", "add", n.PodCIDR[family].String(), "via", n.IP[family].String())
			err = errors.Join(err, routeErr)
		}
		if err != nil {
			return err
		}
		if err := n.startInit(); err != nil {
			return err
		}
	}
	c.externalHost, err = c.bed.AddExternalHost("external", c.nodes[0].Node)
	return err
}

func (c *cluster) startAddons() error {
	_, err := c.runScript(`
		kubeadm init phase addon all --kubeconfig="$KUBECONFIG" --config=` + c.bed.Path("kubeadm.yaml") + `
		kubectl -n kube-system patch deployment/coredns -p '{"spec":{"template":{"spec":{"nodeSelector":{"pool":"main"}}}}}'
		kubectl apply --server-side --force-conflicts -f test/e2e/testdata/cluster.yaml
		kubectl wait --for=condition=Ready nodes --all --timeout=5m
		kubectl -n kube-system rollout status deployment/coredns
		kubectl rollout status deployment/web
		kubectl rollout status daemonset/client`)
	if err != nil {
		return fmt.Errorf("%w\n%s", err, c.describePods())
	}
	return nil
}

// runScript runs a shell script as an administrator would, in the repository's root, and returns its standard output.
func (c *cluster) runScript(script string) (stdout string, err error) {
	cmd := exec.Command("timeout", fmt.Sprint(stepTimeout.Seconds()), "bash", "-euo", "pipefail", "-c", script)
	cmd.Dir = repositoryRoot
	cmd.Env = append(os.Environ(), "KUBECONFIG="+c.api.AdminKubeconfig(), "HOME="+getStatePath("home"))
	err = c.bed.Switch.Do(func() error { stdout, err = captureOutput(cmd); return err })
	return stdout, err
}

func (c *cluster) mustRunScript(t *testing.T, script string) string {
	t.Helper()
	stdout, err := c.runScript(script)
	sandbox.RequireNoError(t, err)
	return stdout
}

func (c *cluster) describePods() string {
	stdout, err := c.runScript("kubectl get pods -A -o wide; kubectl get events -A --field-selector=type=Warning --sort-by=.lastTimestamp | tail -n 20")
	return fmt.Sprint(stdout, err)
}

// restoreKubeProxy undoes whatever an earlier test has left, also if that test failed halfway.
func (c *cluster) restoreKubeProxy() error {
	_, err := c.runScript(`
		for release in $(helm list -n kube-system --short); do helm uninstall -n kube-system "$release" --wait; done
		kubectl -n kube-system delete daemonset sluice sluice-dry-run sluice-uninstall --ignore-not-found --cascade=foreground
		kubectl label nodes --all service-proxy-
		kubectl label service web service.kubernetes.io/service-proxy-name-
		kubeadm init phase addon kube-proxy --kubeconfig="$KUBECONFIG" --config=` + c.bed.Path("kubeadm.yaml") + `
		kubectl -n kube-system rollout status daemonset/kube-proxy`)
	if err != nil {
		return err
	}
	for _, n := range c.nodes {
		if err := waitUntil(func() error { return n.checkProxy(kubeProxy) }); err != nil {
			return err
		}
		if _, err := captureOutput(exec.Command("nsenter", "--all", fmt.Sprint("--target=", n.initProcess.Process.Pid), "/shared/sluice", "uninstall")); err != nil {
			return err
		}
	}
	return nil
}

// waitUntil polls slowly, because most checks start a process.
func waitUntil(check func() error) error {
	return testbed.WaitUntilTimeout(stepTimeout/2, func() error {
		err := check()
		if err != nil {
			time.Sleep(time.Second)
		}
		return err
	})
}
