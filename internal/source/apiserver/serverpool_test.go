package apiserver

import (
	"io"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"
	"time"
)

// startPool starts a server for each handler. A nil handler stands for a server that refuses connections.
func startPool(t *testing.T, handlers ...http.HandlerFunc) (*serverPool, *http.Client) {
	pool := &serverPool{}
	for _, handler := range handlers {
		server := httptest.NewTLSServer(handler)
		t.Cleanup(server.Close)
		pool.servers, pool.transport = append(pool.servers, server.Listener.Addr().String()), server.Client().Transport
		if handler == nil {
			server.Close()
		}
	}
	return pool, &http.Client{Transport: pool}
}

func replyWithStatus(status int) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		body, _ := io.ReadAll(r.Body)
		w.WriteHeader(status)
		_, _ = w.Write(body)
	}
}

func TestRequestFailsOver(t *testing.T) {
	for name, test := range map[string]struct {
		handlers         []http.HandlerFunc
		status, position int
	}{
		"past each kind of failure":    {[]http.HandlerFunc{nil, replyWithStatus(503), replyWithStatus(429), replyWithStatus(201)}, 201, 3},
		"not after a client error":     {[]http.HandlerFunc{replyWithStatus(403), replyWithStatus(201)}, 403, 0},
		"once round if all are failed": {[]http.HandlerFunc{nil, replyWithStatus(503)}, 503, 2},
	} {
		pool, client := startPool(t, test.handlers...)
		response, err := client.Post("https://"+pool.servers[0], "text/plain", strings.NewReader("event"))
		if err != nil {
			t.Fatalf("%s: %v", name, err)
		}
		body, _ := io.ReadAll(response.Body)
		_ = response.Body.Close()
		if position := int(pool.position.Load()); response.StatusCode != test.status || string(body) != "event" || position != test.position {
			t.Errorf("%s: got status %d and body %q at position %d, expected %d at %d", name, response.StatusCode, body, position, test.status, test.position)
		}
	}
}

func TestStalledServerIsLeft(t *testing.T) {
	pool, client := startPool(t, func(_ http.ResponseWriter, r *http.Request) { <-r.Context().Done() }, replyWithStatus(200))
	guard := newStallGuard(t.Context(), 100*time.Millisecond)
	defer guard.stop()
	request, _ := http.NewRequestWithContext(guard.ctx, http.MethodGet, "https://"+pool.servers[0], nil)
	if response, err := client.Do(request); err == nil {
		_ = response.Body.Close()
		t.Fatal("the stalled request succeeded")
	}
	for deadline := time.Now().Add(10 * time.Second); pool.position.Load() != 1; time.Sleep(time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("position = %d, expected 1", pool.position.Load())
		}
	}
}
