package metrics

import (
	"context"
	"net/url"
	"runtime"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	clientmetrics "k8s.io/client-go/tools/metrics"

	"sluice/internal/version"
)

func (m *Metrics) addBuildInfo() {
	build := version.Get()
	m.newGauge("sluice_build_info", "Always 1; the labels describe the build.", "version", "commit", "go_version").
		WithLabelValues(build.GitVersion, build.GitCommit, runtime.Version()).Set(1)
}

// apiClient holds the metrics that kube-proxy dashboards read of every Kubernetes component.
type apiClient struct {
	results   *prometheus.CounterVec
	durations *prometheus.HistogramVec
}

// registerAPIClient runs once, since client-go keeps its first hooks for the life of the process.
var registerAPIClient = sync.OnceValue(func() apiClient {
	var unregistered Metrics
	client := apiClient{
		results: unregistered.newCounter("rest_client_requests_total", "Requests to the API server.", "code", "method", "host"),
		durations: unregistered.newHistogram("rest_client_request_duration_seconds", "Time taken by requests to the API server.",
			[]float64{0.005, 0.025, 0.1, 0.25, 0.5, 1, 2, 4, 8, 15, 30, 60}, "verb", "host"),
	}
	clientmetrics.Register(clientmetrics.RegisterOpts{RequestResult: client, RequestLatency: client})
	return client
})

// CountAPIRequests adds the API client's metrics.
func (m *Metrics) CountAPIRequests() {
	client := registerAPIClient()
	m.Registry.MustRegister(client.results, client.durations)
}

func (c apiClient) Increment(_ context.Context, code, method, host string) {
	c.results.WithLabelValues(code, method, host).Inc()
}

func (c apiClient) Observe(_ context.Context, verb string, u url.URL, took time.Duration) {
	c.durations.WithLabelValues(verb, u.Host).Observe(took.Seconds())
}
