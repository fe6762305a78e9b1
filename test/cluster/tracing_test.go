//go:build linux

package cluster

import (
	"context"
	"fmt"
	"io"
	"net"
	"net/http"
	"regexp"
	"slices"
	"strings"
	"sync"
	"testing"

	collectorpb "go.opentelemetry.io/proto/otlp/collector/trace/v1"
	tracepb "go.opentelemetry.io/proto/otlp/trace/v1"
	"google.golang.org/grpc"
	"google.golang.org/protobuf/proto"

	"sluice/internal/linux/testbed"
	"sluice/test/framework/apiserver"
	"sluice/test/framework/sandbox"
	"sluice/test/framework/sluicebin"
)

// collector takes OTLP, and keeps a line of text for each span, by trace.
type collector struct {
	collectorpb.UnimplementedTraceServiceServer
	mu     sync.Mutex
	traces map[string][]string
}

func (k *collector) Export(_ context.Context, request *collectorpb.ExportTraceServiceRequest) (*collectorpb.ExportTraceServiceResponse, error) {
	k.mu.Lock()
	defer k.mu.Unlock()
	for _, resource := range request.GetResourceSpans() {
		for _, scope := range resource.GetScopeSpans() {
			for _, span := range scope.GetSpans() {
				k.traces[string(span.GetTraceId())] = append(k.traces[string(span.GetTraceId())], describeSpan(span))
			}
		}
	}
	return &collectorpb.ExportTraceServiceResponse{}, nil
}

func describeSpan(span *tracepb.Span) string {
	words := []string{span.GetName() + ":"}
	for _, attribute := range span.GetAttributes() {
		value := attribute.GetValue().GetStringValue()
		if value == "" {
			value = fmt.Sprint(attribute.GetValue().GetIntValue())
		}
		words = append(words, attribute.GetKey()+"="+value)
	}
	return strings.Join(words, " ")
}

func (k *collector) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	var request collectorpb.ExportTraceServiceRequest
	if body, err := io.ReadAll(r.Body); err != nil || r.URL.Path != "/v1/traces" || proto.Unmarshal(body, &request) != nil {
		w.WriteHeader(http.StatusBadRequest)
		return
	}
	_, _ = k.Export(r.Context(), &request)
}

// findTrace looks for one trace with a span for each pattern.
func (k *collector) findTrace(patterns ...string) func() error {
	return func() error {
		k.mu.Lock()
		defer k.mu.Unlock()
		var all []string
		for _, spans := range k.traces {
			if !slices.ContainsFunc(patterns, func(p string) bool { return !slices.ContainsFunc(spans, regexp.MustCompile(p).MatchString) }) {
				return nil
			}
			all = append(all, strings.Join(spans, "\n"))
		}
		return fmt.Errorf("no trace has %q:\n%s", patterns, strings.Join(all, "\n\n"))
	}
}

func (c *cluster) listenOnNode() (listener net.Listener) {
	sandbox.RequireNoError(c, c.node.Do(func() (err error) {
		listener, err = net.Listen("tcp4", "127.0.0.1:0")
		return err
	}))
	c.Cleanup(func() { _ = listener.Close() })
	return listener
}

func (c *cluster) startTraced(mode string, to net.Listener, env ...string) *testbed.Process {
	env = append(env, "OTEL_EXPORTER_OTLP_ENDPOINT=http://"+to.Addr().String(), "OTEL_BSP_SCHEDULE_DELAY=50")
	return sandbox.StartProxy(c, c.node, testbed.Proxy{Path: sluicebin.Path(), Mode: mode, Kubeconfig: c.api.Kubeconfig, Env: env})
}

func TestTracing(t *testing.T) {
	c := newCluster(t)
	service := c.addService(1, "", c.red)
	k, listener := &collector{traces: map[string][]string{}}, c.listenOnNode()
	go func() { _ = http.Serve(listener, k) }()
	proxy := c.startTraced("nftables", listener)
	c.waitForReply(service, c.red)
	sandbox.RequireNoError(t, c.api.Create(apiserver.Services, `{metadata: {name: dns}, spec: {ports: [{port: 53, protocol: UDP}]}}`))
	c.waitUntil(k.findTrace(`^change: sluice.service=default/dns`, `^watch event:.*objects.services=1`, `^plan: sluice.frontends.added=1`,
		`^apply: sluice.mode=nftables`, `^stale flow clean-up:.*deleted=0`))
	sandbox.RequireNoError(t, proxy.Stop())

	// Over gRPC, and with a relay whose first backend refuses.
	server, listener := grpc.NewServer(), c.listenOnNode()
	collectorpb.RegisterTraceServiceServer(server, k)
	go func() { _ = server.Serve(listener) }()
	defer server.Stop()
	sandbox.RequireNoError(t, c.api.Patch(apiserver.EndpointSlices+"/s1", fmt.Sprintf(`{endpoints: [{addresses: [%s]}, {addresses: [%s]}]}`, c.red.IP[testbed.IPv4], c.client.IP[testbed.IPv4])))
	proxy = c.startTraced("userspace", listener, "OTEL_EXPORTER_OTLP_PROTOCOL=grpc")
	c.waitUntil(func() error {
		_, _ = c.client.Request(service, testbed.DefaultTimeout) // until the relay has taken over, some are refused
		return k.findTrace(`^connection: sluice.service=default/s1`, `^accept: client.address=`, `^dial:.*error.message=.*refused`,
			`^dial:.*server.port=8080$`, `^copy: sluice.bytes.to_backend=[1-9]`)()
	})
	sandbox.RequireNoError(t, proxy.Stop())

	// A collector that never answers delays nothing.
	proxy = c.startTraced("nftables", c.listenOnNode())
	for _, backend := range []*testbed.Host{c.blue, c.red, c.blue} {
		c.setBackend(1, backend)
		c.waitForReply(service, backend)
	}
	sandbox.RequireNoError(t, proxy.Stop())
}
