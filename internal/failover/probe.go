package failover

import (
	"context"
	"errors"
	"net"
	"net/netip"
	"time"
)

const (
	probeInterval = 250 * time.Millisecond
	// probeRoundTimeout covers all probes of a round, and lets the first retransmit once.
	probeRoundTimeout = 1400 * time.Millisecond
)

// probeOutcome is the result of a probe round.
type probeOutcome uint8

const (
	probeSucceeded probeOutcome = iota
	probeTimedOut
	probeRefused
)

func (o probeOutcome) String() string {
	return [...]string{"were answered", "timed out", "were refused"}[o]
}

// probeTargets connects to each target, probeInterval apart, until one answers.
func probeTargets(ctx context.Context, targets ...netip.AddrPort) probeOutcome {
	ctx, cancel := context.WithTimeout(ctx, probeRoundTimeout)
	defer cancel()
	outcomes := make(chan probeOutcome, len(targets))
	for i, target := range targets {
		defer time.AfterFunc(time.Duration(i)*probeInterval, func() { outcomes <- probeTarget(ctx, target) }).Stop()
	}
	last := probeTimedOut
	for range targets {
		last = <-outcomes
		if last == probeSucceeded {
			break
		}
	}
	return last
}

func probeTarget(ctx context.Context, target netip.AddrPort) probeOutcome {
	conn, err := (&net.Dialer{KeepAlive: -1}).DialContext(ctx, "tcp", target.String())
	switch {
	case err == nil:
		_ = conn.Close() // it has answered, whatever it does now
		return probeSucceeded
	case errors.Is(err, errRefused):
		return probeRefused
	}
	return probeTimedOut // or unreachable, which a dead neighbour also ends in
}
