//go:build linux

package takeover

import (
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"sluice/internal/admin/api"
	"sluice/internal/linux/testbed"
	"sluice/test/framework/apiserver"
	"sluice/test/framework/sandbox"
	"sluice/test/framework/sluicebin"
)

// waitForComparison polls `sluice compare` until check passes.
func (n node) waitForComparison(t *testing.T, check func(*api.Comparison) error) (comparison *api.Comparison) {
	t.Helper()
	sandbox.RequireNoError(t, testbed.WaitUntil(func() error {
		out, _ := n.Run("sh", "-c", sluicebin.Path()+" compare -o json || true")
		comparison = &api.Comparison{}
		if err := json.Unmarshal([]byte(out), comparison); err != nil {
			return fmt.Errorf("%w: %s", err, out)
		}
		if err := check(comparison); err != nil {
			return fmt.Errorf("%w: %s", err, out)
		}
		return nil
	}))
	return comparison
}

func expectAgreed(minCount int) func(*api.Comparison) error {
	return func(c *api.Comparison) error {
		if c.Agreed < int64(minCount) {
			return fmt.Errorf("fewer than %d connections agree", minCount)
		}
		return nil
	}
}

func expectDifference(kind, example string) func(*api.Comparison) error {
	return func(c *api.Comparison) error {
		i := slices.IndexFunc(c.Differences, func(d api.DifferenceKind) bool { return d.Kind == kind })
		if i < 0 || !strings.Contains(strings.Join(c.Differences[i].Examples, "\n"), example) {
			return fmt.Errorf("no difference %s with %q", kind, example)
		}
		return nil
	}
}

// dumpState returns all that a proxy could change on the node, without counters.
func (n node) dumpState(t *testing.T) string {
	return n.runShell(t, `nft --stateless list ruleset 2>/dev/null; for table in nat filter mangle; do ipt -t $table -S; done
		ip route show table all | grep -v 'fe80\|ff00'; ss -Hltn | sort; find /run/sluice 2>/dev/null || true; grep -r . /proc/sys/net/netfilter/*timeout*`)
}

func (c *cluster) addLocalLoadBalancer(t *testing.T, backend *testbed.Host, nodeName string) (s service, healthPort uint16) {
	s = c.addService(t, backend)
	healthPort = s.nodePort + 1000
	sandbox.RequireNoError(t, c.api.Patch(apiserver.Services+"/"+s.name,
		fmt.Sprintf("spec: {type: LoadBalancer, externalTrafficPolicy: Local, healthCheckNodePort: %d}", healthPort)))
	for _, f := range testbed.Families {
		sandbox.RequireNoError(t, c.api.Patch(fmt.Sprintf("%s/%s-%d", apiserver.EndpointSlices, s.name, int(f)),
			fmt.Sprintf(`endpoints: [{addresses: ["%s"], nodeName: %s}]`, backend.IP[f], nodeName)))
	}
	return s, healthPort
}

func (n node) addBackend(name string) *testbed.Host {
	backend := sandbox.Must(n.AddPod(n.Name + "-" + name))
	sandbox.Must(backend.Serve(backendPort))
	return backend
}

