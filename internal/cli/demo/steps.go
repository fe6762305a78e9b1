package demo

import (
	"context"
	"errors"
	"fmt"
	"io"
	"path/filepath"
	"strings"
	"time"

	"sluice/internal/linux/testbed"
	"sluice/internal/model"
)

const (
	requestsPerChart     = 150
	requestInterval      = 4 * time.Millisecond // slow enough to watch
	failoverPollInterval = 20 * time.Millisecond
	requestTimeout       = 10 * time.Second
)

// demo runs the steps against a demoState, and prints them on a screen.
type demo struct {
	*demoState
	screen       screen
	requestCount int // all answered, or the demo would have ended
}

func runDemo(ctx context.Context, env environment, out io.Writer) error {
	s, err := newDemoState(env)
	if err != nil {
		return err
	}
	if err := env.startAgent(ctx, filepath.Join(s.dir, manifests)); err != nil {
		return err
	}
	switch err := (&demo{demoState: s, screen: newScreen(out)}).runSteps(ctx); {
	case ctx.Err() != nil:
		return errors.New("interrupted")
	case err != nil:
		return fmt.Errorf("%s\nThe agent's log:\n%s", err.Error(), env.readAgentLog())
	}
	return nil
}

func (d *demo) runSteps(ctx context.Context) error {
	d.screen.printTitle("%s", d.title)
	if d.note != "" {
		d.screen.printLine("%s", d.note)
	}
	mode, err := d.waitForAgent(ctx)
	if err != nil {
		return err
	}
	d.screen.printLine("Sluice serves the Service \"web\" from example manifests, in %s mode.", mode)
	for _, step := range []func(context.Context) error{d.showBalancing, d.showDrain, d.showCanary, d.showRollout} {
		if err := step(ctx); err != nil {
			return err
		}
	}
	d.screen.printTitle("%d requests, none failed", d.requestCount)
	if err := d.showFailover(ctx); err != nil {
		return err
	}
	d.screen.printTitle("%s", d.summary)
	return nil
}

func (d *demo) showBalancing(ctx context.Context) error {
	d.screen.printTitle("1. Requests are balanced")
	d.screen.printLine("%s to the ClusterIP, %s:", d.clusterIP.from, d.clusterIP.to)
	if err := d.chartRequests(ctx, d.clusterIP); err != nil {
		return err
	}
	d.screen.printLine("%s to the node port, %s:", d.nodePort.from, d.nodePort.to)
	return d.chartRequests(ctx, d.nodePort)
}

func (d *demo) showDrain(ctx context.Context) error {
	d.screen.printTitle("2. A backend is drained")
	conn, err := d.clusterIP.connect(requestTimeout)
	if err != nil {
		return err
	}
	defer conn.Close()
	first, err := requestName(conn, requestTimeout)
	if err != nil {
		return err
	}
	terminating := d.findBackend(first)
	d.screen.printLine("A client holds a connection to %s, which now terminates. New ones avoid it:", terminating.name)
	terminating.terminating = true
	if err := d.waitForConvergence(ctx); err != nil {
		return err
	}
	if err := d.chartRequests(ctx, d.clusterIP); err != nil {
		return err
	}
	again, err := requestName(conn, requestTimeout)
	if err != nil {
		return fmt.Errorf("the held connection: %w", err)
	}
	d.requestCount += 2
	d.screen.printLine("The held connection is still answered by %s.", again)
	return d.removeBackend(terminating)
}

func (d *demo) showCanary(ctx context.Context) error {
	const split = "web=90," + canaryService + "=10"
	d.screen.printTitle("3. A canary gets a tenth of the requests")
	d.screen.printLine("The Service gets the annotation %s: %q.", model.SplitAnnotation, split)
	if err := errors.Join(d.addBackend(canaryBackend), d.writeServices(split), d.waitForConvergence(ctx)); err != nil {
		return err
	}
	if err := d.chartRequests(ctx, d.clusterIP); err != nil {
		return err
	}
	canary := d.findBackend(canaryBackend)
	canary.terminating = true
	return errors.Join(d.writeServices(""), d.waitForConvergence(ctx), d.removeBackend(canary))
}

