//go:build linux

package apiserver_test

import (
	"os/exec"
	"strings"
	"testing"

	"sluice/internal/linux/testbed"
	"sluice/test/framework/apiserver"
	"sluice/test/framework/sandbox"
)

func TestObjectsSurviveARestartAndTheProxyMayOnlyWatchThem(t *testing.T) {
	sandbox.Isolated(t, func(t *testing.T) {
		_, noKubectl := exec.LookPath("kubectl")
		sandbox.Require(t, "kubectl", noKubectl)
		sandbox.Require(t, "apiserver", apiserver.Installed())
		l := sandbox.New(t)
		node := sandbox.Must(l.AddNode("node", testbed.NodeOptions{}))
		api := sandbox.Must(apiserver.Start(l))
		sandbox.RequireNoError(t, api.Create(apiserver.Services, "{metadata: {name: web}, spec: {ports: [{port: 80}]}}"))
		sandbox.RequireNoError(t, api.Patch(apiserver.Services+"/web", "spec: {type: NodePort}"))
		sandbox.RequireNoError(t, api.Restart())

		asProxy := func(args ...string) (string, error) {
			return node.Run("kubectl", append(args, "--kubeconfig="+api.Kubeconfig, "--cache-dir="+l.Path("cache"))...)
		}
		if list, err := asProxy("get", "services"); !strings.Contains(list, "NodePort") {
			t.Errorf("the proxy's list lacks the patched Service: %v\n%s", err, list)
		}
		if answer, _ := asProxy("get", "service", "web"); !strings.Contains(answer, "Forbidden") {
			t.Errorf("the proxy has more than its stock role: %s", answer)
		}
		sandbox.RequireNoError(t, api.Delete(apiserver.Services+"/web"))
		if api.Get(apiserver.Services+"/web", nil) == nil {
			t.Error("the Service is still there")
		}
	})
}
