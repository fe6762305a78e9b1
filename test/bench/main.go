//go:build linux

// Bench measures Sluice beside a stock kube-proxy, each on its own node of one
// cluster with a real API server. docs/performance.md describes the method.
package main

import (
	"errors"
	"flag"
	"fmt"
	"os"
	"os/exec"
	"slices"
	"strings"
	"time"

	"sluice/internal/linux/testbed"
	"sluice/test/framework/sluicebin"
)

var (
	services    = flag.Int("services", 5000, "Services in the cluster")
	endpoints   = flag.Int("endpoints", 10, "endpoints of each Service")
	flows       = flag.Int("flows", 0, "unrelated UDP flows on each node while it is measured")
	changes     = flag.Int("changes", 20, "timed changes; with 0 only the cold start is timed")
	churn       = flag.Duration("churn", 10*time.Second, "length of the churn, at 50 changes a second; 0 for none")
	storm       = flag.Duration("storm", 0, "length of a storm of 1,000 changes a second; 0 for none")
	together    = flag.Duration("together", 0, "length of a further churn that all proxies follow at once, for small differences")
	rounds      = flag.Int("rounds", 3000, "paired rounds of each data-path figure; 0 for none")
	firewall    = flag.Bool("firewall", false, "give every node a FORWARD chain in iptables, as most network plugins do")
	relays      = flag.Int("relay", 0, "rounds in which to measure userspace mode beside HAProxy instead; only -idle applies")
	idle        = flag.Int("idle", 2000, "idle connections whose memory -relay measures")
	timeout     = flag.Duration("timeout", 10*time.Millisecond, "shortest wait for the answer to a request")
	commands    = flag.Bool("commands", false, "also time Sluice's commands, and a full re-list")
	failover    = flag.Bool("failover", false, "time failover instead")
	unusual     = flag.String("shapes", "", "time the unusual clusters whose names match this pattern instead")
	stress      = flag.String("stress", "", "measure the costly inputs whose names match this pattern instead")
	waitTimeout = flag.Duration("patience", 5*time.Minute, "longest wait for a start or a change")

	forwardingRounds = flag.Int("forwarding", 0, "rounds in which to measure established flows instead")
)

func main() {
	flag.Usage = func() {
		fmt.Fprintln(os.Stderr, "Usage: bench [flags] [PROGRAM:MODE[:FLAG]...]\n"+
			"PROGRAM is sluice (built from this tree), or a path or name. The default is kube-proxy:nftables sluice:")
		flag.PrintDefaults()
	}
	flag.Parse()
	if err := build(); err != nil {
		fmt.Fprintln(os.Stderr, "bench:", err)
		os.Exit(1)
	}
}

func build() error {
	remove, err := sluicebin.Build()
	if err != nil {
		return err
	}
	defer remove()
	return testbed.Sandbox(run)
}

func run() error {
	if !testbed.HasCgroups() {
		return errors.New("measuring CPU time needs root and cgroup v2")
	}
	if *relays > 0 {
		return runRelays()
	}
	names := flag.Args()
	if len(slices.Compact(slices.Sorted(slices.Values(names)))) < len(names) {
		return errors.New("results are keyed by proxy name, so give a repeated proxy a distinguishing flag, such as sluice::--v=0")
	}
	switch {
	case *forwardingRounds > 0:
		return runForwarding(names)
	case *failover:
		return runFailover(names)
	case *stress != "":
		return runStress(*stress, names)
	case *unusual != "":
		return runClusterProfiles(*unusual, names)
	}
	return runCluster(names)
}

func runCluster(names []string) error {
	if len(names) == 0 {
		names = []string{"kube-proxy:nftables", "sluice:"}
	}
	w, err := newTestEnv()
	if err != nil {
		return err
	}
	defer w.bed.Close()
	proxiesUnderTest := make([]*proxyUnderTest, len(names))
	for i, name := range names {
		if proxiesUnderTest[i], err = w.addProxyUnderTest(name); err != nil {
			return err
		}
	}
	if err := w.createServices(); err != nil {
		return err
	}

	results := newTable(fmt.Sprintf("%d Services x %d endpoints", *services, *endpoints), names)
	var failures error
	var serving []*proxyUnderTest
	for _, c := range proxiesUnderTest {
		fmt.Fprintln(os.Stderr, "measuring", c.name)
		results.set("version", c.name, readVersion(c.proxy.Path))
		if err := w.measureControl(c, results); err != nil {
			failures = errors.Join(failures, fmt.Errorf("%s: %w", c.name, err))
		} else {
			serving = append(serving, c)
		}
	}
	if *together > 0 {
		failures = errors.Join(failures, w.measureTogether(serving, results))
	}
	if *rounds > 0 {
		failures = errors.Join(failures, w.measureData(serving, results))
	}
	return errors.Join(failures, results.write(os.Stdout))
}

func readVersion(program string) string {
	out, err := exec.Command(program, "--version").Output()
	if err != nil {
		return err.Error()
	}
	return strings.TrimSpace(string(out))
}

// parseProxy gives kube-proxy its best case: nothing limits how often it syncs.
func parseProxy(name, kubeconfig string) (testbed.Proxy, error) {
	program, mode, _ := strings.Cut(name, ":")
	mode, flags, _ := strings.Cut(mode, ":")
	if program == "sluice" {
		program = sluicebin.Path()
	}
	path, err := exec.LookPath(program)
	return testbed.Proxy{Path: path, Mode: mode, Args: strings.Fields(flags), Kubeconfig: kubeconfig, Config: fmt.Sprintf(
		`{clusterCIDR: %q, iptables: %[2]s, nftables: %[2]s, ipvs: %[2]s}`, testbed.ClusterCIDR, "{minSyncPeriod: 1ms}")}, err
}
