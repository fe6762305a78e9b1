//go:build linux

package scenario

import (
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"os/exec"
	"syscall"
	"testing"
	"time"

	"sluice/internal/admin/api"
	"sluice/internal/cli/top"
	"sluice/internal/linux/testbed"
	"sluice/test/framework/sandbox"
	"sluice/test/framework/sluicebin"
)

func TestConnectionsAndFailuresAreReported(t *testing.T) {
	forEachMode(t, func(t *testing.T, m mode) {
		t.Parallel()
		w := newTestEnv(t, m, nil)
		w.runScript(`protocols tcp
service web {type: NodePort}
service closed
service silent
service local {type: NodePort, externalTrafficPolicy: Local, internalTrafficPolicy: Local}
service private {type: LoadBalancer, loadBalancerSourceRanges: [192.0.2.1/32, "2001:db8::1/128"]}
endpoints web a1 b1
endpoints closed a2
endpoints silent b2
endpoints local pod2
endpoints private pod2
start
close a2
blackhole b2
start-unchecked-load pod1 -> closed,silent ipv4`)
		w.checkOpenConnections()
		w.checkDropCounts()
		w.checkBackendFailures()
		w.checkWatchIsCancellable()
	})
}

// checkOpenConnections holds connections to web, and follows them through a drain.
func (w *testEnv) checkOpenConnections() {
	expected := map[string]int{} // by client and backend
	var conns []*testbed.Conn
	traffic := sandbox.Must(w.parseTraffic([]string{"pod1,out1", "->", "web,web@node1"}))
	for _, client := range traffic.clients {
		for _, to := range traffic.targets {
			conn := sandbox.Must(client.Dial(to, testbed.DefaultTimeout))
			conns = append(conns, conn)
			expected[client.Name+" "+sandbox.Must(conn.Request(testbed.DefaultTimeout)).Server]++
		}
	}
	listed := map[string]int{}
	for _, c := range sandbox.Must(queryAgent[api.ConnectionList](w.nodes["node1"], "get", "connections", "web")).Connections {
		listed[w.findHostName(c.Client.Address.Addr())+" "+w.findHostName(c.Backend.Address.Addr())]++
		if c.State != "ESTABLISHED" || c.Service != "default/web" || c.Backend.Node == "" {
			w.t.Errorf("connection %+v", c)
		}
	}
	if !maps.Equal(listed, expected) {
		w.t.Errorf("listed %v, expected %v", listed, expected)
	}
	w.runScript(`sluice node1 get connections web --by client --limit 3 => 8 open connections; --limit leaves out 1 row.
sluice node1 top web --by client --interval=100ms => 10.244.1.4 <none> 0 2
endpoints web a1:terminating b1:terminating
sluice node1 get connections web --by backend => 10.244.1.2:8080 <none> node1 terminating ... 8 open connections`)
	for _, conn := range conns {
		conn.Close()
	}
	w.runScript("sluice node1 get connections web --by backend => 10.244.1.2:8080 <none> node1 terminating 0 ... 0 open connections")
}

// checkDropCounts sends one SYN on each path, since its timeout is shorter than the first retransmission.
func (w *testEnv) checkDropCounts() {
	for _, words := range [][]string{{"out1", "->", "local,local@node1,local.external,private.lb"}, {"node1", "->", "local,private.lb"}} {
		traffic := sandbox.Must(w.parseTraffic(words))
		for _, to := range traffic.targets {
			if _, err := traffic.clients[0].Dial(to, 20*time.Millisecond); err == nil {
				w.t.Errorf("%s reaches %s", words[0], to)
			}
		}
	}
	w.waitForMetrics(
		`sluice_service_drops_total{service_name="local",service_namespace="default"} 8`,
		`sluice_service_drops_total{service_name="private",service_namespace="default"} 4`,
		`sluice_service_drops_total{service_name="web",service_namespace="default"} 0`)
}

// checkWatchIsCancellable applies a change while a command watches, and then requires the agent's subscription to end with the command.
func (w *testEnv) checkWatchIsCancellable() {
	// In /proc/net/netlink, 12 is netfilter, and 5 the groups of new and destroyed conntrack entries.
	waitForSubscriptions := func(expected string) {
		sandbox.RequireNoError(w.t, testbed.WaitUntilTimeout(api.MaxWatch/2, func() error {
			count, err := w.nodes["node1"].Run("awk", `$2 == 12 && $4 == "00000005" {n++} END {printf "%d", n}`, "/proc/thread-self/net/netlink")
			if err == nil && count != expected {
				err = fmt.Errorf("%s sockets subscribe to conntrack, expected %s", count, expected)
			}
			return err
		}))
	}
	command := sandbox.Must(w.nodes["node1"].Start(exec.Command(sluicebin.Path(), "explain", "web", fmt.Sprint("--watch=", api.MaxWatch))))
	waitForSubscriptions("1")
	w.runScript("endpoints web b1\npod1 -> web => b1")
	sandbox.RequireNoError(w.t, errors.Join(command.Alive(), command.Signal(syscall.SIGINT)))
	waitForSubscriptions("0")
}

func (w *testEnv) checkBackendFailures() {
	sandbox.RequireNoError(w.t, testbed.WaitUntil(func() error {
		rows := map[string]top.Row{}
		for _, row := range sandbox.Must(queryAgent[top.Sample](w.nodes["node1"], "top", "--interval=200ms")).Services {
			rows[row.Name] = row
		}
		for _, service := range []string{"closed", "silent"} {
			for _, row := range sandbox.Must(queryAgent[top.Sample](w.nodes["node1"], "top", service, "--interval=200ms")).Backends {
				if addr := netip.MustParseAddrPort(row.Name).Addr(); addr.Is4() {
					rows[w.findHostName(addr)] = row
				}
			}
		}
		for refusing, silent := range map[string]string{"default/closed": "default/silent", "a2": "b2"} {
			if rows[refusing].RefusalsPerSecond == 0 || rows[refusing].Unanswered > 0 || rows[silent].Unanswered == 0 || rows[silent].Refused > 0 {
				return fmt.Errorf("top shows %+v and %+v", rows[refusing], rows[silent])
			}
		}
		if rows["default/local"].Drops != 8 || rows["default/web"].Failures != (api.Failures{}) {
			return fmt.Errorf("top shows %+v and %+v", rows["default/local"], rows["default/web"])
		}
		return nil
	}))
}
