//go:build linux

package main

import (
	"errors"
	"fmt"
	"net/netip"
	"os"
	"regexp"
	"slices"
	"strings"
	"time"

	"sluice/internal/linux/testbed"
)

const (
	profileChangeCount = 5
	hashedAnnotation   = `"sluice/algorithm":"consistent-hash"`
	sliceSize          = 100 // as the EndpointSlice controller makes them
)

// clusterProfile is an unusual cluster. Unless it is zonal, its first Service's first endpoint is what changes.
type clusterProfile struct {
	name           string
	services       int             // 0 for -services
	endpoints      func(i int) int // nil for -endpoints
	ports          int
	spec           string
	annotations    string // of each Service, in JSON
	isLoadBalancer bool   // each is a LoadBalancer with source ranges and the Local policy
	dualStack      bool
	zonal          bool // endpoints have hints, and the node's zone changes
	files          bool // each has a file of its own
}

var clusterProfiles = []clusterProfile{
	{name: "plain"},
	{name: "affinity", spec: `,"sessionAffinity":"ClientIP"`},
	{name: "load-balancers", isLoadBalancer: true},
	{name: "dual-stack", dualStack: true},
	{name: "1000-counts", services: 1000, endpoints: func(i int) int { return 1000 - i }},
	{name: "5000-endpoints", services: 1, endpoints: func(int) int { return 5000 }},
	{name: "400-ports", services: 1, ports: 400},
	{name: "zone-change", zonal: true},
	{name: "file-each", files: true},
	{name: "1000-plain", services: 1000},
	{name: "1000-hashed", services: 1000, annotations: hashedAnnotation},
	{name: "1000-ranges", services: 1000, annotations: `"sluice/port-ranges":"p0=1-50000"`},
	{name: "100-endpoints-hashed", services: 1, endpoints: func(int) int { return 100 }, annotations: hashedAnnotation},
	{name: "100-endpoints-split", services: 2, endpoints: func(i int) int { return 10 + 80*i }, annotations: `"sluice/traffic-split":"s0=5,s1=95"`},
}

func runClusterProfiles(pattern string, names []string) error {
	expected, err := regexp.Compile(pattern)
	if err != nil {
		return err
	}
	results := newTable("first write s / change ms / peak MiB / cleanup s", names)
	for _, sh := range clusterProfiles {
		if expected.MatchString(sh.name) {
			err = errors.Join(err, forEachStandalone(names, func(s *standalone, column string) error {
				figures, err := sh.measure(s)
				fmt.Fprintln(os.Stderr, sh.name, column, figures)
				results.set(sh.name, column, figures)
				return err
			}))
		}
	}
	return errors.Join(err, results.write(os.Stdout))
}

// measure reports the agent's own times, from update to kernel, since parsing manifests would hide them.
func (sh clusterProfile) measure(s *standalone) (figures string, err error) {
	if err := errors.Join(sh.writeAll(s), sh.applyChange(s, 0), s.start()); err != nil {
		return "", err
	}
	memory := watchMemory(s.process.PID())
	defer memory.stop()
	latencies, last := make([]float64, 1+profileChangeCount), time.Time{}
	for step := range latencies {
		if latencies[step], last, err = waitForChange(s, step, last); err != nil {
			return "", fmt.Errorf("%s: %w", sh.name, err)
		}
		if step == profileChangeCount {
			break
		}
		if err := sh.applyChange(s, step+1); err != nil {
			return "", err
		}
	}
	peak := memory.stop()
	if err := s.process.Stop(); err != nil {
		return "", err
	}
	begin := time.Now()
	err = errors.Join(s.start("--cleanup"), s.process.Wait())
	return fmt.Sprintf("%.2f / %.1f / %.0f / %.2f", latencies[0], 1000*computeMedian(latencies[1:]), peak, time.Since(begin).Seconds()), err
}

// waitForChange polls infrequently, since a status request takes a core from the agent.
func waitForChange(s *standalone, step int, after time.Time) (seconds float64, when time.Time, err error) {
	for begin := time.Now(); time.Since(begin) < *waitTimeout; {
		time.Sleep(max(200*time.Millisecond, time.Since(begin)/10))
		if err := s.process.Alive(); err != nil {
			return 0, when, fmt.Errorf("%w:\n%s", err, s.process.Log())
		}
		if !strings.Contains(s.process.Log(), "Full sync complete") {
			continue
		}
		if status, err := s.getStatus(); err == nil && status.LastChange.Time.After(after) {
			return status.LastChange.LatencySeconds, status.LastChange.Time, nil
		}
	}
	return 0, when, fmt.Errorf("step %d took longer than %s:\n%s", step, *waitTimeout, s.process.Log())
}

