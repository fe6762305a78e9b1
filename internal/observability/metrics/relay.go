package metrics

import (
	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"

	"sluice/internal/dataplane/userspace/l4proxy"
)

// AddRelay exports the counters of a data plane that relays.
func (m *Metrics) AddRelay(dataPlane string, stats func() l4proxy.Stats) {
	const prefix = "sluice_relay_"
	type stat = func(l4proxy.Stats) int64
	factory := promauto.With(prometheus.WrapRegistererWith(prometheus.Labels{"dataplane": dataPlane}, m.Registry))
	gauge := func(name, help string, of stat) {
		factory.NewGaugeFunc(prometheus.GaugeOpts{Name: prefix + name, Help: help}, func() float64 { return float64(of(stats())) })
	}
	counter := func(name, help string, of stat) {
		factory.NewCounterFunc(prometheus.CounterOpts{Name: prefix + name + "_total", Help: help}, func() float64 { return float64(of(stats())) })
	}
	gauge("open_connections", "TCP connections that are being relayed.", func(s l4proxy.Stats) int64 { return s.OpenConnections })
	gauge("open_sessions", "UDP sessions that are being relayed.", func(s l4proxy.Stats) int64 { return s.OpenSessions })
	counter("connections", "TCP connections admitted.", func(s l4proxy.Stats) int64 { return s.Connections })
	counter("sessions", "UDP sessions begun.", func(s l4proxy.Stats) int64 { return s.Sessions })
	counter("backend_bytes", "Bytes sent to backends.", func(s l4proxy.Stats) int64 { return s.BytesToBackends })
	counter("client_bytes", "Bytes sent to clients.", func(s l4proxy.Stats) int64 { return s.BytesToClients })
	counter("refusals", "Flows without a frontend, a backend or the right to enter.", func(s l4proxy.Stats) int64 { return s.Refused })
	counter("dial_failures", "Attempts to reach a backend that failed.", func(s l4proxy.Stats) int64 { return s.DialFailures })
	counter("overloads", "Flows turned away, or pauses in accepting, for lack of file descriptors.", func(s l4proxy.Stats) int64 { return s.Overloads })
	counter("evicted_sessions", "UDP sessions ended to make room for new ones.", func(s l4proxy.Stats) int64 { return s.EvictedSessions })
	counter("dropped_datagrams", "Datagrams that could not be sent on.", func(s l4proxy.Stats) int64 { return s.DroppedDatagrams })
}
