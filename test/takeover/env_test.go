//go:build linux

package takeover

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"regexp"
	"strings"
	"testing"
	"time"

	"sluice/internal/linux/testbed"
	"sluice/test/framework/apiserver"
	"sluice/test/framework/sandbox"
	"sluice/test/framework/sluicebin"
)

func TestMain(m *testing.M) { os.Exit(sandbox.MainWithSluice(m)) }

const (
	servicePort = 80
	backendPort = 8080
)

// cluster has its two backends on a node of their own, so that a missing masquerade shows.
type cluster struct {
	*testbed.Testbed
	api         *apiserver.Server
	blue, green *testbed.Host
	services    int
}

func newCluster(t *testing.T) *cluster {
	_, err := exec.LookPath("kube-proxy")
	sandbox.Require(t, "kube-proxy", err)
	sandbox.Require(t, "apiserver", apiserver.Installed())
	c := &cluster{Testbed: sandbox.New(t)}
	c.api = sandbox.Must(apiserver.Start(c.Testbed))
	far := sandbox.Must(c.AddNode("far", testbed.NodeOptions{}))
	c.blue, c.green = sandbox.Must(far.AddPod("blue")), sandbox.Must(far.AddPod("green"))
	sandbox.Must(c.blue.Serve(backendPort))
	sandbox.Must(c.green.Serve(backendPort))
	return c
}

type service struct {
	name     string
	ip       testbed.Addrs
	nodePort uint16
}

func (c *cluster) addService(t *testing.T, backend *testbed.Host) service {
	c.services++
	s := service{fmt.Sprint("s", c.services), apiserver.ServiceCIDR.Numbered(10 + c.services), uint16(30000 + c.services)}
	sandbox.RequireNoError(t, c.api.Create(apiserver.Services, fmt.Sprintf(`
metadata: {name: %s}
spec:
  type: NodePort
  ipFamilyPolicy: RequireDualStack
  clusterIP: "%s"
  clusterIPs: ["%[2]s", "%s"]
  ports:
  - {name: tcp, port: %d, nodePort: %d}
  - {name: udp, port: %[4]d, nodePort: %[5]d, protocol: UDP}`, s.name, s.ip[testbed.IPv4], s.ip[testbed.IPv6], servicePort, s.nodePort)))
	for _, f := range testbed.Families {
		sandbox.RequireNoError(t, c.api.Create(apiserver.EndpointSlices, fmt.Sprintf(`
metadata: {name: %s-%d, labels: {kubernetes.io/service-name: %[1]s}}
addressType: %[3]s
ports: [{name: tcp, port: %d}, {name: udp, port: %[4]d, protocol: UDP}]
endpoints: [{addresses: ["%s"]}]`, s.name, int(f), f, backendPort, backend.IP[f])))
	}
	return s
}

func (c *cluster) setBackend(t *testing.T, s service, backend *testbed.Host) {
	for _, f := range testbed.Families {
		path := fmt.Sprintf("%s/%s-%d", apiserver.EndpointSlices, s.name, int(f))
		sandbox.RequireNoError(t, c.api.Patch(path, fmt.Sprintf(`endpoints: [{addresses: ["%s"]}]`, backend.IP[f])))
	}
}

// node is where the proxies run in sequence, with a client of each kind.
type node struct {
	*testbed.Node
	cluster      *cluster
	backend      string // of iptables
	pod, outside *testbed.Host
}

func (c *cluster) addNode(t *testing.T, backend string) node {
	name := fmt.Sprint("node", len(c.Nodes))
	n := node{Node: sandbox.Must(c.AddNode(name, testbed.NodeOptions{})), cluster: c, backend: backend}
	n.pod, n.outside = sandbox.Must(n.AddPod(name+"-pod")), sandbox.Must(c.AddExternalHost(name+"-outside", n.Node))
	sandbox.RequireNoError(t, c.api.Create(apiserver.Nodes, fmt.Sprintf(`
metadata: {name: %s}
status: {addresses: [{type: InternalIP, address: "%s"}, {type: InternalIP, address: "%s"}]}`, name, n.IP[testbed.IPv4], n.IP[testbed.IPv6])))
	return n
}

// runShell runs a script in which ipt stands for the iptables of both families.
func (n node) runShell(t *testing.T, script string) string {
	t.Helper()
	out, err := n.Run("sh", "-ec", fmt.Sprintf(`ipt() { iptables-%s "$@"; ip6tables-%[1]s "$@"; }; %s`, n.backend, script))
	sandbox.RequireNoError(t, err)
	return strings.TrimSpace(out)
}

