package tracing

import (
	"context"

	"go.opentelemetry.io/otel/attribute"
	"golang.org/x/time/rate"

	"sluice/internal/dataplane/userspace/l4proxy"
	"sluice/internal/model"
)

// connectionsPerSecond bounds the relayed connections that are offered to the sampler.
const connectionsPerSecond = 20

type connectionTracer struct {
	*Tracer
	limit *rate.Limiter
}

// Connections returns what traces a relay's connections, or nil if tracing is off.
func (t *Tracer) Connections() l4proxy.Tracer {
	if t == nil {
		return nil
	}
	return connectionTracer{t, rate.NewLimiter(connectionsPerSecond, connectionsPerSecond)}
}

func (c connectionTracer) Sample(*model.Frontend) bool { return c.limit.Allow() }

func (c connectionTracer) Record(t *l4proxy.Trace) {
	root := c.recordSpan(context.Background(), "connection", t.Accepted, t.Ended, t.Err,
		attribute.String("sluice.service", t.Frontend.Owner.Service.String()), attribute.Stringer("sluice.frontend", t.Frontend.Key))
	admitted := t.Ended
	if len(t.Dials) > 0 {
		admitted = t.Dials[0].StartedAt
	}
	c.recordSpan(root, "accept", t.Accepted, admitted, nil,
		attribute.Stringer("client.address", t.Client.Addr()), attribute.Int("client.port", int(t.Client.Port())))
	for _, dial := range t.Dials {
		c.recordSpan(root, "dial", dial.StartedAt, dial.StartedAt.Add(dial.Duration), dial.Err,
			attribute.Stringer("server.address", dial.Backend.Addr()), attribute.Int("server.port", int(dial.Backend.Port())))
	}
	if !t.Connected.IsZero() {
		c.recordSpan(root, "copy", t.Connected, t.Ended, t.Err,
			attribute.Int64("sluice.bytes.to_backend", t.BytesToBackend), attribute.Int64("sluice.bytes.to_client", t.BytesToClient))
	}
}
