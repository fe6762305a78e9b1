package demo

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"

	"sluice/internal/linux/testbed"
)

// Run runs the demo in a sandbox, with the agent in a mode or, if that is empty, its
// default. Without namespaces it runs on loopback. It returns an error if any request fails.
func Run(ctx context.Context, mode string, out io.Writer) error {
	err := testbed.Sandbox(func() error {
		l, err := testbed.New()
		if err != nil {
			return runOnLoopback(ctx, mode, out, err)
		}
		defer l.Close()
		env, err := newNamespaceEnvironment(l, mode)
		if err != nil {
			return runOnLoopback(ctx, mode, out, err)
		}
		return runDemo(ctx, env, out)
	})
	if errors.Is(err, testbed.ErrForbidden) {
		return runOnLoopback(ctx, mode, out, testbed.ErrForbidden)
	}
	return err
}

// namespaceEnvironment is a node with pods, and a machine outside the cluster.
type namespaceEnvironment struct {
	testbed                *testbed.Testbed
	node                   *testbed.Node
	client, externalClient *testbed.Host
	mode                   string
	agent                  *testbed.Process
}

func newNamespaceEnvironment(l *testbed.Testbed, mode string) (env *namespaceEnvironment, err error) {
	env = &namespaceEnvironment{testbed: l, mode: mode}
	if env.node, err = l.AddNode("node", testbed.NodeOptions{}); err != nil {
		return nil, err
	}
	if env.client, err = env.node.AddPod("client"); err != nil {
		return nil, err
	}
	env.externalClient, err = l.AddExternalHost("outside", env.node)
	return env, err
}

func (env *namespaceEnvironment) buildConfig(example exampleFrontends) (environmentConfig, error) {
	return environmentConfig{
		title:     "A node with three backends, in throwaway namespaces",
		summary:   "The namespaces end here. Nothing on this machine has changed.",
		dir:       env.testbed.Path("."),
		clusterIP: requestPath{"From a pod", env.client.DialContext, example.clusterIP},
		nodePort:  requestPath{"From outside", env.externalClient.DialContext, netip.AddrPortFrom(env.node.IP[testbed.IPv4], example.nodePort)},
	}, nil
}

func (env *namespaceEnvironment) listen(name string, port uint16) (listener net.Listener, err error) {
	pod, err := env.node.AddPod(name)
	if err != nil {
		return nil, err
	}
	err = pod.Do(func() error {
		listener, err = net.Listen("tcp4", netip.AddrPortFrom(pod.IP[testbed.IPv4], port).String())
		return err
	})
	return listener, err
}

func (env *namespaceEnvironment) startAgent(_ context.Context, manifests string) (err error) {
	env.agent, err = env.node.StartProxy(testbed.Proxy{Path: testbed.Self, Mode: env.mode},
		"--failover", "--manifests="+manifests, "--cluster-cidr="+testbed.ClusterCIDR.String())
	if err == nil {
		env.agent.Name = "the agent"
	}
	return err
}

func (env *namespaceEnvironment) getAgentMode() (string, error) {
	_, mode, err := env.node.Get("http://127.0.0.1:10249/proxyMode")
	if err = errors.Join(env.agent.Alive(), err); err != nil {
		return "", fmt.Errorf("asking the agent's mode: %w", err)
	}
	return mode, nil
}

func (env *namespaceEnvironment) readAgentLog() string { return env.agent.Log() }