func (n node) dumpRules(t *testing.T) string {
	return n.runShell(t, "for table in nat filter mangle; do ipt -t $table -S; done; nft list tables; nft list chains | grep -E 'nat-prerouting|sluice-marker' || true")
}

func (n node) expectNoRule(t *testing.T, pattern string) {
	t.Helper()
	if found := regexp.MustCompile(".*("+pattern+").*").FindAllString(n.dumpRules(t), -1); found != nil {
		t.Errorf("still on the node:\n%s", strings.Join(found, "\n"))
	}
}

// startKubeProxy gives it the node's back end under the plain names, as its image does.
func (n node) startKubeProxy(t *testing.T, mode string, args ...string) *testbed.Process {
	dir := n.cluster.Path(n.Name + "-bin")
	n.runShell(t, fmt.Sprintf(`mkdir -p %s; for name in iptables ip6tables; do for verb in "" -save -restore; do
		ln -sf "$(command -v xtables-%s-multi)" %[1]s/$name$verb; done; done`, dir, n.backend))
	return sandbox.StartProxy(t, n.Node, testbed.Proxy{
		Path: "kube-proxy", Mode: mode, Kubeconfig: n.cluster.api.Kubeconfig, Env: []string{"PATH=" + dir + ":" + os.Getenv("PATH")},
	}, args...)
}

func (n node) startSluice(t *testing.T, mode string, args ...string) *testbed.Process {
	return sandbox.StartProxy(t, n.Node, testbed.Proxy{Path: sluicebin.Path(), Mode: mode, Kubeconfig: n.cluster.api.Kubeconfig}, args...)
}

func waitForLog(t *testing.T, p *testbed.Process, text string) {
	t.Helper()
	sandbox.RequireNoError(t, testbed.WaitUntil(func() error {
		if strings.Contains(p.Log(), text) {
			return nil
		}
		return errors.Join(fmt.Errorf("%s has not logged %q", p.Name, text), p.Alive())
	}))
}

// path is one client and frontend of a Service.
type path struct {
	from *testbed.Host
	to   testbed.Target
}

func (n node) listPaths(s service, protocols ...testbed.Protocol) (listPaths []path) {
	for _, protocol := range protocols {
		for _, f := range testbed.Families {
			clusterIP := testbed.To(protocol, s.ip[f], servicePort)
			listPaths = append(listPaths, path{n.pod, clusterIP}, path{n.Host, clusterIP}, path{n.outside, testbed.To(protocol, n.IP[f], s.nodePort)})
		}
	}
	return listPaths
}

func waitForBackend(t *testing.T, backend *testbed.Host, paths ...path) {
	t.Helper()
	for _, p := range paths {
		sandbox.RequireNoError(t, testbed.WaitUntil(func() error {
			if reply, err := p.from.Request(p.to, 250*time.Millisecond); err != nil || reply.Server != backend.Name {
				return errors.Join(fmt.Errorf("%s to %s: got %q, expected %s", p.from.Name, p.to, reply.Server, backend.Name), err)
			}
			return nil
		}))
	}
}

// startLoad makes new connections on each path. The function that it returns stops them, and fails the test if any failed.
func startLoad(t *testing.T, pause time.Duration, paths ...path) (stop func()) {
	var generators []*testbed.LoadGenerator
	for _, p := range paths {
		generators = append(generators, p.from.StartLoad(pause, p.to))
	}
	return func() {
		t.Helper()
		total := 0
		for _, h := range generators {
			counts := h.Stop()
			if total += counts.Total(); len(counts.Failures) > 0 {
				t.Errorf("%d of %d requests failed, the first: %v", len(counts.Failures), counts.Total(), counts.Failures[0])
			}
		}
		if t.Logf("%d requests", total); total == 0 {
			t.Error("no traffic flowed")
		}
	}
}

// heldConnections is open connections.
type heldConnections map[path]*testbed.Conn

func holdConnections(t *testing.T, backend *testbed.Host, paths ...path) heldConnections {
	t.Helper()
	h := heldConnections{}
	for _, p := range paths {
		conn, err := p.from.Dial(p.to, testbed.DefaultTimeout)
		sandbox.RequireNoError(t, err)
		h[p] = conn
	}
	t.Cleanup(h.close)
	h.expectBackend(t, backend)
	return h
}

func (h heldConnections) expectBackend(t *testing.T, backend *testbed.Host) {
	t.Helper()
	for p, conn := range h {
		if reply, err := conn.Request(10 * time.Second); err != nil || reply.Server != backend.Name {
			t.Errorf("the connection from %s to %s: got %q, %v; expected %s", p.from.Name, p.to, reply.Server, err, backend.Name)
		}
	}
}

func (h heldConnections) close() {
	for _, conn := range h {
		conn.Close()
	}
}
