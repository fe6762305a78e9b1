package healthcheck

import (
	"encoding/json"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"net/netip"
	"testing"
	"testing/synctest"
	"time"

	"sluice/internal/model"
	"sluice/internal/netutil"
	"sluice/internal/planner"
)

func TestHealthFollowsTheKernelAndTheNode(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		tracker := NewTracker([]netutil.IPFamily{netutil.IPv4}, time.Minute)
		handler := tracker.Handler(func(int) {}, func(int) {}, nil)
		for _, step := range []struct {
			what           string
			do             func()
			healthz, livez int
		}{
			{"before the first sync", func() {}, 503, 503},
			{"the first sync has not completed", tracker.MarkSyncStarted, 503, 503},
			{"idle", func() { tracker.MarkSynced(); time.Sleep(time.Hour) }, 200, 200},
			{"a later sync failed", func() { tracker.MarkSyncStarted(); time.Sleep(59 * time.Second) }, 200, 200},
			{"its retry failed too", func() { tracker.MarkSyncStarted(); time.Sleep(time.Second) }, 503, 503},
			{"an update came during a sync", func() { tracker.MarkQueued(); tracker.MarkSynced() }, 200, 200},
			{"the loop hangs, and has not taken it", func() { time.Sleep(time.Minute) }, 503, 503},
			{"the loop has taken it", tracker.MarkSyncStarted, 503, 503},
			{"the node is leaving", func() { tracker.MarkSynced(); tracker.SetNodeIneligible(true) }, 503, 200},
		} {
			step.do()
			for path, expected := range map[string]int{"/healthz": step.healthz, "/livez": step.livez} {
				reply := httptest.NewRecorder()
				handler.ServeHTTP(reply, httptest.NewRequest(http.MethodGet, path, nil))
				var body report
				if err := json.Unmarshal(reply.Body.Bytes(), &body); err != nil {
					t.Fatal(err)
				}
				if reply.Code != expected || body.Healthy != (step.livez == 200) || (body.NodeEligible != nil) != (path == "/healthz") {
					t.Errorf("%s: %s gave %d %s", step.what, path, reply.Code, reply.Body)
				}
			}
		}
	})
}

func TestNodePortRetriesBindAndMovesBetweenServices(t *testing.T) {
	loopback := netip.MustParseAddr("127.0.0.1")
	conflictingListener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	port := uint16(conflictingListener.Addr().(*net.TCPAddr).Port)
	failures := 0
	tracker := NewTracker([]netutil.IPFamily{netutil.IPv4}, time.Minute)
	tracker.MarkSynced()
	ports := NewNodePorts(tracker, model.NodePortAddresses{Primary: true},
		func(planner.HealthCheck, error) { failures++ })
	defer ports.Close()
	expect := func(expected string) {
		t.Helper()
		client := http.Client{Transport: &http.Transport{DisableKeepAlives: true}}
		reply, err := client.Get(fmt.Sprintf("http://127.0.0.1:%d/any", port))
		if err != nil {
			t.Fatal(err)
		}
		defer reply.Body.Close()
		body, _ := io.ReadAll(reply.Body)
		var r serviceReport
		err = json.Unmarshal(body, &r)
		if actual := fmt.Sprint(reply.StatusCode, r, reply.Header["X-Load-Balancing-Endpoint-Weight"], err); actual != expected {
			t.Errorf("got %s, expected %s", actual, expected)
		}
	}

	a, b := model.Name{Namespace: "ns", Name: "a"}, model.Name{Namespace: "ns", Name: "b"}
	ports.SetAddrs(model.Delta[netip.Addr]{Added: []netip.Addr{loopback}})
	ports.Set(map[model.Name]planner.HealthCheck{a: {Service: a, Port: port, LocalEndpoints: [2]int{2, 5}}})
	expectBoundDelta := func(expected model.Delta[uint16]) {
		t.Helper()
		if delta := ports.TakeBoundDelta(); fmt.Sprint(delta) != fmt.Sprint(expected) {
			t.Errorf("the bound ports changed by %+v, expected %+v", delta, expected)
		}
	}
	ports.Retry()
	expectBoundDelta(model.Delta[uint16]{})
	conflictingListener.Close()
	ports.Retry()
	expectBoundDelta(model.Delta[uint16]{Added: []uint16{port}})
	expect("200 {{ns a} 2 true} [2] <nil>")

	ports.Set(map[model.Name]planner.HealthCheck{a: {Service: a}, b: {Service: b, Port: port}})
	expect("503 {{ns b} 0 true} [0] <nil>")
	expectBoundDelta(model.Delta[uint16]{})
	ports.Set(map[model.Name]planner.HealthCheck{b: {Service: b}})
	expectBoundDelta(model.Delta[uint16]{Removed: []uint16{port}})
	if failures != 1 {
		t.Errorf("%d failures were reported, expected 1", failures)
	}
}
