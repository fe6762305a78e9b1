//go:build linux

package scenario

import (
	"errors"
	"fmt"
	"testing"
	"time"

	"github.com/rogpeppe/go-internal/txtar"

	"sluice/internal/linux/testbed"
	"sluice/test/framework/sandbox"
)

// Every host serves these ports.
const (
	backendPort      = 8080
	otherBackendPort = 8081
)

// testEnv is the state of one scenario.
type testEnv struct {
	t    *testing.T
	mode mode
	bed  *testbed.Testbed

	hosts     map[string]*testbed.Host
	nodes     map[string]*testbed.Node
	servers   map[string]*testbed.Server // on backendPort
	files     map[string][]byte          // the scenario's own
	objects   *objects
	api       *apiMirror // nil where the proxies read manifests
	protocols []testbed.Protocol

	proxies        []*testbed.Process // those that should be running
	synced         bool               // they have applied the objects as they are
	held           map[string][]heldFlow
	loadGenerators []*testbed.LoadGenerator
	attempts       []chan error
}

func newEmptyTestEnv(t *testing.T) *testEnv {
	w := &testEnv{
		t: t, bed: sandbox.New(t),
		hosts: map[string]*testbed.Host{}, nodes: map[string]*testbed.Node{}, files: map[string][]byte{}, held: map[string][]heldFlow{},
		servers:   map[string]*testbed.Server{},
		protocols: []testbed.Protocol{testbed.TCP, testbed.UDP},
	}
	w.objects = newObjects(w.bed.Switch)
	sandbox.Must(w.bed.Switch.Serve(backendPort, testbed.TCP))
	return w
}

func newTestEnv(t *testing.T, m mode, files []txtar.File) *testEnv {
	w := newEmptyTestEnv(t)
	w.mode = m
	for _, file := range files {
		w.files[file.Name] = file.Data
	}
	w.addNode("1", "a", testbed.NodeOptions{Masquerade: true})
	w.addNode("2", "b", testbed.NodeOptions{Masquerade: true, Bridged: true})
	return w
}

func (w *testEnv) addNode(number, zone string, options testbed.NodeOptions) {
	node := sandbox.Must(w.bed.AddNode("node"+number, options))
	w.nodes[node.Name] = node
	w.objects.setNode(node, zone)
	for _, h := range []*testbed.Host{
		node.Host,
		sandbox.Must(node.AddPod(zone + "1")),
		sandbox.Must(node.AddPod(zone + "2")),
		sandbox.Must(node.AddPod("pod" + number)),
		sandbox.Must(w.bed.AddExternalHost("out"+number, node)),
	} {
		w.hosts[h.Name] = h
		w.servers[h.Name] = sandbox.Must(h.Serve(backendPort))
		sandbox.Must(h.Serve(otherBackendPort))
	}
	w.prepareNode(node)
}

func (w *testEnv) prepareNode(node *testbed.Node) {
	if w.mode.setupScript != "" {
		sandbox.Must(node.Run("sh", "-ec", w.mode.setupScript))
	}
}

func findByName[V any](kind string, among map[string]V, name string) (V, error) {
	value, found := among[name]
	if !found {
		return value, fmt.Errorf("there is no %s %q", kind, name)
	}
	return value, nil
}

// sync waits until the running proxies have applied the objects, and the load generators have tried the result.
//
// Each version of the manifests moves a sentinel Service to a new port. When that
// answers, a proxy has reached the version; when the next one's does, it has finished with it.
func (w *testEnv) sync() error {
	if w.synced {
		return nil
	}
	for range 2 {
		if err := w.publishObjects(); err != nil {
			return err
		}
		for i, proxy := range w.proxies {
			if err := w.waitForSentinel(w.bed.Nodes[i], proxy); err != nil {
				return err
			}
		}
	}
	w.synced = true
	return w.waitForLoadProgress()
}

func (w *testEnv) publishObjects() error {
	if w.objects.nextVersion(); w.api != nil {
		return w.api.storeDocuments(w.objects.documents)
	}
	text, err := w.objects.renderManifests()
	if err != nil {
		return err
	}
	return w.bed.WriteFile(manifestsFile, text)
}

func (w *testEnv) waitForSentinel(node *testbed.Node, proxy *testbed.Process) error {
	var timeout time.Duration
	for _, target := range w.objects.getSentinelTargets() {
		err := testbed.WaitUntil(func() error {
			timeout += 10 * time.Millisecond // early requests vanish, but a slow machine needs time to answer
			_, err := node.Request(target, timeout)
			return errors.Join(proxy.Alive(), err)
		})
		if err != nil {
			return fmt.Errorf("%s does not serve the manifests: %w", proxy.Name, err)
		}
	}
	return nil
}

func (w *testEnv) waitForLoadProgress() error {
	const requests = 40
	goals := make([]int, len(w.loadGenerators))
	for i, generator := range w.loadGenerators {
		goals[i] = generator.Counts().Total() + requests
	}
	return testbed.WaitUntil(func() error {
		for i, generator := range w.loadGenerators {
			if counts := generator.Counts(); len(counts.Failures) > 0 {
				return testbed.Permanent(errors.Join(counts.Failures...))
			} else if counts.Total() < goals[i] {
				return errors.New("a load generator makes no progress")
			}
		}
		return nil
	})
}
