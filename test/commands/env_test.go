//go:build linux

package commands

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"sluice/internal/kubectlplugin"
	"sluice/internal/linux/testbed"
	"sluice/test/framework/apiserver"
	"sluice/test/framework/sandbox"
	"sluice/test/framework/sluicebin"
)

const pluginName = "kubectl-sluice"

// TestMain is also the plugin, when kubectl runs the test binary through a link of that name.
func TestMain(m *testing.M) {
	if filepath.Base(os.Args[0]) == pluginName {
		os.Exit(kubectlplugin.Main(context.Background(), os.Args[1:], kubectlplugin.Streams{In: os.Stdin, Out: os.Stdout, Err: os.Stderr}))
	}
	os.Exit(sandbox.MainWithSluice(m))
}

// testEnv is an API server, a kubelet for all its nodes, and one node that runs the agent, with two pods.
type testEnv struct {
	bed            *testbed.Testbed
	api            *apiserver.Server
	kubelet        *fakeKubelet
	node           *testbed.Node
	client, server *testbed.Host
}

// TestCommands shares one API server, which takes seconds to start.
func TestCommands(t *testing.T) {
	_, err := exec.LookPath("kubectl")
	sandbox.Require(t, "kube-apiserver", errors.Join(apiserver.Installed(), err))
	e := &testEnv{bed: sandbox.New(t)}
	e.api, e.kubelet = sandbox.Must(apiserver.Start(e.bed)), startKubelet(t, e.bed.Switch)
	e.node = sandbox.Must(e.bed.AddNode("real", testbed.NodeOptions{}))
	e.client, e.server = sandbox.Must(e.node.AddPod("client")), sandbox.Must(e.node.AddPod("server"))
	sandbox.Must(e.server.Serve(8080))
	sandbox.RequireNoError(t, errors.Join(e.addNode("real", "real", "Running"), os.Symlink(sandbox.Must(os.Executable()), e.bed.Path(pluginName))))
	e.kubelet.setHandler("sluice-real", e.runOnNode)
	e.addServices(t)
	sandbox.StartProxy(t, e.node, testbed.Proxy{Path: sluicebin.Path(), Kubeconfig: e.api.Kubeconfig})
	sandbox.RequireNoError(t, testbed.WaitUntil(func() error { _, err := e.node.Run(sluicebin.Path(), "status"); return err }))

	t.Run("OneNode", e.testOneNode)
	t.Run("Fleet", e.testFleet)
}

// addNode adds a Node in a pool, and unless phase is empty, the pod of its agent.
func (e *testEnv) addNode(name, pool, phase string) error {
	const pods = "/api/v1/namespaces/kube-system/pods"
	err := e.api.Create(apiserver.Nodes, fmt.Sprintf(`{metadata: {name: %s, labels: {pool: %s}},
status: {addresses: [{type: InternalIP, address: %s}], daemonEndpoints: {kubeletEndpoint: {Port: %d}}}}`, name, pool, e.bed.Switch.IP[testbed.IPv4], e.kubelet.port))
	if err != nil || phase == "" {
		return err
	}
	err = e.api.Create(pods, fmt.Sprintf(`{metadata: {name: sluice-%s, labels: {app.kubernetes.io/name: sluice}},
spec: {nodeName: %[1]s, hostNetwork: true, containers: [{name: sidecar, image: other}, {name: sluice, image: proxy}]}}`, name))
	return errors.Join(err, e.api.Patch(pods+"/sluice-"+name+"/status", fmt.Sprintf("{status: {phase: %s}}", phase)))
}

func (e *testEnv) runOnNode(ctx context.Context, request execRequest) (int, error) {
	cmd := exec.CommandContext(ctx, sluicebin.Path(), request.command[1:]...)
	cmd.Stdin, cmd.Stdout, cmd.Stderr = request.stdin, request.stdout, request.stderr
	err := e.node.Do(cmd.Run)
	if exit, ok := errors.AsType[*exec.ExitError](err); ok {
		return exit.ExitCode(), nil
	}
	return 0, err
}

// runPlugin runs `kubectl sluice`, and returns its standard output and error together.
func (e *testEnv) runPlugin(t *testing.T, args, stdin string) (output string, exitStatus int) {
	cmd := exec.CommandContext(t.Context(), "kubectl", append([]string{"sluice"}, strings.Fields(args)...)...)
	cmd.Env = append(os.Environ(), "KUBECONFIG="+e.api.AdminKubeconfig(), "PATH="+filepath.Dir(e.bed.Path(pluginName))+":"+os.Getenv("PATH"))
	var combined strings.Builder
	cmd.Stdin, cmd.Stdout, cmd.Stderr = strings.NewReader(stdin), &combined, &combined
	if err := e.bed.Switch.Do(cmd.Run); cmd.ProcessState == nil {
		t.Fatal(err)
	}
	return combined.String(), cmd.ProcessState.ExitCode()
}

// checkPlugin requires an exit status, and output that matches pattern, in which a space matches any number.
func (e *testEnv) checkPlugin(t *testing.T, args string, expectedStatus int, pattern string) (output string) {
	t.Helper()
	output, exitStatus := e.runPlugin(t, args, "")
	if exitStatus != expectedStatus || !regexp.MustCompile(strings.ReplaceAll(pattern, " ", " +")).MatchString(output) {
		t.Errorf("kubectl sluice %s: exit status %d, expected %d and %q:\n%.3000s", args, exitStatus, expectedStatus, pattern, output)
	}
	t.Logf("kubectl sluice %s\n%.2500s", args, output)
	return output
}
