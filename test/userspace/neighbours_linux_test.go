package userspace

import (
	"errors"
	"fmt"
	"net/http"
	"os/exec"
	"testing"

	"sluice/internal/linux/testbed"
	"sluice/test/framework/sandbox"
	"sluice/test/framework/sluicebin"
)

func TestFlowsInOtherConntrackZones(t *testing.T) {
	w := newTestEnv(t)
	w.writeManifests(service("web", "", web, 0, w.a))
	w.startProxy()
	w.runShell(fmt.Sprintf(`for chain in PREROUTING OUTPUT; do for side in -s -d; do
		iptables -t raw -A $chain $side %s -j CT --zone 7; iptables -t raw -A $chain $side %s -j CT --zone 300; done; done`,
		w.pod.IP[testbed.IPv4], w.outside.IP[testbed.IPv4]))
	for _, client := range []*testbed.Host{w.pod, w.outside, w.node.Host, w.pod} {
		for _, protocol := range protocols {
			if reply, err := client.Request(testbed.Target{Protocol: protocol, Addr: web}, replyTimeout); reply.Server != "a" {
				t.Errorf("%s over %s: got %v, %v", client.Name, protocol, reply, err)
			}
		}
	}
	w.runShell("conntrack -L -p udp --zone 300 | grep -q " + web.Addr().String())
}

func TestIstioAmbientIsRefused(t *testing.T) {
	for backend, script := range map[string]string{
		"iptables": "ipset create istio-inpod-probes-v4 hash:ip",
		"nftables": "nft add table inet istio-ambient-nat",
	} {
		t.Run(backend, func(t *testing.T) {
			w := newTestEnv(t)
			w.writeManifests(service("web", "", web, 0, w.a))
			proxy := w.startProxy("--iptables-sync-period=2s")
			w.waitForBackend(w.pod, web, "a")

			w.runShell(script)
			w.waitUntil(func() error {
				reply, err := w.pod.Request(testbed.Target{Protocol: testbed.TCP, Addr: web}, replyTimeout)
				if err != nil {
					return testbed.Permanent(err)
				} else if reply.Client != w.pod.IP[testbed.IPv4] {
					return errors.New("the connection is still relayed")
				}
				return nil
			})
			w.waitUntil(func() error {
				status, _, err := w.node.Get("http://127.0.0.1:10256/livez")
				return errors.Join(err, contains(fmt.Sprint(status), fmt.Sprint(http.StatusServiceUnavailable)))
			})
			w.writeManifests(service("web", "", web, 0, w.b))
			w.waitForBackend(w.pod, web, "b")
			sandbox.RequireNoError(t, proxy.Stop())

			refused := sandbox.StartProxy(t, w.node, testbed.Proxy{Path: sluicebin.Path(), Mode: "userspace"}, "--manifests="+w.bed.Path("web.yaml"))
			if refused.Wait() == nil {
				t.Error("it ran")
			}
			w.waitForLog(refused, "needs a node without Istio's ambient mode")
		})
	}
}

func TestAFullDescriptorTableIsReported(t *testing.T) {
	w := newTestEnv(t)
	w.writeManifests(service("web", "", web, 0, w.a))
	proxy := sandbox.Must(w.node.Start(exec.Command("prlimit", "--nofile=200", sluicebin.Path(), "--proxy-mode=userspace",
		"--manifests="+w.bed.Path("web.yaml"), "--conntrack-max-per-core=0", "--oom-score-adj=0")))
	w.waitForBackend(w.pod, web, "a")
	for range 100 {
		if conn, err := w.pod.Dial(testbed.Target{Protocol: testbed.TCP, Addr: web}, replyTimeout); err == nil {
			defer conn.Close()
		}
	}
	w.waitForBackend(w.outside, web, "a")
	w.waitUntil(func() error {
		status, err := w.node.Run(sluicebin.Path(), "status")
		return errors.Join(err, contains(status, "descriptors, in userspace, with"))
	})
	w.waitForLog(proxy, "A table is full")
	w.waitForMetric(`sluice_table_limit{dataplane="userspace",table="descriptors"} 150`)
	_, metrics, err := w.node.Get("http://127.0.0.1:10249/metrics")
	if err != nil || contains(metrics, `sluice_table_full_total{dataplane="userspace",table="descriptors"} 0`) == nil {
		t.Errorf("the full table was not counted: %v", err)
	}
}
