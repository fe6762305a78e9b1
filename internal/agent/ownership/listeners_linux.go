package ownership

import (
	"context"
	"fmt"
	"io"
	"log/slog"
	"net/http"
	"net/netip"
	"regexp"
	"slices"
	"time"

	"sluice/internal/agent/httpserver"
)

const (
	probeTimeout       = 2 * time.Second
	defaultAdminSocket = "/run/sluice/admin.sock"
)

// proxyReplies match what only a proxy's health port or metrics port replies, by path.
var proxyReplies = []struct {
	path string
	body *regexp.Regexp
}{
	{"/healthz", regexp.MustCompile(`^\{\s*"lastUpdated"`)},
	{"/proxyMode", regexp.MustCompile(`^(iptables|ipvs|nftables|userspace|ebpf)$`)},
}

// findProxyListeners probes each listener until it has replied once, so a proxy that hangs later still counts.
func (d *Detector) findProxyListeners(ctx context.Context) (descriptions []string) {
	probed := map[string]bool{}
	listeners, err := listTCPListeners()
	if err != nil {
		d.warnOnce.Do(func() {
			slog.Warn("Cannot find another proxy by its ports; the kernel needs CONFIG_INET_DIAG", "err", err)
		})
	}
	for _, listener := range listeners {
		if !slices.Contains(d.ports, listener.address.Port()) || !isTrustedUID(listener.uid) {
			continue
		}
		isProxy, known := d.probed[listener.inode]
		if !known {
			if isProxy, err = probeListener(ctx, listener.address); err != nil {
				continue
			}
		}
		probed[listener.inode] = isProxy
		if isProxy {
			descriptions = append(descriptions, fmt.Sprint("the proxy that listens on ", listener.address))
		}
	}
	d.probed = probed
	return descriptions
}

func probeListener(ctx context.Context, address netip.AddrPort) (isProxy bool, _ error) {
	ctx, cancel := context.WithTimeout(ctx, probeTimeout)
	defer cancel()
	if address.Addr().IsUnspecified() { // Go's IPv6 wildcard listeners accept IPv4 too
		address = netip.AddrPortFrom(netip.AddrFrom4([4]byte{127, 0, 0, 1}), address.Port())
	}
	transport := http.Transport{DisableKeepAlives: true} // unlike a Client, it follows no redirect
	for _, expected := range proxyReplies {
		request, err := http.NewRequestWithContext(ctx, http.MethodGet, "http://"+address.String()+expected.path, nil)
		if err != nil {
			return false, err
		}
		response, err := transport.RoundTrip(request)
		if err != nil {
			return false, err
		}
		body, err := io.ReadAll(io.LimitReader(response.Body, 1<<10))
		_ = response.Body.Close()
		if err != nil || response.Header.Get("Server") == httpserver.Name {
			return false, err
		}
		if expected.body.Match(body) {
			return true, nil
		}
	}
	return false, nil
}

// findAdminSockets finds a Sluice that takes no lock, whatever its ports.
func (d *Detector) findAdminSockets() (descriptions []string) {
	listeners, _ := listUnixListeners() // many kernels lack CONFIG_UNIX_DIAG
	for _, listener := range listeners {
		isAdminSocket := listener.path == defaultAdminSocket || listener.path == d.adminSocket && listener.path != ""
		if isAdminSocket && isTrustedUID(listener.uid) && !hasSocket("/proc/self", map[string]bool{listener.inode: true}) {
			descriptions = append(descriptions, "the Sluice that listens on "+listener.path)
		}
	}
	return descriptions
}
