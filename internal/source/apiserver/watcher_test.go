package apiserver

import (
	"net/http"
	"net/http/httptest"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"sluice/internal/config"
	"sluice/internal/model"
)

// runClient follows a server that handles only lists of Services, and returns once one has been delivered.
func runClient(t *testing.T, listServices http.HandlerFunc) {
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if strings.HasSuffix(r.URL.Path, "/services") && r.URL.Query().Get("watch") == "" {
			listServices(w, r)
		} else {
			<-r.Context().Done()
		}
	}))
	t.Cleanup(server.Close)
	client, err := NewClient(config.Client{Master: server.URL, QPS: -1}, "node", "")
	if err != nil {
		t.Fatal(err)
	}
	updates, done := make(chan *model.Update, 100), make(chan error)
	go func() { done <- client.Run(t.Context(), updates) }()
	t.Cleanup(func() { <-done })
	select {
	case <-updates:
	case <-time.After(time.Minute):
		t.Fatalf("no list was delivered; the faults are %v", client.Faults())
	}
}

func TestStalledListIsRetried(t *testing.T) {
	defaultTimeout := minStallTimeout
	t.Cleanup(func() { minStallTimeout = defaultTimeout })
	minStallTimeout = 100 * time.Millisecond
	list := encodeList(t, "web")
	var requestCount atomic.Int32
	runClient(t, func(w http.ResponseWriter, r *http.Request) {
		switch requestCount.Add(1) {
		case 1:
			<-r.Context().Done()
		case 2:
			_, _ = w.Write(list[:len(list)/2])
			_ = http.NewResponseController(w).Flush()
			<-r.Context().Done()
		default:
			_, _ = w.Write(list)
		}
	})
}

func TestServerWithoutTheFieldSelector(t *testing.T) {
	var refused atomic.Bool
	runClient(t, func(w http.ResponseWriter, r *http.Request) {
		if r.URL.Query().Get("fieldSelector") == "spec.clusterIP!=None" {
			refused.Store(true)
			http.Error(w, "field label not supported: spec.clusterIP", http.StatusBadRequest)
			return
		}
		_, _ = w.Write(encodeList(t, "web"))
	})
	if !refused.Load() {
		t.Error("the client did not try the selector")
	}
}

func TestAllGroupsShareOneRateLimiter(t *testing.T) {
	client, err := NewClient(config.Client{Master: "http://127.0.0.1:1", QPS: 5, Burst: 10}, "node", "")
	if err != nil {
		t.Fatal(err)
	}
	limiter := client.core.GetRateLimiter()
	if limiter == nil || client.discovery.GetRateLimiter() != limiter || client.networking.GetRateLimiter() != limiter || client.events.GetRateLimiter() != limiter {
		t.Error("the groups' clients have different rate limiters")
	}
}
