package demo

import (
	"context"
	"errors"
	"io/fs"
	"net"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	"sigs.k8s.io/yaml"

	"sluice/examples"
	"sluice/internal/linux/testbed"
	"sluice/internal/model"
)

const (
	replicas      = 3
	nodeName      = "node"
	canaryService = "web-canary"
	canaryBackend = "canary-a"

	manifests   = "web" // the directory's name, in examples.Files and under environmentConfig.dir
	serviceFile = manifests + "/service.yaml"
	sliceFile   = manifests + "/endpointslice.yaml"
)

// environment is where the demo runs: in namespaces, or on loopback.
type environment interface {
	buildConfig(example exampleFrontends) (environmentConfig, error)
	// listen makes a backend's socket, on that port if it can choose.
	listen(name string, port uint16) (net.Listener, error)
	startAgent(ctx context.Context, manifests string) error
	// getAgentMode fails while the agent cannot tell, and permanently once it has exited.
	getAgentMode() (string, error)
	readAgentLog() string
}

// exampleFrontends are the example Service's frontends.
type exampleFrontends struct {
	clusterIP netip.AddrPort
	nodePort  uint16
}

// environmentConfig is the example Service adapted to an environment.
type environmentConfig struct {
	title, note, summary string
	dir                  string // for the manifests
	clusterIP, nodePort  requestPath
}

// demoState is the demo's backends, manifests and agent.
type demoState struct {
	environment environment
	environmentConfig
	backends []*backend // oldest first
	service  corev1.Service
	slice    discoveryv1.EndpointSlice
}

type backend struct {
	name        string
	listener    net.Listener
	terminating bool
}

func newDemoState(env environment) (s *demoState, err error) {
	s = &demoState{environment: env}
	service := &s.service
	if err := errors.Join(decodeExample(serviceFile, service), decodeExample(sliceFile, &s.slice)); err != nil {
		return nil, err
	}
	port := &service.Spec.Ports[0]
	example := exampleFrontends{netip.AddrPortFrom(netip.MustParseAddr(service.Spec.ClusterIP), uint16(port.Port)), uint16(port.NodePort)}
	if s.environmentConfig, err = env.buildConfig(example); err != nil {
		return nil, err
	}
	service.Spec.ClusterIP = s.clusterIP.to.Addr().String()
	port.Port, port.NodePort = int32(s.clusterIP.to.Port()), int32(s.nodePort.to.Port())
	if err := errors.Join(os.CopyFS(s.dir, examples.Files), s.writeServices("")); err != nil {
		return nil, err
	}
	for _, name := range [replicas]string{"web-v1-a", "web-v1-b", "web-v1-c"} {
		if err := s.addBackend(name); err != nil {
			return nil, err
		}
	}
	return s, s.writeEndpointSlices()
}

// writeServices writes the example Service. With a traffic split it adds the canary's Service, on the next port of the same address.
func (s *demoState) writeServices(split string) error {
	service, canary := s.service.DeepCopy(), s.service.DeepCopy()
	if split == "" {
		return s.writeObjects(serviceFile, service)
	}
	service.Annotations = map[string]string{model.SplitAnnotation: split}
	canary.Name, canary.Spec.Type, canary.Spec.Ports[0].NodePort = canaryService, corev1.ServiceTypeClusterIP, 0
	canary.Spec.Ports[0].Port++
	return s.writeObjects(serviceFile, service, canary)
}

func (s *demoState) writeObjects(name string, objects ...any) error {
	var documents []byte
	for _, object := range objects {
		text, err := yaml.Marshal(object)
		if err != nil {
			return err
		}
		documents = slices.Concat(documents, []byte("---\n"), text)
	}
	return s.writeManifest(name, documents)
}

func decodeExample[T any](name string, object *T) error {
	text, err := fs.ReadFile(examples.Files, name)
	if err != nil {
		return err
	}
	return yaml.Unmarshal(text, object)
}

// writeManifest replaces a manifest in one step. Windows refuses that while the agent reads the file.
func (s *demoState) writeManifest(name string, text []byte) error {
	tempPath := filepath.Join(s.dir, "draft")
	if err := os.WriteFile(tempPath, text, 0o600); err != nil {
		return err
	}
	return testbed.WaitUntil(func() error { return os.Rename(tempPath, filepath.Join(s.dir, name)) })
}

// waitForAgent waits until the agent serves, and returns the mode that it reports.
func (s *demoState) waitForAgent(ctx context.Context) (mode string, err error) {
	var timeout time.Duration
	err = testbed.WaitUntil(func() (err error) {
		if ctx.Err() != nil {
			return testbed.Permanent(ctx.Err())
		}
		timeout += 10 * time.Millisecond // early requests vanish, but a slow machine needs time to answer
		if mode, err = s.environment.getAgentMode(); err == nil {
			_, err = s.clusterIP.sendRequest(timeout)
		}
		return err
	})
	return mode, err
}

func (s *demoState) addBackend(name string) error {
	listener, err := s.environment.listen(name, uint16(*s.slice.Ports[0].Port))
	if err == nil {
		s.backends = append(s.backends, &backend{name: name, listener: listener})
		go serveName(listener, name)
	}
	return err
}

// findBackend returns one by name. It must not have been removed.
func (s *demoState) findBackend(name string) *backend {
	return s.backends[slices.IndexFunc(s.backends, func(b *backend) bool { return b.name == name })]
}

// removeBackend closes a backend's listener, so that a request sent to it would fail.
func (s *demoState) removeBackend(removed *backend) error {
	s.backends = slices.DeleteFunc(s.backends, func(b *backend) bool { return b == removed })
	return errors.Join(removed.listener.Close(), s.writeEndpointSlices())
}

// writeEndpointSlices rewrites the EndpointSlices, as Kubernetes would. Each backend has its own, since their ports may differ.
func (s *demoState) writeEndpointSlices() error {
	var objects []any
	for _, b := range s.backends {
		slice, addr := s.slice.DeepCopy(), getListenerAddr(b.listener)
		slice.Name, slice.Ports[0].Port = b.name, new(int32(addr.Port()))
		slice.Endpoints = []discoveryv1.Endpoint{{
			Addresses:  []string{addr.Addr().String()},
			NodeName:   new(nodeName),
			Conditions: discoveryv1.EndpointConditions{Ready: new(!b.terminating), Terminating: &b.terminating},
		}}
		if b.name == canaryBackend {
			slice.Labels[discoveryv1.LabelServiceName] = canaryService
		}
		objects = append(objects, slice)
	}
	return s.writeObjects(sliceFile, objects...)
}
