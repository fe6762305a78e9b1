// Package probe tests whether addresses accept connections from this node, for `sluice explain --probe`.
package probe

import (
	"context"
	"errors"
	"net"
	"net/netip"
	"os"
	"sync"
	"time"

	"sluice/internal/admin/api"
	"sluice/internal/netutil"
)

// MaxTargets is how many addresses one call probes. All are probed at once, so a call lasts one timeout.
const MaxTargets = 256

// Target is an address to connect to.
type Target struct {
	Address  netip.AddrPort
	Protocol netutil.Protocol
}

// Result is the outcome of one probe.
type Result struct {
	Outcome api.ProbeResult
	Source  netip.AddrPort // of a UDP probe, whose conntrack entry is no client's
}

// ConnectAll probes the first MaxTargets targets. The result lacks the others, and those with SCTP.
func ConnectAll(ctx context.Context, targets []Target, timeout time.Duration) map[Target]Result {
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	results := map[Target]Result{}
	var mu sync.Mutex
	var probes sync.WaitGroup
	for _, target := range targets[:min(len(targets), MaxTargets)] {
		if target.Protocol == netutil.SCTP {
			continue
		}
		probes.Go(func() {
			source, err := connect(ctx, target)
			mu.Lock()
			defer mu.Unlock()
			results[target] = Result{classifyError(target.Protocol, err), source}
		})
	}
	probes.Wait()
	return results
}

// connect completes a TCP handshake, or sends an empty UDP datagram and waits for any reply.
func connect(ctx context.Context, target Target) (udpSource netip.AddrPort, err error) {
	conn, err := (&net.Dialer{KeepAlive: -1}).DialContext(ctx, target.Protocol.String(), target.Address.String())
	if err != nil {
		return udpSource, err
	}
	defer conn.Close()
	if target.Protocol == netutil.TCP {
		return udpSource, nil
	}
	defer context.AfterFunc(ctx, func() { _ = conn.SetDeadline(time.Now()) })() // it fails only after Close
	if _, err = conn.Write(nil); err == nil {
		_, err = conn.Read(make([]byte, 1))
	}
	return conn.LocalAddr().(*net.UDPAddr).AddrPort(), err
}

func classifyError(protocol netutil.Protocol, err error) api.ProbeResult {
	isTimeout := errors.Is(err, context.DeadlineExceeded) || errors.Is(err, os.ErrDeadlineExceeded)
	switch {
	case err == nil:
		return api.ProbeAnswered
	case errors.Is(err, netutil.ErrRefused):
		return api.ProbeRefused
	case isTimeout && protocol == netutil.UDP:
		return api.ProbeNoReply
	case isTimeout:
		return api.ProbeTimedOut
	}
	return api.ProbeUnreachable
}
