//go:build linux

package scenario

import (
	"flag"
	"fmt"
	"maps"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"sluice/internal/linux/testbed"
	"sluice/test/framework/sandbox"
)

var soakTime = flag.Duration("soak", 0, "how long TestSoak runs")

const (
	soakRounds     = 20 // each is churn, a measurement and a fault
	soakServices   = 20 // that churn at random
	soakSyncPeriod = 5 * time.Second
	requestEvery   = 250 * time.Millisecond
)

// soak is one cluster with a node for each mode. The backends that take traffic are on a further
// node with no proxy, so that a fault on one node cannot mask a failure on another.
type soak struct {
	*testEnv
	randomSource
	members          []*soakNode
	serving, standby []string // the backends of the Service "web"
	edits, rollouts  int
	stopTraffic      []func()
}

// soakNode is a node in one mode.
type soakNode struct {
	*testbed.Node
	mode                mode
	proxy               *testbed.Process
	pod, externalClient *testbed.Host
	samples             []resourceUsage

	mu                         sync.Mutex
	flushed                    [2]time.Time // for each family, until when it was last without its rules
	answers, toleratedFailures int
}

func TestSoak(t *testing.T) {
	if *soakTime == 0 {
		t.Skip("make soak runs it, with -soak=20m")
	}
	s := newSoak(t)
	s.startTraffic()
	began := time.Now()
	faults := []func(){s.cutOffAPIServer, s.failWrites, s.expireWatches, s.flushRules, s.overlapProcesses}
	for round := range soakRounds {
		s.churnUntil(began.Add(*soakTime * time.Duration(round+1) / soakRounds))
		s.resetAndVerify()
		time.Sleep(soakSyncPeriod + time.Second) // in which the data planes garbage-collect unused objects
		for _, m := range s.members {
			m.samples = append(m.samples, sandbox.Must(m.measureUsage()))
		}
		if faults[round%len(faults)](); t.Failed() {
			t.FailNow()
		}
		t.Logf("round %d of %d ended after %s", round+1, soakRounds, time.Since(began).Round(time.Second))
	}
	s.resetAndVerify()
	t.Logf("%d edits and %d rollouts in %s", s.edits, s.rollouts, time.Since(began).Round(time.Second))
	for _, m := range s.members {
		m.checkResourceGrowth(t)
	}
	s.replaceProcesses()
	s.endTraffic()
	for _, m := range s.members {
		t.Logf("mode %s: %d requests answered, %d lost in flushes", m.mode.name, m.answers, m.toleratedFailures)
	}
}

func newSoak(t *testing.T) *soak {
	s := &soak{testEnv: newEmptyTestEnv(t), randomSource: newRandomSource(*firstSeed), serving: []string{"w1", "w2", "w3"}, standby: []string{"w4", "w5"}}
	s.useAPIServer()
	for _, m := range listGeneralModes() {
		if slices.ContainsFunc(m.requirements, func(need string) bool { return facilities[need]() != nil }) {
			t.Logf("mode %s is left out: it needs %v", m.name, m.requirements)
			continue
		}
		s.mode = m
		number := fmt.Sprint(len(s.members) + 1)
		s.addNode(number, string(rune('a'+len(s.members))), testbed.NodeOptions{})
		s.members = append(s.members, &soakNode{Node: s.nodes["node"+number], mode: m, pod: s.hosts["pod"+number], externalClient: s.hosts["out"+number]})
	}
	s.addBackends()
	s.runScript("service web {type: NodePort}\nendpoints web w1 w2 w3\nservice slow\nendpoints slow slow1 slow2\nservice guarded\nendpoints guarded guard1 guard2 guard3")
	sandbox.RequireNoError(t, s.publishObjects())
	for _, m := range s.members {
		m.proxy = s.startProxy(m)
	}
	s.resetAndVerify()
	return s
}

func (s *soak) startProxy(m *soakNode) *testbed.Process {
	s.mode = m.mode
	return s.launchOn(m.Node, "--failover", "--profiling",
		"--iptables-sync-period="+soakSyncPeriod.String(), "--ipvs-sync-period="+soakSyncPeriod.String())
}

const (
	// Half of all connections lose their first SYN, and so take a second.
	slowRules = `add set inet pod seen { type inet_service; flags dynamic; timeout 20s; }
		add rule inet pod in tcp dport 8080 tcp flags syn tcp sport & 2 == 2 tcp sport != @seen add @seen { tcp sport } drop`
	// A NetworkPolicy keeps out what the nodes masquerade, and their probes.
	policyRule = "add rule inet pod in tcp dport 8080 ip saddr { %s } drop"
)

