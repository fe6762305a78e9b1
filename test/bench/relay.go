//go:build linux

package main

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"net/netip"
	"os"
	"os/exec"
	"time"

	"sluice/internal/linux/testbed"
	"sluice/test/framework/sluicebin"
)

const relayPort = 7000

const haproxyConfig = `global
  maxconn %d
defaults
  mode tcp
  option splice-auto
  timeout connect 5s
  timeout client 1h
  timeout server 1h
listen relay
  bind :%d
  server backend %s
`

const relayManifests = `{apiVersion: v1, kind: Service, metadata: {name: relay},
  spec: {clusterIP: 10.96.0.1, externalIPs: [%s], ports: [{port: %d}]}}
---
{apiVersion: discovery.k8s.io/v1, kind: EndpointSlice, addressType: IPv4,
  metadata: {name: relay, labels: {kubernetes.io/service-name: relay}}, ports: [{name: "", port: %[2]d}], endpoints: [{addresses: [%s]}]}
`

// relayUnderTest is a relay on a node of its own, between two of the node's pods. Every node tracks connections.
type relayUnderTest struct {
	name    string
	client  *testbed.Host
	to      netip.AddrPort
	process *testbed.Process
}

// The relays. HAProxy listens on the node's address, as Sluice does without privileges. With them the kernel redirects.
var relayConfigs = []string{"haproxy", "sluice listening", "sluice redirected"}

// runRelays measures userspace mode beside HAProxy in TCP mode.
func runRelays() error {
	l, err := testbed.New()
	if err != nil {
		return err
	}
	defer l.Close()
	all := make([]*relayUnderTest, len(relayConfigs))
	for i, name := range relayConfigs {
		if all[i], err = startRelayer(l, name); err != nil {
			return fmt.Errorf("%s: %w", name, err)
		}
	}
	results := newTable("Relays; less is better", relayConfigs)
	for _, r := range all { // first, before other work has grown the heaps
		used, err := r.measureIdleMemory(*idle)
		if err != nil {
			return fmt.Errorf("%s, idle connections: %w", r.name, err)
		}
		results.setNumber(fmt.Sprintf("MiB with %d idle connections", *idle), r.name, used)
	}
	for _, w := range workloads {
		if err := w.measure(all, results); err != nil {
			return err
		}
	}
	return results.write(os.Stdout)
}

func startRelayer(l *testbed.Testbed, name string) (*relayUnderTest, error) {
	node, err := l.AddNode(fmt.Sprint("node", len(l.Nodes)), testbed.NodeOptions{Masquerade: true})
	if err != nil {
		return nil, err
	}
	client, clientErr := node.AddPod(node.Name + "-client")
	backend, backendErr := node.AddPod(node.Name + "-backend")
	if err := errors.Join(clientErr, backendErr); err != nil {
		return nil, err
	}
	// Sluice sets this itself if it may. Without it any relay, and the client, would run out of ports.
	reusePorts := func() error { return testbed.Sysctl(map[string]string{"net.ipv4.tcp_tw_reuse": "1"}) }
	if err := errors.Join(node.Do(reusePorts), client.Do(reusePorts)); err != nil {
		return nil, err
	}
	r := &relayUnderTest{name: name, client: client, to: netip.AddrPortFrom(node.IP[testbed.IPv4], relayPort)}
	file := node.Name + ".yaml"
	text := fmt.Sprintf(relayManifests, r.to.Addr(), relayPort, backend.IP[testbed.IPv4])
	command := []string{sluicebin.Path(), "--proxy-mode=userspace", "--manifests=" + l.Path(file), "--conntrack-max-per-core=0", "--oom-score-adj=0"}
	switch name {
	case "haproxy":
		file = node.Name + ".cfg"
		text = fmt.Sprintf(haproxyConfig, *idle+100, relayPort, netip.AddrPortFrom(backend.IP[testbed.IPv4], relayPort))
		command = []string{"haproxy", "-f", l.Path(file)}
	case "sluice listening":
		command = append([]string{"setpriv", "--bounding-set=-all", "--inh-caps=-all"}, command...)
	}
	if err := errors.Join(l.WriteFile(file, []byte(text)), serveLoad(backend)); err != nil {
		return nil, err
	}
	if r.process, err = node.Start(exec.Command(command[0], command[1:]...)); err != nil {
		return nil, err
	}
	if err := testbed.WaitUntil(func() error { return errors.Join(r.process.Alive(), r.runClients(1, newConnectionWorkload(1))) }); err != nil {
		return nil, fmt.Errorf("%w\n%s", err, r.process.Log())
	}
	return r, nil
}

// measure runs all relays in each round, in a random order, and reports medians.
func (w workload) measure(all []*relayUnderTest, results *table) error {
	fmt.Fprintln(os.Stderr, "measuring", w.name)
	wall, cpu := map[*relayUnderTest][]float64{}, map[*relayUnderTest][]float64{}
	operations := float64(w.clients * w.count)
	for range *relays {
		for _, i := range rand.Perm(len(all)) {
			r := all[i]
			before, beforeErr := r.process.CPU()
			begin := time.Now()
			err := r.runClients(w.clients, w.client(w.count))
			took := time.Since(begin)
			after, afterErr := r.process.CPU()
			if err := errors.Join(err, beforeErr, afterErr); err != nil {
				return fmt.Errorf("%s, %s: %w", r.name, w.name, err)
			}
			wall[r] = append(wall[r], took.Seconds()*1e6/operations)
			cpu[r] = append(cpu[r], (after-before).Seconds()*1e6/operations)
		}
	}
	for _, r := range all {
		results.setNumber(w.name+", µs", r.name, computeMedian(wall[r]))
		results.setNumber(w.name+", µs of the relay's CPU", r.name, computeMedian(cpu[r]))
	}
	return nil
}
