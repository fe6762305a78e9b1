// Package tracing sends OpenTelemetry traces, if the standard OTEL_ variables ask for them.
// Spans are made afterwards, from recorded times, and exported in the background.
package tracing

import (
	"cmp"
	"context"
	"fmt"
	"log/slog"
	"os"
	"strings"
	"time"

	"go.opentelemetry.io/otel"
	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/codes"
	"go.opentelemetry.io/otel/exporters/otlp/otlptrace"
	"go.opentelemetry.io/otel/exporters/otlp/otlptrace/otlptracegrpc"
	"go.opentelemetry.io/otel/exporters/otlp/otlptrace/otlptracehttp"
	"go.opentelemetry.io/otel/sdk/resource"
	sdk "go.opentelemetry.io/otel/sdk/trace"
	"go.opentelemetry.io/otel/trace"
	"golang.org/x/time/rate"

	"sluice/internal/version"
)

// shutdownTimeout bounds the time that an unreachable collector can add to the exit.
const shutdownTimeout = 500 * time.Millisecond

// Tracer makes traces. It is nil when tracing is off.
type Tracer struct {
	provider *sdk.TracerProvider
	tracer   trace.Tracer
}

// New returns nil unless the environment names an OTLP endpoint or exporter.
func New(ctx context.Context, node string) (*Tracer, error) {
	exporterName := strings.ToLower(os.Getenv("OTEL_TRACES_EXPORTER"))
	switch {
	case strings.EqualFold(os.Getenv("OTEL_SDK_DISABLED"), "true"), exporterName == "none", exporterName == "" && getSetting("ENDPOINT") == "":
		return nil, nil
	case exporterName != "" && exporterName != "otlp":
		return nil, fmt.Errorf("OTEL_TRACES_EXPORTER: %q is not otlp or none", exporterName)
	}
	complaints := &rate.Sometimes{Interval: time.Minute}
	otel.SetErrorHandler(otel.ErrorHandlerFunc(func(err error) {
		complaints.Do(func() { slog.Warn("Could not export traces", "err", err) })
	}))
	exporter, err := newExporter(ctx)
	if err != nil {
		return nil, err
	}
	about, err := resource.New(ctx, resource.WithAttributes(
		attribute.String("service.name", "sluice"), attribute.String("service.version", version.Get().GitVersion),
		attribute.String("k8s.node.name", node),
	), resource.WithFromEnv())
	if err != nil {
		return nil, err
	}
	provider := sdk.NewTracerProvider(sdk.WithBatcher(exporter), sdk.WithResource(about))
	return &Tracer{provider, provider.Tracer("sluice")}, nil
}

func getSetting(name string) string {
	return cmp.Or(os.Getenv("OTEL_EXPORTER_OTLP_TRACES_"+name), os.Getenv("OTEL_EXPORTER_OTLP_"+name))
}

func newExporter(ctx context.Context) (*otlptrace.Exporter, error) {
	switch protocol := getSetting("PROTOCOL"); protocol {
	case "", "http/protobuf":
		return otlptracehttp.New(ctx)
	case "grpc":
		return otlptracegrpc.New(ctx)
	default:
		return nil, fmt.Errorf("OTEL_EXPORTER_OTLP_PROTOCOL: %q is not http/protobuf or grpc", protocol)
	}
}

// Close sends what is left.
func (t *Tracer) Close() {
	ctx, cancel := context.WithTimeout(context.Background(), shutdownTimeout)
	defer cancel()
	_ = t.provider.Shutdown(ctx) // tracing is best effort
}

// recordSpan makes a span that is over, and returns the context for its children.
func (t *Tracer) recordSpan(parent context.Context, name string, start, end time.Time, err error, attributes ...attribute.KeyValue) context.Context {
	ctx, span := t.tracer.Start(parent, name, trace.WithTimestamp(start), trace.WithAttributes(attributes...))
	if err != nil {
		span.SetStatus(codes.Error, err.Error())
		span.SetAttributes(attribute.String("error.message", err.Error()))
	}
	span.End(trace.WithTimestamp(end))
	return ctx
}