func (s *soak) addBackends() {
	var blocked []string
	for _, m := range s.members {
		if slices.Contains(m.mode.traits, kernelPath) { // to the policy, a relay's clients are all one
			blocked = append(blocked, m.IP[testbed.IPv4].String())
		}
	}
	rules := map[string]string{"slow": slowRules, "guard": fmt.Sprintf(policyRule, strings.Join(blocked, ", "))}
	far := sandbox.Must(s.bed.AddNode("far", testbed.NodeOptions{}))
	for _, name := range slices.Concat(s.serving, s.standby, []string{"slow1", "slow2", "guard1", "guard2", "guard3"}) {
		s.hosts[name] = sandbox.Must(far.AddPod(name))
		if !slices.Contains(s.standby, name) {
			s.servers[name] = sandbox.Must(s.hosts[name].Serve(backendPort))
		}
		if rule := rules[name[:len(name)-1]]; rule != "" {
			sandbox.Must(s.hosts[name].Run("nft", "add table inet pod; add chain inet pod in { type filter hook input priority 0; }; "+rule))
		}
	}
}

func (s *soak) startTraffic() {
	s.t.Cleanup(s.endTraffic)
	load := func(line string, report func(path, time.Time, error)) {
		t := sandbox.Must(s.parseTraffic(strings.Fields(line)))
		for _, to := range t.targets {
			p := path{t.clients[0], to}
			s.stopTraffic = append(s.stopTraffic,
				p.client.Load(requestEvery, replyTimeout, to, func(began time.Time, _ testbed.Reply, err error) { report(p, began, err) }))
		}
	}
	t := s.t
	for _, m := range s.members {
		for _, line := range []string{
			m.pod.Name + " -> web", m.pod.Name + " -> slow,guarded tcp ipv4", m.Name + " -> web tcp ipv6", m.externalClient.Name + " -> web@" + m.Name + " ipv4",
		} {
			load(line, func(p path, began time.Time, err error) {
				if !m.recordResult(p, began, err) {
					t.Errorf("mode %s: %s, begun at %s: %v", m.mode.name, p, began.Format(time.StampMilli), err)
				}
			})
		}
		if slices.Contains(m.mode.traits, kernelPath) {
			load(m.externalClient.Name+" -> guarded tcp ipv4", func(p path, _ time.Time, err error) {
				if err == nil {
					t.Errorf("mode %s: %s: the policy did not block it", m.mode.name, p)
				}
			})
		}
	}
}

func (s *soak) endTraffic() {
	var stopping sync.WaitGroup
	for _, stop := range s.stopTraffic {
		stopping.Go(stop)
	}
	stopping.Wait()
	s.stopTraffic = nil
}

// recordResult reports whether a request was answered, or failed during a flush.
func (m *soakNode) recordResult(p path, began time.Time, err error) bool {
	m.mu.Lock()
	defer m.mu.Unlock()
	family := testbed.IPv6
	if p.to.Addr.Addr().Is4() {
		family = testbed.IPv4
	}
	switch {
	case err == nil:
		m.answers++
	case began.Before(m.flushed[family]):
		m.toleratedFailures++
	default:
		return false
	}
	return true
}

// tolerateFailures ignores the failed requests of some families until the function that it returns is called.
func (m *soakNode) tolerateFailures(families ...testbed.Family) (end func()) {
	until := func(deadline time.Time) {
		m.mu.Lock()
		defer m.mu.Unlock()
		for _, family := range families {
			m.flushed[family] = deadline
		}
	}
	until(time.Now().Add(time.Hour))
	return func() { until(time.Now()) }
}

// applyChurn makes some edits, and does not wait for the proxies. Its Services take no traffic, and decline failover:
// that remembers each departed backend for a day, up to a limit, which would hide a leak.
func (s *soak) applyChurn(edits int) {
	for range edits {
		s.runScript(s.generateEdit(s.objects, soakServices, false))
		sandbox.RequireNoError(s.t, s.publishObjects())
		s.edits++
		time.Sleep(400 * time.Millisecond)
	}
}

func (s *soak) churnUntil(end time.Time) {
	for s.rollOut(); time.Now().Before(end) && !s.t.Failed(); {
		s.rollOut()
	}
}

// rollOut replaces a backend as a Deployment does, amid other changes.
func (s *soak) rollOut() {
	old, fresh := s.serving[0], s.standby[0]
	s.serving, s.standby = append(s.serving[1:], fresh), append(s.standby[1:], old)
	s.servers[fresh] = sandbox.Must(s.hosts[fresh].Serve(backendPort))
	endpoints := "endpoints web " + strings.Join(s.serving, " ")
	s.runScript(endpoints + " " + old + ":terminating\nsync")
	s.applyChurn(6)
	s.runScript("close " + old) // before the proxies receive its removal
	s.applyChurn(3)
	s.runScript(endpoints)
	s.rollouts++
}

// resetAndVerify takes the cluster back to its size at the start, and checks every node.
func (s *soak) resetAndVerify() {
	for i := range soakServices {
		maps.DeleteFunc(s.objects.documents, func(key string, _ []any) bool { return strings.HasSuffix(key, fmt.Sprint("/s", i)) })
	}
	s.synced = false
	sandbox.RequireNoError(s.t, s.verifyKernelState())
}
