//go:build linux

package ipvs

import (
	"fmt"
	"testing"
	"time"

	"sluice/internal/agent/migration"
	"sluice/internal/linux/testbed"
	"sluice/internal/model"
	"sluice/internal/netutil"
	"sluice/test/framework/sandbox"
)

func TestKubeProxysServersAreAdoptedOrRemoved(t *testing.T) {
	fx := newFixture(t)
	fx.runShell(`ip link add kube-ipvs0 type dummy; ip addr add 10.96.0.1/32 dev kube-ipvs0; ip addr add 10.96.0.9/32 dev kube-ipvs0
		iptables -t nat -N KUBE-SERVICES; iptables -t nat -A POSTROUTING -j KUBE-SERVICES
		iptables -t nat -A KUBE-SERVICES -s 10.96.0.0/16 ! -o lo -j MASQUERADE
		printf '%s\n' '-A -t 10.96.0.1:80 -s rr' '-a -t 10.96.0.1:80 -r 10.244.1.2:8080 -m' '-A -t 10.96.0.9:80' \
			'-A -u 10.96.0.1:53 -s rr' '-a -u 10.96.0.1:53 -r 10.244.1.2:8080 -m' | ipvsadm -R`)
	request := fx.openConnection(web, fx.blue)
	// The node dials these from the Service address.
	own := []*testbed.Conn{sandbox.Must(fx.node.Dial(web, requestTimeout)), sandbox.Must(fx.node.Dial(dns, requestTimeout))}
	expectOwn := func(expected ...*testbed.Host) {
		t.Helper()
		for i, conn := range own {
			if reply, err := conn.Request(requestTimeout); err != nil || reply.Server != expected[i].Name {
				t.Errorf("the node's socket %d: got %v, %v; expected %s", i, reply, err, expected[i].Name)
			}
		}
	}
	expectOwn(fx.blue, fx.blue)
	load := fx.pod.StartLoad(100*time.Millisecond, web, dns)

	fx.options.KubeProxyServers = func() ([]netutil.Key, error) { return migration.IPVSServers(nil) }
	fx.setWebService(model.Service{})
	fx.setEndpoints(fx.blue)
	fx.start()
	fx.runOnNode(func() error { return migration.Remove(t.Context(), migration.Options{AdoptIPVS: true, Drain: true}) })
	if counts := load.Stop(); len(counts.Failures) > 0 || counts.Total() == 0 {
		t.Errorf("%d requests, with the failures %v", counts.Total(), counts.Failures)
	}
	fx.expectOutput("ip -o addr show kube-ipvs0 | awk '{print $4}'; ipvsadm -Sn | sed -n /10.96.0.9/p; iptables-save | sed -n /KUBE/p", "169.254.85.0/32")
	expectOwn(fx.blue, fx.blue)
	fx.expectBackend(fx.node.Host, web, fx.blue)

	fx.setEndpoints(fx.green)
	request()
	sandbox.RequireNoError(t, fx.detectDrift())
}

// The drain changes the ipsets in two rounds, on top of the version that the previous process left.
func TestNextProcessDrainsToTheEnd(t *testing.T) {
	fx := newFixture(t)
	fx.setWebService(model.Service{})
	fx.setEndpoints(fx.blue)
	fx.start()
	request := fx.openConnection(web, fx.blue)
	fx.stop()
	fx.plane = New(fx.options)
	drained := make(chan error, 1)
	go func() { drained <- fx.node.Do(func() error { return fx.plane.Drain(t.Context()) }) }()
	sandbox.RequireNoError(t, testbed.WaitUntil(func() error {
		if weights := fx.runShell(buildWeightsCommand("-t", web)); weights != "10.244.1.2:8080 0" {
			return fmt.Errorf("the backends are %q", weights)
		}
		return nil
	}))
	fx.runShell("ipvsadm --set 1 0 0") // the next packet sets the connection's timeout to one second
	request()
	sandbox.RequireNoError(t, <-drained)
	fx.expectOutput("ipvsadm -Sn")
}