func testDryRun(t *testing.T, c *cluster, kubeProxyMode string) {
	n := c.addNode(t, "nft")
	local := n.addBackend("local")
	remote, moved := c.addService(t, c.blue), c.addService(t, c.blue)
	balanced, _ := c.addLocalLoadBalancer(t, local, n.Name)
	settings := []string{"--cluster-cidr=" + n.PodCIDR.String(), "--iptables-sync-period=1s", "--ipvs-sync-period=1s"}
	kubeProxy := n.startKubeProxy(t, kubeProxyMode, settings[0])
	remotePaths, localPaths := n.listPaths(remote, testbed.TCP, testbed.UDP), n.listPaths(balanced, testbed.TCP, testbed.UDP)
	localPaths = append(localPaths, path{local, testbed.To(testbed.TCP, balanced.ip[testbed.IPv4], servicePort)}) // a hairpin
	sendRequests := func() {
		waitForBackend(t, c.blue, remotePaths...)
		waitForBackend(t, local, localPaths...)
	}
	sendRequests()

	stateBefore, eventsBefore := n.dumpState(t), countEvents(t, c)
	dryRun := n.startSluice(t, "", append(settings, "--dry-run", "--failover", "--conntrack-udp-timeout=77s")...)
	n.waitForComparison(t, expectAgreed(0))
	sendRequests()
	healthy := n.waitForComparison(t, expectAgreed(len(remotePaths)+len(localPaths)))
	if len(healthy.Differences) > 0 || healthy.Inconclusive > 0 {
		t.Errorf("a healthy node has differences: %+v", healthy)
	}
	expectedKnown := map[string]string{"iptables": "UnknownClusterIPs", "nftables": "IPTablesRules", "ipvs": "IPVSDrain"}[kubeProxyMode]
	for _, name := range []string{expectedKnown, "StaleUDPFlows"} {
		if !slices.ContainsFunc(healthy.KnownDifferences, func(d api.KnownDifference) bool { return d.Name == name }) {
			t.Errorf("the documented differences lack %s: %+v", name, healthy.KnownDifferences)
		}
	}
	for command, expected := range map[string]string{
		"compare": ", 0 differ", "status": "this is a dry run", "ready": "ready", "check": "would run in mode nftables", "get services": remote.name,
	} {
		if out := n.runShell(t, sluicebin.Path()+" "+command); !strings.Contains(out, expected) {
			t.Errorf("sluice %s does not print %q:\n%s", command, expected, out)
		}
	}
	if stateAfter := n.dumpState(t); stateAfter != stateBefore || countEvents(t, c) != eventsBefore {
		t.Errorf("the dry run posted an event, or changed the node from:\n%s\nto:\n%s", stateBefore, stateAfter)
	}
	if strings.Contains(dryRun.Log(), "health check node port") {
		t.Error("the dry run tried to open a health check node port")
	}

	// A stopped kube-proxy keeps a backend that the Service no longer has.
	sandbox.RequireNoError(t, kubeProxy.Signal(syscall.SIGSTOP))
	c.setBackend(t, moved, c.green)
	stale := path{n.pod, testbed.To(testbed.TCP, moved.ip[testbed.IPv4], servicePort)}
	n.waitForComparison(t, func(comparison *api.Comparison) error {
		_, err := stale.from.Request(stale.to, time.Second)
		return errors.Join(err, expectDifference("OtherBackend", fmt.Sprintf("(default/%s:tcp), translated to %s:", moved.name, c.blue.IP[testbed.IPv4]))(comparison))
	})
	// A rule of other software masquerades a client that externalTrafficPolicy: Local preserves.
	n.runShell(t, fmt.Sprintf("iptables-nft -t nat -I POSTROUTING -d %s -j MASQUERADE", local.IP[testbed.IPv4]))
	waitForBackend(t, local, localPaths...)
	n.waitForComparison(t, expectDifference("WouldNotMasquerade", "from "+n.outside.IP[testbed.IPv4].String()))
	if out := n.runShell(t, sluicebin.Path()+" compare || echo exit status $?"); !strings.Contains(out, "exit status 1") {
		t.Errorf("expected exit status 1:\n%s", out)
	} else {
		t.Log(out)
	}

	// The proxy that replaces kube-proxy does not wait for the dry run.
	kubeProxy.Kill()
	n.startSluice(t, "")
	waitForBackend(t, c.green, stale)
}

func countEvents(t *testing.T, c *cluster) int {
	var events struct {
		Items []struct{ Metadata struct{ GenerateName string } }
	}
	sandbox.RequireNoError(t, c.api.Get(apiserver.Events, &events))
	count := 0
	for _, event := range events.Items {
		if event.Metadata.GenerateName == "sluice-" {
			count++
		}
	}
	return count
}
