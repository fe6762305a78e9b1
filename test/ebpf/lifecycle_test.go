//go:build linux

package ebpf

import (
	"errors"
	"fmt"
	"math"
	"net"
	"os/exec"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/cilium/ebpf"

	"sluice/internal/admin/api"
	"sluice/internal/dataplane/ebpf/attach"
	"sluice/internal/dataplane/ebpf/bpf"
	"sluice/internal/linux/testbed"
	"sluice/test/framework/sandbox"
	"sluice/test/framework/sluicebin"
)

// withPodHooks calls use in the node's namespace, with the hooks of the client pod's interface.
func (e *testEnv) withPodHooks(use func(attach.Pair) error) {
	sandbox.RequireNoError(e, e.node.Do(func() error {
		return use(attach.FlowCache.GetHooks(sandbox.Must(net.InterfaceByName(podInterface)).Index, attach.HasTCX()))
	}))
}

func (e *testEnv) countAttached(group attach.Group) (interfaceCount int) {
	sandbox.RequireNoError(e, e.node.Do(func() error {
		attached, err := group.FindAttached()
		interfaceCount = len(attached)
		return err
	}))
	return interfaceCount
}

func (e *testEnv) waitForRemoval(group attach.Group) {
	e.Helper()
	e.waitUntil(func() error {
		if count := e.countAttached(group); count > 0 {
			return fmt.Errorf("%d interfaces still have the programs %v", count, group)
		}
		return nil
	})
}

func (e *testEnv) openTypicalFlows(s *service) []*flow {
	return slices.Concat(e.openFlows(e.pod, s.listTargets()...), e.openFlows(e.externalClient, listTargets(e.node.IP, s.getNodePort())...))
}

func TestFlowsSurviveCrashRestartAndUninstall(t *testing.T) {
	e := newEnv(t, testbed.NodeOptions{})
	e.runShell(e.node.Host, "umount /sys/fs/bpf")
	e.startSluice()
	flows := e.openTypicalFlows(e.remote)
	e.expectCached(flows...)

	e.sluice.Kill()
	e.sendBurst(append(e.openTypicalFlows(e.local), flows...)...)
	e.startSluice()
	e.expectCached(flows...)

	sandbox.RequireNoError(t, e.sluice.Stop())
	e.expectUncached(flows...) // the next proxy does not know of the cache
	sandbox.RequireNoError(t, e.launchSluice("--cleanup").Wait())
	if count := e.countAttached(attach.FlowCache); count > 0 {
		t.Errorf("--cleanup left programs on %d interfaces", count)
	}
}

func TestDetachedProgramsAreRestored(t *testing.T) {
	e := newEnv(t, testbed.NodeOptions{})
	e.startSluice("--iptables-sync-period=1s")
	flows := e.openTypicalFlows(e.remote)
	e.expectCached(flows...)
	e.withPodHooks(func(hooks attach.Pair) error { return attach.DetachAll([]attach.Pair{hooks}) })
	e.sendBurst(flows...)
	e.waitForStatus(func(s *api.Status) bool { return strings.Contains(s.LastRepair.Message, podInterface) })
	e.expectCached(flows...)
	e.runShell(e.node.Host, "%s verify", sluicebin.Path())
}

func TestFullCacheCostsSpeedOnly(t *testing.T) {
	e := newEnv(t, testbed.NodeOptions{})
	e.startSluice()
	var cache *ebpf.Map
	e.withPodHooks(func(hooks attach.Pair) (err error) {
		cache, err = attach.OpenMap(hooks.Ingress, bpf.BPFMapSluiceFlows)
		return err
	})
	defer cache.Close()
	keys := make([]bpf.BPFTuple, cache.MaxEntries())
	for i := range keys {
		keys[i].Sport, keys[i].Dport = uint16(i), uint16(i>>16)
	}
	sandbox.Must(cache.BatchUpdate(keys, slices.Repeat([]bpf.BPFFlow{{Expires: math.MaxUint64}}, len(keys)), nil))
	flows := e.openTypicalFlows(e.remote)
	e.expectUncached(flows...)

	// Garbage collection frees the entries once they have expired.
	sandbox.Must(cache.BatchUpdate(keys[:100], make([]bpf.BPFFlow, 100), nil))
	e.expectCached(flows...)
}

