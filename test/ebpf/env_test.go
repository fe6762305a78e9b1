//go:build linux

package ebpf

import (
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"strings"
	"testing"
	"time"

	_ "sluice/internal/cli" // so that go test does not reuse a result from before the product changed

	"sluice/internal/admin/api"
	"sluice/internal/linux/testbed"
	"sluice/test/framework/sandbox"
	"sluice/test/framework/sluicebin"
)

func TestMain(m *testing.M) { os.Exit(sandbox.MainWithSluice(m)) }

const (
	backendPort = 8080
	echoPort    = 7 // behind port 81 of each Service
	timeout     = 10 * time.Second

	podInterface, localInterface = testbed.PodLinkPrefix + "1", testbed.PodLinkPrefix + "2"
)

// service is a NodePort Service with TCP and UDP on the ports 80 and 81, in both families.
type service struct {
	number   int
	affinity bool
	backends []*testbed.Host
}

func (s *service) getClusterIPs() testbed.Addrs {
	return testbed.MustPrefixes("10.96.0.0/24", "fd00:96::/112").Numbered(s.number)
}

func (s *service) getNodePort() uint16 { return uint16(30000 + 2*s.number) }

func (s *service) listTargets() []testbed.Target { return listTargets(s.getClusterIPs(), 80) }

func listTargets(addrs testbed.Addrs, port uint16) (targets []testbed.Target) {
	for _, addr := range addrs {
		targets = append(targets, testbed.To(testbed.TCP, addr, port), testbed.To(testbed.UDP, addr, port))
	}
	return targets
}

func (s *service) appendManifests(text []byte) []byte {
	text = fmt.Appendf(text, `---
apiVersion: v1
kind: Service
metadata: {name: s%d}
spec:
  type: NodePort
  sessionAffinity: %s
  clusterIP: "%s"
  clusterIPs: ["%[3]s", "%s"]
  ports:
  - {name: tcp, port: 80, nodePort: %d}
  - {name: udp, port: 80, nodePort: %[5]d, protocol: UDP}
  - {name: echo-tcp, port: 81, nodePort: %d}
  - {name: echo-udp, port: 81, nodePort: %[6]d, protocol: UDP}
`, s.number, map[bool]string{false: "None", true: "ClientIP"}[s.affinity],
		s.getClusterIPs()[testbed.IPv4], s.getClusterIPs()[testbed.IPv6], s.getNodePort(), s.getNodePort()+1)
	for _, family := range testbed.Families {
		text = fmt.Appendf(text, `---
apiVersion: discovery.k8s.io/v1
kind: EndpointSlice
metadata: {name: s%d-%d, labels: {kubernetes.io/service-name: s%[1]d}}
addressType: %[3]s
ports:
- {name: tcp, port: %d}
- {name: udp, port: %[4]d, protocol: UDP}
- {name: echo-tcp, port: %d}
- {name: echo-udp, port: %[5]d, protocol: UDP}
endpoints:
`, s.number, int(family), family, backendPort, echoPort)
		for _, backend := range s.backends {
			text = fmt.Appendf(text, "- {addresses: [\"%s\"]}\n", backend.IP[family])
		}
	}
	return text
}

// testEnv is a node with a client pod and an outside client, and one Service each for a local and a remote backend.
type testEnv struct {
	*testing.T
	bed                         *testbed.Testbed
	node                        *testbed.Node
	pod, externalClient         *testbed.Host
	localBackend, remoteBackend *testbed.Host
	local, remote               *service
	sluice                      *testbed.Process
}

