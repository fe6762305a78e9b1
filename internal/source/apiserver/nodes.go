package apiserver

import (
	"context"
	"log/slog"
	"net"
	"net/netip"
	"net/url"

	corev1 "k8s.io/api/core/v1"

	"sluice/internal/model"
	"sluice/internal/source"
)

// RequestNodeAddrs starts a watch of all Nodes, which lasts as long as Run. That costs the
// API server more than all other watches in a large cluster, so it starts only on request.
func (c *Client) RequestNodeAddrs() { c.nodeAddrsRequested.Raise() }

func (c *Client) watchNodeAddrs(ctx context.Context, send func(model.Update)) {
	select {
	case <-ctx.Done():
		return
	case <-c.nodeAddrsRequested:
	}
	slog.Info("Watching all Nodes, since a Service may have a node's address")
	(&resourceWatcher[*corev1.Node, model.NodeAddrs]{
		client: c.core, resource: "nodes", optional: true, freshness: &freshness{clock: c.clock},
		newObject: func() *corev1.Node { return &corev1.Node{} }, convert: source.NodeAddrs,
		send: func(b model.Batch[model.NodeAddrs]) { send(model.Update{NodeAddrs: b}) },
	}).run(ctx, &c.ErrorTracker)
}

// parseServerAddr returns the zero value if the API server's URL has a host name.
func parseServerAddr(server string) netip.AddrPort {
	parsed, err := url.Parse(server)
	if err != nil {
		return netip.AddrPort{}
	}
	hostPort := parsed.Host
	if parsed.Port() == "" {
		hostPort = net.JoinHostPort(parsed.Hostname(), "443")
	}
	addr, _ := netip.ParseAddrPort(hostPort)
	return addr
}