func TestInitOnlyForAnotherModeRemovesThePrograms(t *testing.T) {
	e := newEnv(t, testbed.NodeOptions{})
	e.startSluice()
	sandbox.RequireNoError(t, e.sluice.Stop())
	sandbox.RequireNoError(t, e.launchSluice("--init-only").Wait())
	kept := e.countAttached(attach.FlowCache)
	sandbox.RequireNoError(t, e.launchSluice("--init-only", "--proxy-mode=nftables").Wait())
	if left := e.countAttached(attach.FlowCache); kept == 0 || left > 0 {
		t.Errorf("%d interfaces had programs after --init-only for ebpf, and %d after that for nftables", kept, left)
	}
}

func (e *testEnv) startRelease() {
	path, err := exec.LookPath("sluice-release")
	sandbox.Require(e, "sluice-release", err)
	e.sluice = e.launchBinary(path)
	e.waitForOutput(path+" status -o json", `"ready": true`) // a command speaks only its own release's protocol
}

// listAffinityBackends returns the backend of a new connection from each kind of client.
func (e *testEnv) listAffinityBackends(s *service) (backends []string) {
	for _, client := range []*testbed.Host{e.pod, e.externalClient, e.node.Host} {
		for _, target := range s.listTargets() {
			backends = append(backends, sandbox.Must(client.Request(target, timeout)).Server)
		}
	}
	return backends
}

func TestUpgradeFromRelease(t *testing.T) {
	t.Parallel()
	for name, script := range map[string]string{"pinned": "true", "without a BPF file system": "umount /sys/fs/bpf"} {
		t.Run(name, func(t *testing.T) {
			e := newEnv(t, testbed.NodeOptions{})
			// Under emulation, a restart outlasts the default timeout of the idle UDP flows.
			e.runShell(e.node.Host, "%s; cd /proc/sys/net/netfilter; echo 600 | tee nf_conntrack_udp_timeout nf_conntrack_udp_timeout_stream", script)
			backends := []*testbed.Host{e.localBackend, e.remoteBackend}
			plain, sticky := &service{number: 3, backends: backends}, &service{number: 4, backends: backends, affinity: true}
			e.writeServices(e.remote, plain, sticky)
			e.startRelease()
			flows := slices.Concat(e.openTypicalFlows(plain), e.openTypicalFlows(plain), e.openFlows(e.node.Host, plain.listTargets()...))
			translated, affinity := e.connect(e.node.Host, e.remote.getClusterIPs()[testbed.IPv4]), e.listAffinityBackends(sticky)
			load := e.externalClient.StartLoad(10*time.Millisecond, testbed.To(testbed.TCP, e.node.IP[testbed.IPv4], plain.getNodePort()))

			sandbox.RequireNoError(t, e.sluice.Stop())
			e.startSluice()
			sandbox.RequireNoError(t, errors.Join(load.Stop().Failures...))
			if actual := e.listAffinityBackends(sticky); !slices.Equal(actual, affinity) {
				t.Errorf("the backends with affinity changed from %v to %v", affinity, actual)
			}
			translated.expectPeer()
			time.Sleep(2 * time.Second) // past the first count of the old programs' connections
			e.sendBurst(flows...)
			e.sluice.Kill() // the next process continues the drain
			e.startSluice()
			e.sendBurst(flows...)

			flows = slices.DeleteFunc(flows, func(f *flow) bool { return f.target.Protocol == testbed.TCP && f.Close() == nil })
			e.waitForRemoval(attach.LegacyNAT)
			e.waitForOutput("(find /sys/fs/bpf; nft list tables) | grep -c 'bpf/sluice\\|sluice-ebpf'", "0")
			e.expectCached(append(e.openTypicalFlows(plain), flows[:4]...)...)
		})
	}
}

func TestAnotherModeDrainsTheReleasedPrograms(t *testing.T) {
	e := newEnv(t, testbed.NodeOptions{})
	e.startRelease()
	f := e.openFlows(e.externalClient, testbed.To(testbed.TCP, e.node.IP[testbed.IPv4], e.remote.getNodePort()))[0]
	sandbox.RequireNoError(t, e.sluice.Stop())
	e.startSluice("--proxy-mode=nftables")
	time.Sleep(2 * time.Second) // past the first count of the old programs' connections
	e.sendBurst(f)
	sandbox.RequireNoError(t, f.Close())
	e.waitForRemoval(attach.LegacyNAT)
	e.openFlows(e.pod, e.remote.listTargets()...)
}