func newEnv(t *testing.T, options testbed.NodeOptions) *testEnv {
	t.Parallel()
	sandbox.Require(t, "bpf", testbed.CanUseBPF())
	e := &testEnv{T: t, bed: sandbox.New(t)}
	e.node = sandbox.Must(e.bed.AddNode("node", options))
	e.pod, e.externalClient = sandbox.Must(e.node.AddPod("pod")), sandbox.Must(e.bed.AddExternalHost("outsider", e.node))
	e.localBackend = sandbox.Must(e.node.AddPod("local"))
	e.remoteBackend = sandbox.Must(sandbox.Must(e.bed.AddNode("remote-node", testbed.NodeOptions{})).AddPod("remote"))
	sandbox.Must(e.localBackend.Serve(backendPort))
	sandbox.Must(e.remoteBackend.Serve(backendPort))
	e.local, e.remote = &service{number: 1, backends: []*testbed.Host{e.localBackend}}, &service{number: 2, backends: []*testbed.Host{e.remoteBackend}}
	e.writeServices(e.local, e.remote)
	e.runShell(e.node.Host, `nft 'add table inet slow-path
		add counter inet slow-path original; add counter inet slow-path reply
		add chain inet slow-path forward { type filter hook forward priority -10; }
		add rule inet slow-path forward meta l4proto { tcp, udp } ct direction original counter name "original"
		add rule inet slow-path forward meta l4proto { tcp, udp } ct direction reply counter name "reply"'`)
	return e
}

func forEachPodNetwork(t *testing.T, test func(*testEnv)) {
	t.Parallel()
	t.Run("routed", func(t *testing.T) { test(newEnv(t, testbed.NodeOptions{})) })
	t.Run("bridged", func(t *testing.T) {
		sandbox.Require(t, "br_netfilter", testbed.CanBridge())
		test(newEnv(t, testbed.NodeOptions{Bridged: true}))
	})
}

func (e *testEnv) writeServices(services ...*service) {
	var text []byte
	for _, s := range services {
		text = s.appendManifests(text)
	}
	sandbox.RequireNoError(e, e.bed.WriteFile("services.yaml", text))
}

func (e *testEnv) launchBinary(path string, flags ...string) *testbed.Process {
	args := []string{"--manifests=" + e.bed.Path("services.yaml"), "--cluster-cidr=" + testbed.ClusterCIDR.String()}
	return sandbox.StartProxy(e.T, e.node, testbed.Proxy{Path: path, Mode: "ebpf", Args: args}, flags...)
}

func (e *testEnv) launchSluice(flags ...string) *testbed.Process {
	return e.launchBinary(sluicebin.Path(), flags...)
}

// startSluice returns once every interface has been handled.
func (e *testEnv) startSluice(flags ...string) {
	e.Helper()
	e.sluice = e.launchSluice(flags...)
	interfaceCount := strings.Count(e.runShell(e.node.Host, "ip -o link show up"), "\n") // without the loopback interface
	e.waitForStatus(func(status *api.Status) bool {
		cache := status.FlowCache
		return cache == nil || cache.AcceleratedInterfaces+len(cache.UnacceleratedInterfaces) == interfaceCount
	})
}

func (e *testEnv) waitForStatus(matches func(*api.Status) bool) {
	e.Helper()
	e.waitUntil(func() error {
		var status api.Status
		text, err := e.node.Run(sluicebin.Path(), "status", "-o", "json")
		if err = errors.Join(err, json.Unmarshal([]byte(text), &status)); err != nil || !status.Ready || !matches(&status) {
			return errors.Join(fmt.Errorf("unexpected status: %s", text), err, e.sluice.Alive())
		}
		return nil
	})
}

func (e *testEnv) waitUntil(check func() error) {
	e.Helper()
	sandbox.RequireNoError(e, testbed.WaitUntil(check))
}

// waitForOutput repeats a shell command on the node until its output contains expected.
func (e *testEnv) waitForOutput(command, expected string) {
	e.Helper()
	e.waitUntil(func() error {
		if output, err := e.node.Run("sh", "-c", command); !strings.Contains(output, expected) {
			return errors.Join(fmt.Errorf("%s printed %q; expected %q", command, output, expected), err)
		}
		return nil
	})
}

func (e *testEnv) runShell(host *testbed.Host, format string, args ...any) string {
	e.Helper()
	output, err := host.Run("sh", "-ec", fmt.Sprintf(format, args...))
	sandbox.RequireNoError(e, err)
	return strings.TrimSpace(output)
}