func (d *demo) showRollout(ctx context.Context) error {
	d.screen.printTitle("4. A new version rolls out under load")
	load := d.nodePort.startLoad()
	defer func() { _ = load.stop() }()
	for i := range replicas {
		if err := d.replaceBackend(ctx, fmt.Sprintf("web-v2-%c", 'a'+i), load); err != nil {
			return err
		}
	}
	if err := load.stop(); err != nil {
		return fmt.Errorf("a request failed during the rollout: %w", err)
	}
	d.requestCount += int(load.responseCount.Load())
	d.screen.printLine("Only the new version answers now:")
	return d.chartRequests(ctx, d.clusterIP)
}

// replaceBackend adds a backend and, unless it fills a gap, drains the oldest.
func (d *demo) replaceBackend(ctx context.Context, name string, load *loadGenerator) error {
	if err := d.addBackend(name); err != nil {
		return err
	}
	oldest, event := d.backends[0], name+" is ready"
	oldest.terminating = len(d.backends) > replicas
	if oldest.terminating {
		event += ", " + oldest.name + " leaves"
	}
	if err := d.waitForConvergence(ctx); err != nil {
		return err
	}
	// Like a pod's grace period, this lets the requests under way finish.
	if err := load.waitForResponses(ctx, requestsPerChart); err != nil {
		return fmt.Errorf("a request failed during the rollout: %w", err)
	}
	d.screen.printLine("  %-36s %5d requests, none failed", event, load.responseCount.Load())
	if oldest.terminating {
		return d.removeBackend(oldest)
	}
	return nil
}

func (d *demo) showFailover(ctx context.Context) error {
	dead := d.backends[0]
	d.screen.printTitle("5. A backend dies, and Kubernetes has not noticed")
	d.screen.printLine("%s stops listening, while its endpoint stays ready.", dead.name)
	died, lost := time.Now(), 0
	if err := dead.listener.Close(); err != nil {
		return err
	}
	for log := ""; !strings.Contains(log, "Ejected a backend"); log = d.environment.readAgentLog() {
		if strings.Contains(log, "Failover cannot observe") {
			d.screen.printLine("Failover would eject it, but needs nftables, which this kernel lacks.")
			return nil
		}
		if time.Since(died) > testbed.DefaultTimeout || ctx.Err() != nil {
			return fmt.Errorf("%s is not ejected", dead.name)
		}
		if _, err := d.clusterIP.sendRequest(requestTimeout); err != nil {
			lost++
		}
		time.Sleep(failoverPollInterval)
	}
	d.screen.printLine("With --failover, Sluice sees that, probes it, and ejects it after %.1f s.", time.Since(died).Seconds())
	d.screen.printLine("Until then it turned %d connections away. Now it gets none:", lost)
	return d.chartRequests(ctx, d.clusterIP)
}

func (d *demo) sendRequest(path requestPath) (server string, err error) {
	server, err = path.sendRequest(requestTimeout)
	if err != nil {
		return "", fmt.Errorf("a request to %s failed: %w", path.to, err)
	}
	d.requestCount++
	return server, nil
}

// chartRequests makes requests, and draws who answers them.
func (d *demo) chartRequests(ctx context.Context, path requestPath) error {
	bars := make([]bar, len(d.backends))
	for i, b := range d.backends {
		bars[i].label = b.name
	}
	for n := range requestsPerChart {
		server, err := d.sendRequest(path)
		if err := errors.Join(err, waitRequestInterval(ctx)); err != nil {
			return err
		}
		for i := range bars {
			if bars[i].label == server {
				bars[i].count++
			}
		}
		d.screen.drawChart(bars, n+1, requestsPerChart)
	}
	return nil
}

// waitForConvergence publishes the backends, and makes requests until a long run of them has reached exactly the ready ones.
func (d *demo) waitForConvergence(ctx context.Context) error {
	if err := d.writeEndpointSlices(); err != nil {
		return err
	}
	const run = 100
	return testbed.WaitUntil(func() error {
		seen := map[string]bool{}
		for range run {
			server, err := d.sendRequest(d.clusterIP)
			if err := errors.Join(err, ctx.Err()); err != nil {
				return testbed.Permanent(err)
			}
			seen[server] = true
			if d.findBackend(server).terminating {
				return fmt.Errorf("%s still gets new connections", server)
			}
		}
		for _, b := range d.backends {
			if !b.terminating && !seen[b.name] {
				return fmt.Errorf("%s gets no connections", b.name)
			}
		}
		return nil
	})
}

func waitRequestInterval(ctx context.Context) error {
	time.Sleep(requestInterval)
	return ctx.Err()
}
