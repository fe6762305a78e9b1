//go:build linux

package ipvs

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"strings"
	"testing"
	"time"

	"sluice/internal/linux/testbed"
	"sluice/internal/model"
	"sluice/internal/netutil"
	"sluice/test/framework/sandbox"
)

func TestRemovedBackendDrains(t *testing.T) {
	fx := newFixture(t)
	fx.setWebService(model.Service{})
	fx.setEndpoints(fx.blue)
	fx.start()
	request := fx.openConnection(web, fx.blue)
	fx.openConnection(dns, fx.blue)
	fx.setEndpoints(fx.green)
	fx.expectOutput(buildWeightsCommand("-t", web), "10.244.1.2:8080 0", "10.244.1.3:8080 1")
	fx.expectOutput(buildWeightsCommand("-u", dns), "10.244.1.3:8080 1")
	fx.expectBackend(fx.pod, web, fx.green)
	fx.start()
	sandbox.RequireNoError(t, fx.detectDrift())
	request()

	fx.setEndpoints(fx.blue, fx.green)
	fx.expectOutput(buildWeightsCommand("-t", web), "10.244.1.2:8080 1", "10.244.1.3:8080 1")
	fx.setEndpoints(fx.green)
	fx.runShell("ipvsadm --set 1 0 0") // the next packet sets the connection's timeout to one second
	request()
	sandbox.RequireNoError(t, testbed.WaitUntil(func() error {
		if err := fx.detectDrift(); err != nil {
			return testbed.Permanent(err)
		}
		if left := fx.runShell(buildWeightsCommand("-t", web)); left != "10.244.1.3:8080 1" {
			return fmt.Errorf("the backends are\n%s", left)
		}
		return nil
	}))
}

// requestFromFixedPort makes one request from a fixed port, and ends it with a reset, which frees the port at once.
func (fx *fixture) requestFromFixedPort() (server string) {
	sandbox.RequireNoError(fx.t, fx.pod.Do(func() error {
		dialer := net.Dialer{Timeout: requestTimeout, LocalAddr: &net.TCPAddr{Port: 20000}}
		conn, err := dialer.Dial("tcp4", web.Addr.String())
		if err != nil {
			return err
		}
		_, writeErr := conn.Write([]byte("?\n"))
		_, readErr := fmt.Fscan(conn, &server)
		return errors.Join(writeErr, readErr, conn.(*net.TCPConn).SetLinger(0), conn.Close())
	}))
	return server
}

func TestReusedPortIsScheduledAnewAndLosesNoSYN(t *testing.T) {
	fx := newFixture(t)
	fx.setWebService(model.Service{})
	fx.start()
	for _, backend := range []*testbed.Host{fx.blue, fx.green, fx.green, fx.blue} {
		fx.setEndpoints(backend)
		if got := fx.requestFromFixedPort(); got != backend.Name {
			t.Errorf("got %s, expected %s", got, backend.Name)
		}
	}
	out, err := fx.pod.Run("nstat", "-asz", "TcpExtTCPSynRetrans")
	if fields := strings.Fields(out); err != nil || len(fields) < 3 || fields[2] != "0" {
		t.Errorf("a SYN was sent again: %s, %v", out, err)
	}
}

func TestIdleConnectionOutlastsKeepalive(t *testing.T) {
	fx := newFixture(t)
	fx.setWebService(model.Service{})
	fx.setEndpoints(fx.blue)
	fx.start()
	fx.openConnection(web, fx.blue)
	var keepalive, expires int
	_, err := fmt.Sscan(fx.runShell(`cat /proc/sys/net/ipv4/tcp_keepalive_time; awk '$8 == "ESTABLISHED" {print $9}' /proc/net/ip_vs_conn`), &keepalive, &expires)
	if err != nil || expires <= keepalive {
		t.Errorf("IPVS forgets the connection in %d s, and keepalive fires in %d s (%v)", expires, keepalive, err)
	}

	fx.options.TCPTimeout, fx.options.TCPFinTimeout, fx.options.UDPTimeout = time.Minute, 20*time.Second, 30*time.Second
	fx.start()
	fx.expectOutput("ipvsadm -L --timeout; cd /proc/sys/net/ipv4/conf/all; cat arp_ignore arp_announce", "Timeout (tcp tcpfin udp): 60 20 30", "1", "2")
}

