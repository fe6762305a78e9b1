package kubectlplugin

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"strings"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/serializer"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"
	"k8s.io/client-go/tools/remotecommand"
	"k8s.io/client-go/util/exec"
	"k8s.io/streaming/pkg/httpstream"

	"sluice/internal/version"
)

// errNotSluice is the error of a node whose proxy is still kube-proxy.
var errNotSluice = errors.New("the proxy's image has no sluice program")

// cluster is a connection to the API server, with the user's credentials.
type cluster struct {
	config     *rest.Config
	core       *rest.RESTClient
	parameters runtime.ParameterCodec
}

func newCluster(kubeconfig clientcmd.ClientConfig) (*cluster, error) {
	config, err := kubeconfig.ClientConfig()
	if err != nil {
		return nil, fmt.Errorf("reading the kubeconfig: %w", err)
	}
	scheme := runtime.NewScheme()
	scheme.AddKnownTypes(corev1.SchemeGroupVersion, &corev1.PodList{}, &corev1.NodeList{}, &corev1.PodExecOptions{})
	metav1.AddToGroupVersion(scheme, corev1.SchemeGroupVersion)
	config.GroupVersion, config.APIPath = &corev1.SchemeGroupVersion, "/api"
	config.NegotiatedSerializer = serializer.NewCodecFactory(scheme).WithoutConversion()
	config.UserAgent = "kubectl-sluice/" + version.Get().GitVersion
	core, err := rest.RESTClientFor(config)
	return &cluster{config: config, core: core, parameters: runtime.NewParameterCodec(scheme)}, err
}

// exec runs sluice in the agent's container. An error means that the command did not run to its end.
// After an error the streams may still be written to.
func (c *cluster) exec(ctx context.Context, a agent, command []string, streams remotecommand.StreamOptions) (exitStatus int, err error) {
	if a.err != nil {
		return 0, a.err
	}
	executor, err := c.newExecutor(a, command, streams)
	if err != nil {
		return 0, err
	}
	// The executors ignore a cancellation while they wait for the protocol upgrade.
	done := make(chan error, 1)
	go func() { done <- executor.StreamWithContext(ctx, streams) }()
	select {
	case err = <-done:
	case <-ctx.Done():
		err = ctx.Err()
	}
	if exit, ok := errors.AsType[exec.CodeExitError](err); ok {
		return exit.Code, nil
	}
	if err != nil && strings.Contains(err.Error(), "executable file not found") { // the runtimes report it only as text
		return 0, errNotSluice
	}
	return 0, err
}

// newExecutor uses WebSocket, and SPDY for API servers and proxies that refuse it, as kubectl does.
func (c *cluster) newExecutor(a agent, command []string, streams remotecommand.StreamOptions) (remotecommand.Executor, error) {
	url := c.core.Post().Namespace(a.namespace).Resource("pods").Name(a.pod).SubResource("exec").VersionedParams(&corev1.PodExecOptions{
		Container: a.container, Command: a.buildCommandLine(command),
		Stdin: streams.Stdin != nil, Stdout: true, Stderr: streams.Stderr != nil, TTY: streams.Tty,
	}, c.parameters).URL()
	spdy, err := remotecommand.NewSPDYExecutor(c.config, http.MethodPost, url)
	if err != nil {
		return nil, err
	}
	webSocket, err := remotecommand.NewWebSocketExecutor(c.config, http.MethodGet, url.String())
	if err != nil {
		return nil, err
	}
	return remotecommand.NewFallbackExecutor(webSocket, spdy, func(err error) bool {
		return httpstream.IsUpgradeFailure(err) || httpstream.IsHTTPSProxyError(err)
	})
}