func (sh clusterProfile) writeAll(s *standalone) (err error) {
	count, perFile := *services, 100
	if sh.services != 0 {
		count = sh.services
	}
	if sh.files {
		perFile = 1
	}
	for first := 1; first < count; first += perFile {
		var documents []string
		for i := first; i < min(first+perFile, count); i++ {
			documents = append(documents, sh.buildService(i, 0)...)
		}
		err = errors.Join(err, s.writeManifest(getServiceName(first), documents...))
	}
	return err
}

func (sh clusterProfile) applyChange(s *standalone, step int) error {
	zone := 0
	if sh.zonal {
		zone, step = step%2, 0
	}
	return s.writeManifest("changing", append(sh.buildService(0, step), fmt.Sprintf(
		`{"apiVersion":"v1","kind":"Node","metadata":{"name":"node","labels":{"topology.kubernetes.io/zone":"z%d"}}}`, zone))...)
}

// buildService returns a Service and its slices. Each step replaces one endpoint.
func (sh clusterProfile) buildService(i, step int) []string {
	var ports, slicePorts []string
	for port := range max(sh.ports, 1) {
		ports = append(ports, fmt.Sprintf(`{"name":"p%d","port":%d}`, port, 80+port))
		slicePorts = append(slicePorts, fmt.Sprintf(`{"name":"p%d","port":%d}`, port, backendPort+port))
	}
	count := *endpoints
	if sh.endpoints != nil {
		count = sh.endpoints(i)
	}
	addrs := make([]netip.Addr, count)
	for j := range addrs {
		addrs[j] = podAddr(i**endpoints + j)
	}
	addrs[0] = podAddr(i**endpoints + step*10_000)

	spec, status := sh.buildServiceFields(i)
	documents := []string{serviceJSON(getServiceName(i), spec+`,"ports":[`+strings.Join(ports, ",")+"]", status)}
	documents[0] = strings.Replace(documents[0], `"metadata":{`, `"metadata":{"annotations":{`+sh.annotations+"},", 1)
	for chunk := range slices.Chunk(addrs, sliceSize) {
		for _, family := range testbed.Families {
			if family == testbed.IPv4 || sh.dualStack {
				name := fmt.Sprint(getServiceName(i), "-", len(documents))
				documents = append(documents, sliceJSON(name, getServiceName(i), strings.Join(slicePorts, ","), inFamily(family, chunk...), sh.buildEndpointFields))
			}
		}
	}
	return documents
}

func (sh clusterProfile) buildServiceFields(i int) (spec, status string) {
	spec = fmt.Sprintf(`"clusterIP":%q%s`, clusterIP(i), sh.spec)
	if sh.dualStack {
		spec += fmt.Sprintf(`,"clusterIPs":[%q,%q]`, clusterIP(i), inFamily(testbed.IPv6, clusterIP(i))[0])
	}
	if sh.isLoadBalancer {
		spec += fmt.Sprintf(`,"type":"LoadBalancer","externalTrafficPolicy":"Local","healthCheckNodePort":%d,`+
			`"loadBalancerSourceRanges":["192.0.2.0/24","198.51.%d.0/25"]`, 20000+i, i%256)
		status = fmt.Sprintf(`"loadBalancer":{"ingress":[{"ip":"198.18.%d.%d"}]}`, i/256, i%256)
	}
	return spec, status
}

func (sh clusterProfile) buildEndpointFields(j int) string {
	switch {
	case sh.zonal:
		return fmt.Sprintf(`,"hints":{"forZones":[{"name":"z%d"}]}`, j%2)
	case sh.isLoadBalancer && j == 0:
		return `,"nodeName":"node"`
	}
	return ""
}

func podAddr(n int) netip.Addr {
	return netip.AddrFrom4([4]byte{10, byte(128 + n>>16), byte(n >> 8), byte(n)})
}

func inFamily(family testbed.Family, addrs ...netip.Addr) []netip.Addr {
	converted := slices.Clone(addrs)
	for i := 0; family == testbed.IPv6 && i < len(addrs); i++ {
		bytes := addrs[i].As16()
		bytes[0] = 0xfd
		converted[i] = netip.AddrFrom16(bytes)
	}
	return converted
}
