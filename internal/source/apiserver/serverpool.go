package apiserver

import (
	"context"
	"errors"
	"log/slog"
	"math/rand/v2"
	"net"
	"net/http"
	"sync/atomic"
	"time"
)

// failoverDialer gives up on a server sooner than client-go's default does, since there is another.
// Its keepalive ends a watch about 11 s after the server's machine has stopped responding.
var failoverDialer = net.Dialer{
	Timeout:         3 * time.Second,
	KeepAliveConfig: net.KeepAliveConfig{Enable: true, Idle: 5 * time.Second, Interval: 2 * time.Second, Count: 3},
}

// serverPool is an http.RoundTripper that sends every request to one of several API servers, and moves
// to the next when that one fails. Each server's certificate is verified against its own address.
type serverPool struct {
	transport http.RoundTripper
	servers   []string // host:port
	// position only grows, so that concurrent failures of one server advance it once.
	position atomic.Uint64
}

// newServerPool starts at a random server, so that the nodes spread over all.
func newServerPool(servers []string) *serverPool {
	p := &serverPool{servers: servers}
	p.position.Store(rand.Uint64N(uint64(len(servers))))
	return p
}

func (p *serverPool) getServer(position uint64) string {
	return p.servers[position%uint64(len(p.servers))]
}

// RoundTrip makes as many attempts as there are servers, and returns the last result.
func (p *serverPool) RoundTrip(request *http.Request) (*http.Response, error) {
	for attempt := 1; ; attempt++ {
		position := p.position.Load()
		response, err := p.sendRequest(request, position, attempt > 1)
		cause := err
		if err == nil && isServerFailure(response.StatusCode) {
			cause = errors.New(response.Status)
		}
		if cause == nil || request.Context().Err() != nil {
			return response, err
		}
		p.failOver(position, cause)
		if attempt == len(p.servers) || request.Body != nil && request.GetBody == nil {
			return response, err
		}
		if err == nil {
			_ = response.Body.Close()
		}
	}
}

// isServerFailure includes 429, which a server returns while it starts or shuts down, or has lost etcd.
func isServerFailure(status int) bool {
	return status >= http.StatusInternalServerError || status == http.StatusTooManyRequests
}

func (p *serverPool) sendRequest(original *http.Request, position uint64, isRetry bool) (_ *http.Response, err error) {
	ctx := original.Context()
	request := original.Clone(ctx)
	request.URL.Host, request.Host = p.getServer(position), ""
	if isRetry && original.Body != nil {
		request.Body, err = original.GetBody()
		if err != nil {
			return nil, err
		}
	}
	// A stall may come before the response or in the middle of its body.
	context.AfterFunc(ctx, func() {
		if stall, isStalled := errors.AsType[stallError](context.Cause(ctx)); isStalled {
			p.failOver(position, stall)
		}
	})
	return p.transport.RoundTrip(request)
}

func (p *serverPool) failOver(position uint64, cause error) {
	if p.position.CompareAndSwap(position, position+1) {
		slog.Warn("An API server has failed; switching to the next", "server", p.getServer(position), "next", p.getServer(position+1), "err", cause)
	}
}
