package metrics

import (
	"net/http"
	"net/http/pprof"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promhttp"

	"sluice/internal/config"
	"sluice/internal/observability/logging"
)

// maxConcurrentScrapes bounds memory: a scrape goes on after its connection has closed.
const maxConcurrentScrapes = 8

// Handler serves what kube-proxy serves on its metrics port.
func (m *Metrics) Handler(cfg *config.Config, mode config.Mode) http.Handler {
	slis := prometheus.NewRegistry()
	slis.MustRegister(prometheus.NewGaugeFunc(
		prometheus.GaugeOpts{Name: "process_start_time_seconds", Help: "When the process started."},
		func() float64 { return float64(m.started.UnixMilli()) / 1000 }))

	mux := http.NewServeMux()
	mux.Handle("/metrics", promhttp.HandlerFor(m.Registry, promhttp.HandlerOpts{MaxRequestsInFlight: maxConcurrentScrapes}))
	mux.Handle("/metrics/slis", promhttp.HandlerFor(slis, promhttp.HandlerOpts{}))
	mux.Handle("/healthz", newStaticHandler("text/plain; charset=utf-8", []byte("ok")))
	mux.Handle("/proxyMode", newStaticHandler("text/plain; charset=utf-8", []byte(mode)))
	mux.Handle("/configz", newStaticHandler("application/json", cfg.Configz))
	addZPages(mux, cfg.FlagValues, m.started)
	if cfg.Profiling {
		mux.HandleFunc("/debug/pprof/", pprof.Index)
		mux.HandleFunc("/debug/pprof/profile", pprof.Profile)
		mux.HandleFunc("/debug/pprof/symbol", pprof.Symbol)
		mux.HandleFunc("/debug/pprof/trace", pprof.Trace)
		mux.Handle("/debug/flags/v", logging.VerbosityHandler())
	}
	return mux
}

func newStaticHandler(contentType string, body []byte) http.HandlerFunc {
	return func(w http.ResponseWriter, _ *http.Request) {
		w.Header().Set("Content-Type", contentType)
		w.Header().Set("X-Content-Type-Options", "nosniff")
		_, _ = w.Write(body) // only a disconnected client makes it fail
	}
}
