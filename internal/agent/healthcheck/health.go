// Package healthcheck answers load balancers and probes, in kube-proxy's formats.
package healthcheck

import (
	"cmp"
	"encoding/json"
	"io"
	"net/http"
	"sync"
	"time"

	"sluice/internal/netutil"
)

// Tracker knows whether the kernel is keeping up with the cluster.
type Tracker struct {
	families    []netutil.IPFamily
	syncTimeout time.Duration

	mu             sync.Mutex
	lastUpdated    time.Time // zero before the first sync
	queuedAt       time.Time // of the oldest update that no sync has taken yet
	syncingAt      time.Time // of the oldest work that a sync has taken and not completed
	nodeIneligible bool
}

// NewTracker returns a tracker that is healthy from the first sync on, unless work has waited for syncTimeout.
func NewTracker(families []netutil.IPFamily, syncTimeout time.Duration) *Tracker {
	return &Tracker{families: families, syncTimeout: syncTimeout}
}

// MarkQueued records the arrival of an update. It must not depend on the goroutine that syncs, which may hang.
func (t *Tracker) MarkQueued() {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.queuedAt = cmp.Or(t.queuedAt, time.Now())
}

// MarkSyncStarted records that a check or a sync has begun, which takes all queued updates.
func (t *Tracker) MarkSyncStarted() {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.syncingAt, t.queuedAt = cmp.Or(t.syncingAt, t.queuedAt, time.Now()), time.Time{}
}

// MarkSynced records that the kernel has all that was queued before MarkSyncStarted.
func (t *Tracker) MarkSynced() {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.lastUpdated, t.syncingAt = time.Now(), time.Time{}
}

// IsHealthy reports whether /livez passes.
func (t *Tracker) IsHealthy() bool { return t.buildReport().Healthy }

// SetNodeIneligible says whether the node is about to go, so that load balancers should drain it.
func (t *Tracker) SetNodeIneligible(ineligible bool) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.nodeIneligible = ineligible
}

type report struct {
	LastUpdated  time.Time               `json:"lastUpdated"`
	CurrentTime  time.Time               `json:"currentTime"`
	NodeEligible *bool                   `json:"nodeEligible,omitempty"`
	Healthy      bool                    `json:"healthy"`
	Status       map[string]familyReport `json:"status"`
}

type familyReport struct {
	LastUpdated time.Time `json:"lastUpdated"`
	Healthy     bool      `json:"healthy"`
}

func (t *Tracker) buildReport() report {
	t.mu.Lock()
	defer t.mu.Unlock()
	now := time.Now()
	oldestWork := cmp.Or(t.syncingAt, t.queuedAt, now)
	r := report{
		LastUpdated: t.lastUpdated, CurrentTime: now, NodeEligible: new(!t.nodeIneligible), Status: map[string]familyReport{},
		Healthy: !t.lastUpdated.IsZero() && now.Sub(oldestWork) < t.syncTimeout,
	}
	for _, family := range t.families {
		r.Status[family.String()] = familyReport{t.lastUpdated, r.Healthy}
	}
	return r
}

// Handler serves /healthz and /livez, whose status codes it passes to the callbacks, and /readyz, which checkReady decides.
func (t *Tracker) Handler(healthz, livez func(status int), checkReady func() error) http.Handler {
	respond := func(w http.ResponseWriter, r report) int {
		ok := r.Healthy && (r.NodeEligible == nil || *r.NodeEligible)
		if ok {
			r.LastUpdated = r.CurrentTime // a quiet cluster must not look like a stuck proxy
		}
		return writeReport(w, ok, r, "")
	}
	mux := http.NewServeMux()
	mux.HandleFunc("/healthz", func(w http.ResponseWriter, _ *http.Request) { healthz(respond(w, t.buildReport())) })
	mux.HandleFunc("/livez", func(w http.ResponseWriter, _ *http.Request) {
		r := t.buildReport()
		r.NodeEligible = nil
		livez(respond(w, r))
	})
	mux.HandleFunc("/readyz", func(w http.ResponseWriter, _ *http.Request) {
		if checkReady() != nil { // the reason can name files and addresses, and this port is open to all
			http.Error(w, "not ready; run `sluice ready` for the reason", http.StatusServiceUnavailable)
			return
		}
		_, _ = io.WriteString(w, "ok") // only a disconnected client makes it fail
	})
	return mux
}

func writeReport[Body report | serviceReport](w http.ResponseWriter, ok bool, body Body, indent string) (status int) {
	status = http.StatusServiceUnavailable
	if ok {
		status = http.StatusOK
	}
	w.Header().Set("Content-Type", "application/json")
	w.Header().Set("X-Content-Type-Options", "nosniff")
	w.WriteHeader(status)
	encoder := json.NewEncoder(w)
	encoder.SetIndent("", indent)
	_ = encoder.Encode(body) // only a disconnected client makes it fail
	return status
}
