//go:build linux

package scenario

import (
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"time"

	"sluice/internal/linux/testbed"
)

// The results of a request that no backend answers.
const (
	refused = "refused"
	dropped = "dropped"
)

const (
	// replyTimeout is long because a busy machine must not fail a test. dropTimeout
	// can be short: there a busy machine could only hide a fault.
	replyTimeout = 10 * time.Second
	dropTimeout  = 300 * time.Millisecond

	// minRequests would find one stray backend in two 4,095 times in 4,096.
	// maxRequests misses one backend in five less than once in 10^19.
	minRequests = 12
	maxRequests = 200
)

// outcome is the right side of an expectation.
type outcome struct {
	results []string // backends, or one of refused and dropped
	negated bool     // some request must reach a backend that is not among them
	source  string   // "client", a node that masquerades, or empty for any
}

func (w *testEnv) parseOutcome(words []string) (o outcome, err error) {
	if n := len(words); n > 2 && words[n-2] == "from" {
		words, o.source = words[:n-2], words[n-1]
		if o.source != "client" {
			_, err = findByName("node", w.nodes, o.source)
		}
	}
	if len(words) > 0 && words[0] == "other-than" {
		words, o.negated = words[1:], true
	}
	if o.results = words; len(words) == 0 {
		return o, errors.New("nothing follows =>")
	}
	if !slices.Contains(w.mode.traits, kernelPath) {
		o.source = ""
	}
	return o, err
}

func (o outcome) timeout() time.Duration {
	if o.results[0] == dropped {
		return dropTimeout
	}
	return replyTimeout
}

// parseExpectation returns one check for each client, frontend, family and protocol, or for each held flow.
func (w *testEnv) parseExpectation(words []string) (checks []func() error, err error) {
	arrow := slices.Index(words, "=>")
	expected, err := w.parseOutcome(words[arrow+1:])
	if err != nil {
		return nil, err
	}
	if arrow == 1 {
		flows, err := findByName("held flow", w.held, words[0])
		for _, flow := range flows {
			checks = append(checks, func() error { return w.checkHeld(flow, expected) })
		}
		return checks, err
	}
	t, err := w.parseTraffic(words[:arrow])
	if err != nil {
		return nil, err
	}
	for _, client := range t.clients {
		for _, to := range t.targets {
			check := func() error { return w.checkNewConnections(path{client, to}, t.idle, expected) }
			if t.retry {
				checks = append(checks, func() error { return testbed.WaitUntil(check) })
			} else {
				checks = append(checks, check)
			}
		}
	}
	return checks, nil
}

// path is a client and a target.
type path struct {
	client *testbed.Host
	to     testbed.Target
}

func (p path) String() string { return fmt.Sprintf("%s to %s", p.client.Name, p.to) }

// checkNewConnections makes new connections until it has seen every result that is expected, and no other.
func (w *testEnv) checkNewConnections(p path, idle time.Duration, expected outcome) error {
	enough := minRequests
	if expected.results[0] == dropped || expected.results[0] == refused {
		enough = 1
	}
	seen := map[string]bool{}
	for n := 1; n <= maxRequests; n++ {
		time.Sleep(idle)
		reply, err := p.client.Request(p.to, expected.timeout())
		if expected.negated && err == nil && !slices.Contains(expected.results, classifyResult(reply, nil)) {
			return nil
		}
		if err := w.checkReply(p, expected, reply, err); err != nil {
			return fmt.Errorf("%w (request %d)", err, n)
		}
		seen[classifyResult(reply, err)] = true
		if n >= enough && len(seen) == len(expected.results) && !expected.negated {
			return nil
		}
	}
	return fmt.Errorf("%s: %d requests reached only %v", p, maxRequests, slices.Sorted(maps.Keys(seen)))
}

func classifyResult(reply testbed.Reply, err error) string {
	switch {
	case errors.Is(err, testbed.ErrRefused):
		return refused
	case errors.Is(err, testbed.ErrTimeout):
		return dropped
	case err != nil:
		return err.Error()
	case reply.Port != backendPort:
		return fmt.Sprintf("%s:%d", reply.Server, reply.Port)
	}
	return reply.Server
}

// checkReply returns an error unless one request's result is among those expected.
func (w *testEnv) checkReply(p path, expected outcome, reply testbed.Reply, err error) error {
	if got := classifyResult(reply, err); !slices.Contains(expected.results, got) {
		return fmt.Errorf("%s: got %s", p, got)
	}
	if err == nil && expected.source != "" {
		if source := w.getExpectedSource(p, expected.source, reply.Server); reply.Client != source {
			return fmt.Errorf("%s: %s saw the client as %s, expected %s", p, reply.Server, reply.Client, source)
		}
	}
	return nil
}

// getExpectedSource is the address that a backend should see. Masquerading takes that of the outgoing interface.
func (w *testEnv) getExpectedSource(p path, name, backend string) netip.Addr {
	family := testbed.IPv6
	if p.to.Addr.Addr().Is4() {
		family = testbed.IPv4
	}
	switch node := w.nodes[name]; {
	case node == nil:
		return p.client.IP[family]
	case w.hosts[backend].Node == node:
		return node.Gateway[family]
	default:
		return node.IP[family]
	}
}

// heldFlow is a socket that stays open across steps.
type heldFlow struct {
	path
	conn *testbed.Conn
}

// holdFlows handles `NAME CLIENTS -> TARGETS [OPTION...] => OUTCOME`.
func (w *testEnv) holdFlows(words []string) error {
	name, arrow := words[0], slices.Index(words, "=>")
	if arrow < 1 {
		return errors.New("expected NAME CLIENTS -> TARGETS => OUTCOME")
	}
	t, trafficErr := w.parseTraffic(words[1:arrow])
	expected, outcomeErr := w.parseOutcome(words[arrow+1:])
	if err := errors.Join(trafficErr, outcomeErr); err != nil {
		return err
	}
	results := make(chan error, len(t.clients)*len(t.targets))
	for _, client := range t.clients {
		for _, to := range t.targets {
			conn, err := client.Dial(to, replyTimeout)
			if err != nil {
				return fmt.Errorf("%s: %w", path{client, to}, err)
			}
			w.t.Cleanup(func() { _ = conn.Close() })
			flow := heldFlow{path{client, to}, conn}
			w.held[name] = append(w.held[name], flow)
			go func() { results <- w.requestOnFlow(flow, expected) }()
		}
	}
	var err error
	for range cap(results) {
		err = errors.Join(err, <-results)
	}
	return err
}

func (w *testEnv) requestOnFlow(flow heldFlow, expected outcome) error {
	reply, err := flow.conn.Request(expected.timeout())
	return w.checkReply(flow.path, expected, reply, err)
}

// checkHeld retries a UDP flow, because stale conntrack entries are deleted after the sync.
func (w *testEnv) checkHeld(flow heldFlow, expected outcome) error {
	if flow.to.Protocol != testbed.UDP {
		return w.requestOnFlow(flow, expected)
	}
	return testbed.WaitUntil(func() error {
		reply, err := flow.conn.Request(min(expected.timeout(), time.Second))
		return w.checkReply(flow.path, expected, reply, err)
	})
}
