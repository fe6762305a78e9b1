//go:build linux

package scenario

import (
	"flag"
	"fmt"
	"maps"
	"reflect"
	"slices"
	"strings"
	"testing"
	"time"

	"sluice/internal/admin/api"
	"sluice/internal/linux/testbed"
	"sluice/test/framework/sandbox"
)

var historyLength = flag.Int("history", 30, "the number of changes in each random history")

// fixedRelayPorts makes two starts of the relay write the same rules.
const fixedRelayPorts = "--proxy-port-range=9000-9009"

// history is a testEnv that undergoes random changes.
type history struct {
	*testEnv
	randomSource
	script strings.Builder // the edits so far
	spare  bool            // node1 has one more address
}

func TestHistoriesEndAsAFreshStartWould(t *testing.T) {
	forEachMode(t, func(t *testing.T, m mode) {
		t.Parallel()
		forEachSeed(t, func(t *testing.T, d randomSource) {
			h := &history{testEnv: newTestEnv(t, m, nil), randomSource: d}
			defer func() {
				if t.Failed() {
					t.Logf("the history:\n%s", &h.script)
				}
			}()
			h.runScript("start " + fixedRelayPorts)
			// A restart repairs any earlier error, so the last part has none.
			for _, kills := range []bool{true, false} {
				for range *historyLength / 2 {
					h.applyRandomEdits(kills)
				}
				h.expectFreshStart()
			}
			maps.DeleteFunc(h.objects.documents, func(key string, _ []any) bool { return !strings.HasPrefix(key, "node/") })
			h.script.WriteString("# delete everything\n")
			h.expectFreshStart()
			h.runScript("stop\ncleanup")
		})
	})
}

func (h *history) applyRandomEdits(kills bool) {
	const services = 6
	for range 1 + h.IntN(3) {
		step := h.generateEdit(h.objects, services, h.IntN(4) == 0)
		h.script.WriteString(step)
		h.runScript(step)
	}
	if h.IntN(8) == 0 {
		h.toggleSpareAddress()
	}
	sandbox.RequireNoError(h.t, h.publishObjects())
	h.sleepRandom(30 * time.Millisecond)
	switch h.IntN(6) {
	case 0:
		sandbox.RequireNoError(h.t, h.sync())
	case 1, 2:
		for again := kills; again; again = h.IntN(2) == 0 { // the second kill hits a process that is starting
			h.script.WriteString("kill\n")
			sandbox.RequireNoError(h.t, h.killProxies(nil))
			h.launchProxies(fixedRelayPorts)
			h.sleepRandom(200 * time.Millisecond)
		}
	}
}

func (h *history) sleepRandom(most time.Duration) { time.Sleep(time.Duration(h.Int64N(int64(most)))) }

func spareAddress(verb string) string {
	return fmt.Sprintf("run node1 ip address %s 192.0.2.211/32 dev eth0; ip address %[1]s 2001:db8::211/128 dev eth0 nodad\n", verb)
}

func (h *history) toggleSpareAddress() {
	h.spare = !h.spare
	step := spareAddress(map[bool]string{true: "add", false: "delete"}[h.spare])
	h.script.WriteString(step)
	sandbox.RequireNoError(h.t, h.runShell(strings.Fields(step)[1:]))
}

// expectFreshStart compares each node with the same node in a testbed that has only ever seen the present objects.
func (h *history) expectFreshStart() {
	fresh := newTestEnv(h.t, h.mode, nil)
	if h.spare {
		fresh.runScript(spareAddress("add"))
	}
	fresh.objects.documents, fresh.objects.names = maps.Clone(h.objects.documents), slices.Clone(h.objects.names)
	fresh.objects.version = h.objects.version
	fresh.runScript("start " + fixedRelayPorts)
	defer fresh.runScript("kill")

	sandbox.RequireNoError(h.t, h.publishObjects()) // which keeps the sentinel versions equal
	h.synced = false
	sandbox.RequireNoError(h.t, h.sync())
	for number := range h.bed.Nodes {
		sandbox.RequireNoError(h.t, testbed.WaitUntil(func() error { return sameState(number, h.testEnv, fresh) }))
	}
	sandbox.RequireNoError(h.t, h.verifyKernelState())
	// A failed write is followed by a full sync, which would hide the fault that caused it.
	h.runScript("not-logged Could not write the plan\nnot-logged Drift detected")
}

func sameState(number int, modified, fresh *testEnv) error {
	node := modified.bed.Nodes[number]
	var kernels [2]kernelState
	var services [2][]api.Service
	for i, w := range []*testEnv{modified, fresh} {
		var err error
		if kernels[i], err = readKernel(w.bed.Nodes[number], w.proxies[number]); err != nil {
			return err
		}
		if services[i], err = queryAgent[[]api.Service](w.bed.Nodes[number], "get", "services"); err != nil {
			return err
		}
	}
	if !reflect.DeepEqual(services[0], services[1]) {
		return fmt.Errorf("%s serves\n%v\nand after a fresh start\n%v", node.Name, services[0], services[1])
	}
	if !slices.ContainsFunc(kernels[1].facts, func(fact string) bool { return strings.Contains(fact, sentinelIPs[testbed.IPv4].String()) }) {
		return fmt.Errorf("the reading of %s misses this mode's state: it lacks the beacon", node.Name)
	}
	if err := kernels[0].compareWith(kernels[1]); err != nil {
		return fmt.Errorf("%s, against a fresh start: %w", node.Name, err)
	}
	return nil
}