func TestServiceAddressExposesNoDaemon(t *testing.T) {
	fx := newFixture(t)
	fx.setWebService(model.Service{})
	fx.setEndpoints(fx.blue)
	fx.start()
	// A hostPort, as CNI portmap writes it.
	fx.runShell("iptables -t nat -A PREROUTING -m addrtype --dst-type LOCAL -p tcp -m multiport --dports 80,81 -j DNAT --to-destination 10.244.1.3:8080")
	fx.expectBackend(fx.out, testbed.To(testbed.TCP, loadBalancerAddr, 80), fx.blue)
	expectClosed := func(addrs ...netip.Addr) {
		t.Helper()
		for _, addr := range addrs {
			for _, to := range []testbed.Target{testbed.To(testbed.TCP, addr, backendPort), testbed.To(testbed.UDP, addr, backendPort)} {
				for _, client := range []*testbed.Host{fx.out, fx.node.Host} {
					if reply, err := client.Request(to, 200*time.Millisecond); err == nil {
						t.Errorf("%s to %s reached %v", client.Name, to, reply)
					}
				}
			}
		}
	}
	expectClosed(append(getReservedAddrs(netutil.IPv4).all(), clusterIP, loadBalancerAddr)...)
	if reply, err := fx.out.Request(testbed.To(testbed.TCP, loadBalancerAddr, 81), 200*time.Millisecond); err == nil {
		t.Errorf("the hostPort answered: %v", reply)
	}

	// An address that the node comes to have is the node's.
	fx.runShell("ip addr add 203.0.113.1/32 dev eth0")
	fx.update(model.Update{Host: &model.Host{Addrs: []netip.Addr{fx.node.IP[testbed.IPv4], loadBalancerAddr}}})
	fx.expectBackend(fx.out, testbed.To(testbed.TCP, loadBalancerAddr, backendPort), fx.node.Host)

	request := fx.openConnection(web, fx.blue)
	fx.update(model.Update{Services: model.Batch[model.Service]{Deleted: []model.Name{name}}})
	expectClosed(clusterIP)
	request()
}

func TestForeignServersAreLeftAlone(t *testing.T) {
	fx := newFixture(t)
	fx.runShell("ipvsadm -A -t 192.0.2.11:6443; ipvsadm -a -t 192.0.2.11:6443 -r 10.244.1.2:8080 -m; ipvsadm -A -t 10.96.0.1:443; ipvsadm -A -f 7")
	const list = "ipvsadm -Sn | sort"
	foreign := fx.runShell(list)
	fx.setWebService(model.Service{ExternalLocal: true})
	fx.setEndpoints(fx.blue)
	fx.start()
	fx.expectBackend(fx.out, testbed.To(testbed.TCP, fx.node.IP[testbed.IPv4], 6443), fx.blue)

	// The next process knows its predecessor's servers from the kernel alone.
	fx.planner.HandleUpdate(model.Update{Services: model.Batch[model.Service]{Deleted: []model.Name{name}}})
	fx.start()
	fx.expectOutput(list, foreign)

	fx.setWebService(model.Service{ExternalLocal: true})
	fx.runOnNode(func() error {
		other := New(fx.options)
		return errors.Join(other.Remove(t.Context()), other.Close())
	})
	fx.expectOutput(list+"; ipset list -n; ip link show type dummy; ip route show table local proto 85; iptables-save | sed -n /SLUICE/p", foreign)
}

// Each must turn new connections away from a backend that drains.
func TestSchedulers(t *testing.T) {
	fx := newFixture(t)
	fx.setWebService(model.Service{})
	fx.setEndpoints(fx.blue)
	fx.start()
	for scheduler := range strings.FieldsSeq("rr wrr lc wlc lblc lblcr dh sh mh sed nq fo ovf") {
		fx.setEndpoints(fx.blue)
		fx.plane.options.Scheduler = scheduler
		fx.setWebService(model.Service{AffinityTimeout: time.Minute})
		fx.setWebService(model.Service{})
		fx.expectBackend(fx.pod, web, fx.blue)
		fx.setEndpoints(fx.green)
		for _, client := range []*testbed.Host{fx.pod, fx.blue, fx.out, fx.node.Host} {
			fx.expectBackend(client, web, fx.green)
		}
	}
	fx.setWebService(model.Service{AffinityTimeout: time.Minute})
	fx.expectOutput("ipvsadm -Sn | grep '^-A -t 10.96.0.1:80'", "-A -t 10.96.0.1:80 -s ovf -p 60")

	if fx.node.Do(func() error { return fx.plane.probeServer(netutil.IPv4, "none-such") }) == nil {
		t.Error("the probe accepts an unknown scheduler")
	}
}

func TestRejectedBackendDoesNotBlockOthers(t *testing.T) {
	fx := newFixture(t)
	fx.setWebService(model.Service{})
	fx.start()
	fx.setEndpoints(&testbed.Host{IP: testbed.Addrs{netip.MustParseAddr("192.0.2.255")}}, fx.blue)
	fx.expectBackend(fx.pod, web, fx.blue)
	sandbox.RequireNoError(t, fx.detectDrift())
}
